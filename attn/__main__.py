"""`python -m attn`: the devices, the versions, and each backend's state. `python -m attn run`: the aliases."""

import argparse
import importlib.metadata
import platform
import sys

import torch

import attn
from attn import dispatch
from attn._run import run
from attn.core.target import Target, target_named, target_of


def _versions() -> str:
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    lines = [
        f"attn {attn.__version__}",
        f"Python {platform.python_version()}",
        f"torch {torch.__version__} ({toolkit or 'no CUDA or ROCm'})",
    ]
    # Each goes by several names: triton-rocm, cupy-cuda13x.
    distributions = importlib.metadata.packages_distributions()
    for module in ("triton", "cupy"):
        names = sorted({name for name in distributions.get(module, ()) if name})
        lines += [f"{name} {importlib.metadata.version(name)}" for name in names] or [f"{module} is not installed"]
    return "\n".join(lines)


def _devices() -> dict[str, Target]:
    devices = {}
    for index in range(torch.cuda.device_count()):
        target = target_of(torch.device("cuda", index))
        devices[f"cuda:{index}, {torch.cuda.get_device_name(index)} ({target})"] = target
    if torch.backends.mps.is_available():
        devices["mps"] = target_of(torch.device("mps"))
    return devices or {f"cpu ({platform.machine()})": target_of(torch.device("cpu"))}


def _backend_states(title: str, target: Target) -> str:
    lines = [title]
    for backend in dispatch.backend_names():
        entries = [each for each in dispatch.built_for(target) if each.backend == backend]
        kernels = [each for each in entries if not (each.parts or each.fp8 or each.forward_mode)]
        off = [list(each.machine_refusals(target)) for each in kernels]
        ready = [each.name for each, reasons in zip(kernels, off, strict=True) if not reasons]
        detail = f" ({', '.join(ready)})" if len(kernels) > 1 else ""
        lines.append(f"  {backend:<14}{f'ready{detail}' if ready else f'off: {dispatch.describe(off[-1])}'}")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["run"]:
        run(argv[1:])
    parser = argparse.ArgumentParser(
        prog="python -m attn",
        description="Show devices, versions and backends.",
        epilog="'python -m attn run script.py' runs an unchanged xformers or flash_attn program on attn.",
    )
    parser.add_argument("--target", help="ask about another machine, such as sm_90 or gfx942")
    name = parser.parse_args(argv).target
    try:
        devices = _devices() if name is None else {f"{name}, with its packages installed": target_named(name)}
    except ValueError as error:
        parser.error(str(error))
    print(_versions(), *(_backend_states(title, target) for title, target in devices.items()), sep="\n\n")


if __name__ == "__main__":
    main()
