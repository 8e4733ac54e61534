"""Loads peers from the environment, or else from the folder that `python -m benchmarks.install` filled."""

import ctypes
import functools
import importlib
import os
import site
from pathlib import Path
from types import ModuleType

from benchmarks.attempts import Refused

NOT_INSTALLED = "not installed"
FA3_LIBRARY = "flash-attn-3.so"  # not a module's name, or xformers would try to import it


def folder() -> Path:
    return Path(os.environ.get("ATTN_PEERS") or Path(__file__).parents[1] / ".peers").absolute()


@functools.cache
def open_folder() -> None:
    site.addsitedir(str(folder()))
    # xformers and its FlashAttention-3 are linked to CUDA 12, which a CUDA 13 torch does not bring.
    for runtime in folder().glob("nvidia/cuda_runtime/lib/libcudart.so.12"):
        ctypes.CDLL(str(runtime))


def installed(module: str) -> ModuleType:
    open_folder()
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Refused(f"{NOT_INSTALLED}: {error}") from error
