"""Loads NVRTC through CuPy, or says which version that would give without doing it.

Loading takes most of the time of a first call whose kernel is on disk. So a process that loads NVRTC leaves a note
of its version, which later ones believe while they would look in the same places and find the same files.
"""

import functools
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import ModuleType

from attn.jit import disk_cache
from attn.jit.private_folder import private_folder

_BINDING = "cupy_backends.cuda.libs.nvrtc"
_PACKAGES = ("cupy", "cupy_backends", "cuda")  # the last finds libraries for CuPy
_SEARCH_VARIABLES = ("LD_LIBRARY_PATH", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")
_LINKER_CACHE = "/etc/ld.so.cache"


@functools.cache
def nvrtc() -> ModuleType:
    """CuPy's binding of NVRTC, imported on first use."""
    note = _note_path()
    _make_cupys_cache()
    try:
        binding = importlib.import_module(_BINDING)
        version = binding.getVersion()  # loads the library, or raises
    except Exception:
        disk_cache.discard(note)
        raise
    if libraries := _loaded_libraries():
        stamps = {path: _stamp(path) for path in _files_behind(libraries)}
        disk_cache.publish(note, json.dumps([version, stamps]).encode())
    return binding


def _make_cupys_cache() -> None:
    """Importing CuPy makes this folder, and fails if it cannot."""
    try:
        os.makedirs(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")), exist_ok=True)
    except OSError:
        os.environ["CUPY_CACHE_DIR"] = private_folder()


def nvrtc_version() -> tuple[int, ...]:
    """Raises what `nvrtc` would."""
    noted = None if _BINDING in sys.modules else _noted_version()
    return noted or nvrtc().getVersion()


@functools.cache
def _noted_version() -> tuple[int, ...] | None:
    note = disk_cache.read(_note_path())
    if note is None:
        return None
    version, stamps = json.loads(note)
    return tuple(version) if all(_stamp(path) == stamp for path, stamp in stamps.items()) else None


@functools.cache
def _note_path() -> Path:
    """Named for all that steers the search. A library that is loaded already, by torch for one, is taken first."""
    specs = map(importlib.util.find_spec, _PACKAGES)
    packages = [spec and (spec.origin, *(spec.submodule_search_locations or ())) for spec in specs]
    searched = [os.environ.get(name, "").split(os.pathsep) for name in _SEARCH_VARIABLES]
    resolved = [[os.path.realpath(folder) for folder in folders if folder] for folders in searched]
    return disk_cache.path_of((sys.prefix, sys.version, packages, resolved, _loaded_libraries()), "nvrtc")


def _loaded_libraries() -> list[str]:
    try:
        mappings = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return []
    return sorted({line[line.index("/") :] for line in mappings if "/libnvrtc" in line})


def _files_behind(libraries: list[str]) -> set[str]:
    """With folders, whose times show that something was installed or removed beside them."""
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] in _PACKAGES]
    files = {file for module in modules if (file := getattr(module, "__file__", None))}
    site_packages = os.path.dirname(sys.modules[_BINDING.partition(".")[0]].__path__[0])
    return {*files, site_packages, *libraries, *map(os.path.dirname, libraries), _LINKER_CACHE}


def _stamp(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]
