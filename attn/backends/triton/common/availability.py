"""Whether Triton can serve a machine. Importing this module does not import Triton."""

import functools
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator

from attn.backends.base import Refusal, Spec
from attn.core.target import Target

OLDEST_TRITON = (3, 6)
OLDEST_NVIDIA = 80
# By the start of the name. Older ones fail to compile, abort the process (gfx117) or use no matrix cores (gfx125).
OLDEST_TRITON_BY_ARCH = {"sm_107": (3, 9), "sm_110": (3, 7), "gfx117": (3, 9), "gfx125": (3, 7, 1)}
AMD_WITHOUT_MATRIX_CORES = re.compile(r"gfx([678]\w\w|90[0-79c]|10\w\w)")


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@functools.cache
def installed_version() -> tuple[int, ...] | None:
    """Asks the module, since the distributions that provide it go by several names."""
    try:
        import triton
    except (ImportError, OSError):
        return None
    return tuple(int(number) for number in re.findall(r"\d+", getattr(triton, "__version__", ""))[:3]) or None


def machine_refusals(target: Target) -> Iterator[Refusal]:
    if not target.is_gpu and not (target.platform == "cpu" and target.here and interpreting()):
        yield Refusal(f"needs an NVIDIA or AMD GPU, not {target}")
    elif target.platform == "cuda" and int(target.arch.removeprefix("sm_")) < OLDEST_NVIDIA:
        yield Refusal(f"needs sm_{OLDEST_NVIDIA} or later, not {target}")
    elif AMD_WITHOUT_MATRIX_CORES.fullmatch(target.arch):
        yield Refusal(f"needs matrix cores, which {target} lacks")
    elif target.here:
        yield from _installation_refusals(target)


def reservations(spec: Spec) -> Iterator[Refusal]:
    if not spec.target.is_gpu:
        yield Refusal("Triton's interpreter is too slow for anything but tests")


def _installation_refusals(target: Target) -> Iterator[Refusal]:
    version = installed_version()
    mend = "install a GPU build of torch 2.11 or later, which brings its own Triton"
    if version is None:
        yield Refusal("Triton cannot be imported", mend)
    elif version < OLDEST_TRITON:
        yield Refusal(f"needs Triton {_dotted(OLDEST_TRITON)} or later, not {_dotted(version)}", mend)
    elif version < (oldest := _oldest_triton(target.arch)):
        reason = f"needs Triton {_dotted(oldest)} or later on {target}, not {_dotted(version)}"
        yield Refusal(reason, "install a newer GPU build of torch, which brings its own Triton")
    elif target.is_gpu and not _has_c_compiler():
        yield Refusal("Triton finds no C compiler to build its launchers", "install gcc or clang, or set CC")
    elif target.is_gpu and not _has_python_headers():
        yield Refusal("Triton finds no Python.h to build its launchers", "install Python's headers (python3-dev)")


def _oldest_triton(arch: str) -> tuple[int, ...]:
    return next((oldest for name, oldest in OLDEST_TRITON_BY_ARCH.items() if arch.startswith(name)), OLDEST_TRITON)


def _has_c_compiler() -> bool:
    """Triton for Windows brings its own."""
    return sys.platform == "win32" or bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))


def _has_python_headers() -> bool:
    # Debian's default scheme names /usr/local, where the headers are not.
    own = sysconfig.get_path("include", "nt" if os.name == "nt" else "posix_prefix")
    added = (folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.environ.get(name, "").split(os.pathsep))
    return any(os.path.isfile(os.path.join(folder, "Python.h")) for folder in (own, *added))


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
