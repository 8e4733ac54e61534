"""Turns a kernel's source into machine code with NVRTC, through a cache on disk."""

from collections.abc import Mapping
from typing import NamedTuple

from attn.jit import disk_cache, nvrtc

OPTIONS = ("-std=c++17", "-default-device", "--ptxas-options=-v")


class Source(NamedTuple):
    main: str
    files: Mapping[str, str]  # by name: `main` and all that it may include
    arch: str


def cubin_of(source: Source) -> bytes:
    identity = source.main, sorted(source.files.items()), source.arch, OPTIONS, nvrtc.load().version
    path = disk_cache.path_of(identity, "cubin")
    cubin = disk_cache.read(path)
    if cubin is None:
        cubin = compile_source(source).cubin
        disk_cache.publish(path, cubin)
    return cubin


def compile_source(source: Source, *options: str) -> nvrtc.Compiled:
    headers = dict(source.files)
    text = headers.pop(source.main)
    compiled = nvrtc.load().compile(text, source.main, headers, [f"-arch={source.arch}", *OPTIONS, *options])
    if not compiled.cubin:
        raise RuntimeError(f"NVRTC could not compile {source.main}:\n{compiled.log}")
    return compiled
