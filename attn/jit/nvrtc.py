"""NVRTC, from either of two suppliers: CuPy where it is installed, or the `cuda-bindings` that torch brings."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attn.jit.private_folder import private_folder

OLDEST = (12, 1)  # the kernels need PTX 8.1


class Compiled(NamedTuple):
    cubin: bytes  # empty if the source did not compile
    log: str


class Nvrtc(NamedTuple):
    supplier: str
    version: tuple[int, int]
    # Takes the text, its name, the headers by name, and the options.
    compile: Callable[[str, str, Mapping[str, str], Sequence[str]], Compiled]


class Unavailable(RuntimeError):
    """Says what became of each supplier."""


def cuda_major() -> int:
    return int((torch.version.cuda or "13").split(".")[0])


@functools.cache
def load() -> Nvrtc:
    faults = []
    for name, supplier in (("CuPy", _from_cupy), ("cuda-bindings", _from_cuda_bindings)):
        try:
            found = supplier()
            _load_builtins()
        except Exception as error:  # each release has its own way of saying that a library is missing
            faults.append(f"{name} cannot load NVRTC: {(str(error).strip() or repr(error)).splitlines()[0]}")
        else:
            # The driver may be too old for what a newer compiler makes.
            if found.version >= OLDEST and found.version[0] <= cuda_major():
                return found
            faults.append("{} has NVRTC {}.{}, and torch has CUDA {}".format(name, *found.version, torch.version.cuda))
    raise Unavailable("; ".join(faults))


def _load_builtins() -> None:
    """NVRTC opens this library by name when it first compiles, and has no run path by which to find it."""
    pathfinder = importlib.import_module("cuda.pathfinder")
    folder = Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path).parent
    for library in folder.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(library))


def _from_cupy() -> Nvrtc:
    if importlib.util.find_spec("cupy_backends") is not None:
        _make_cupys_cache()
    binding = importlib.import_module("cupy_backends.cuda.libs.nvrtc")

    def compile(text: str, name: str, headers: Mapping[str, str], options: Sequence[str]) -> Compiled:
        program = binding.createProgram(text, name, _encoded(headers.values()), _encoded(headers))
        try:
            binding.compileProgram(program, options)
            # CuPy takes the last byte for a string's terminator, and drops it.
            return Compiled(binding.getCUBIN(program) + b"\0", binding.getProgramLog(program))
        except binding.NVRTCError:
            return Compiled(b"", binding.getProgramLog(program))
        finally:
            binding.destroyProgram(program)

    return Nvrtc("CuPy", binding.getVersion(), compile)


def _make_cupys_cache() -> None:
    """Importing CuPy makes this folder, and fails if it cannot."""
    try:
        os.makedirs(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")), exist_ok=True)
    except OSError:
        os.environ["CUPY_CACHE_DIR"] = private_folder()


def _from_cuda_bindings() -> Nvrtc:
    binding = importlib.import_module("cuda.bindings.nvrtc")

    def call(function: str, *arguments: Any) -> list[Any]:
        status, *results = getattr(binding, f"nvrtc{function}")(*arguments)
        if status:
            raise RuntimeError(f"nvrtc{function} failed with {status.name}")
        return results

    def fetch(what: str, program: Any) -> bytes:
        buffer = bytearray(*call(f"Get{what}Size", program))
        call(f"Get{what}", program, buffer)
        return bytes(buffer)

    def compile(text: str, name: str, headers: Mapping[str, str], options: Sequence[str]) -> Compiled:
        included = len(headers), _encoded(headers.values()), _encoded(headers)
        (program,) = call("CreateProgram", text.encode(), name.encode(), *included)
        try:
            (failed,) = binding.nvrtcCompileProgram(program, len(options), _encoded(options))
            return Compiled(b"" if failed else fetch("CUBIN", program), fetch("ProgramLog", program)[:-1].decode())
        finally:
            call("DestroyProgram", program)

    major, minor = call("Version")
    return Nvrtc("cuda-bindings", (major, minor), compile)


def _encoded(texts: Any) -> list[bytes]:
    return [text.encode() for text in texts]
