"""Turns a kernel's source into machine code with NVRTC, through a cache on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

OPTIONS = ("-arch=sm_90a", "-std=c++17", "-default-device", "--ptxas-options=-v")
_KERNELS = Path(__file__).with_name("kernels")
_DIGEST_BYTES = hashlib.sha256().digest_size


class Source(NamedTuple):
    main: str  # a file in kernels/
    generated: Mapping[str, str]  # headers by name


class Compiled(NamedTuple):
    cubin: bytes
    log: str


@functools.cache
def nvrtc() -> ModuleType:
    """CuPy's binding of NVRTC, imported on first use."""
    from cupy_backends.cuda.libs import nvrtc

    nvrtc.getVersion()  # loads the library, or raises
    return nvrtc


def cache_directory() -> Path:
    if chosen := os.environ.get("ATTN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "attn"


def cubin_of(source: Source) -> bytes:
    identity = repr((source.main, sorted(_files(source).items()), OPTIONS, nvrtc().getVersion()))
    path = cache_directory() / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.cubin"
    cubin = _read(path)
    if cubin is None:
        cubin = compile_source(source).cubin
        _publish(path, cubin)
    return cubin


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
    return {path.name: path.read_text(encoding="utf-8") for path in _KERNELS.glob("*.cu*")}


def _checksum(path: Path, cubin: bytes) -> bytes:
    """Covers the name too, so that one kernel's file cannot stand in for another's."""
    return hashlib.sha256(path.name.encode() + cubin).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    cubin, checksum = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return cubin if checksum == _checksum(path, cubin) else None


def _publish(path: Path, cubin: bytes) -> None:
    """By renaming, so that processes may race. A cache that cannot be written costs the next process a compile."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(cubin + _checksum(path, cubin))
            draft.replace(path)
