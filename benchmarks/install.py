"""Installs the peers, and a trained model's Q and K, into one folder. It needs no GPU, and the folder may be moved.

The peers are builds for Linux on x86-64, beside a CUDA 13 torch. The environment's own packages are left alone.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks import trained
from benchmarks.installed import FA3_LIBRARY, folder

# With all that they import but torch, numpy and what torch brings. Their own requirements would replace torch.
PACKAGES = (
    "fa3-fwd==0.0.3",
    "sgl-flash-mla==1.0.0",
    "xformers==0.0.35",
    "nvidia-cuda-runtime-cu12==12.8.90",
    "flash-attn-4==4.0.0b43",
    *(f"nvidia-cutlass-dsl{part}==4.8.1" for part in ("", "-libs-base", "-libs-core", "-libs-cu13")),
    "apache-tvm-ffi==0.1.16",
    "quack-kernels==0.6.5",
    "backports.strenum; python_version < '3.11'",
    "einops",
    "protobuf",
)
# PyPI has no FlashAttention-3 with a backward pass, but this release of xformers carries one.
FA3_WHEEL, FA3_MEMBER = "xformers==0.0.34", "xformers/flash_attn_3/_C.so"
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux2014_x86_64")


def pip(command: str, python: str, *arguments: str) -> None:
    wheels = ["--only-binary=:all:", "--python-version", python, *(f"--platform={name}" for name in PLATFORMS)]
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *wheels, *arguments], check=True)


def install_peers(target: Path, python: str) -> None:
    pip("install", python, "--upgrade", "--no-compile", "--target", str(target), *PACKAGES)
    with tempfile.TemporaryDirectory() as scratch:
        pip("download", python, "--dest", scratch, FA3_WHEEL)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            shutil.move(wheel.extract(FA3_MEMBER, scratch), target / FA3_LIBRARY)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.install", description=__doc__)
    here = ".".join(platform.python_version_tuple()[:2])
    parser.add_argument("--python", default=here, help="the version that will run them (default: %(default)s)")
    python, target = parser.parse_args(argv).python, folder()
    try:
        install_peers(target, python)
        if not (target / trained.FILE).exists():
            trained.capture(target / trained.FILE)
    except subprocess.CalledProcessError:
        parser.exit(1, "pip could not fetch the peers: see its message above.\n")
    except (ImportError, OSError) as error:
        parser.exit(1, f"{target} is not complete: {error}\n")
    print(f"The peers are in {target}. If you move it, set ATTN_PEERS to its new path.")


if __name__ == "__main__":
    main(sys.argv[1:])
