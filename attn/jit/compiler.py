"""Turns a kernel's source into machine code with NVRTC, through a cache on disk."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from attn.jit import disk_cache
from attn.jit.nvrtc import nvrtc, nvrtc_version

OPTIONS = ("-arch=sm_90a", "-std=c++17", "-default-device", "--ptxas-options=-v")
_KERNELS = Path(__file__).parents[1] / "backends" / "cuda" / "csrc"


class Source(NamedTuple):
    main: str  # a file in kernels/
    generated: Mapping[str, str]  # headers by name


class Compiled(NamedTuple):
    cubin: bytes
    log: str


def cubin_of(source: Source) -> bytes:
    cubin = disk_cache.read(_path_of(source))
    if cubin is None:
        cubin = compile_source(source).cubin
        disk_cache.publish(_path_of(source), cubin)  # named anew, now that NVRTC itself gives its version
    return cubin


def _path_of(source: Source) -> Path:
    return disk_cache.path_of((source.main, sorted(_files(source).items()), OPTIONS, nvrtc_version()), "cubin")


def compile_source(source: Source, *options: str) -> Compiled:
    compiler, headers = nvrtc(), _files(source)
    main = headers.pop(source.main)
    texts, names = ([text.encode() for text in column] for column in (headers.values(), headers))
    program = compiler.createProgram(main, source.main, texts, names)
    try:
        compiler.compileProgram(program, [*OPTIONS, *options])
        # CuPy takes the last byte for a string's terminator, and drops it.
        return Compiled(compiler.getCUBIN(program) + b"\0", compiler.getProgramLog(program))
    except compiler.NVRTCError as error:
        raise RuntimeError(f"NVRTC could not compile {source.main}:\n{compiler.getProgramLog(program)}") from error
    finally:
        compiler.destroyProgram(program)


def _files(source: Source) -> dict[str, str]:
    return {**_shipped_files(), **source.generated}


@functools.cache
def _shipped_files() -> dict[str, str]:
    return {path.relative_to(_KERNELS).as_posix(): path.read_text(encoding="utf-8") for path in _KERNELS.rglob("*.cu*")}
