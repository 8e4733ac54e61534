"""Loads peers from the environment, or else from the folder that `python -m benchmarks.install` filled."""

import ctypes
import functools
import importlib
import os
import site
import sys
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


def installed(module: str, without: tuple[str, ...] = ()) -> ModuleType:
    """While it loads, the packages in `without` seem not to be installed."""
    open_folder()
    loaded = {name: sys.modules[name] for name in without if name in sys.modules}
    sys.modules.update(dict.fromkeys(without))
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Refused(f"{NOT_INSTALLED}: {error}") from error
    finally:
        for name in without:
            del sys.modules[name]
        sys.modules.update(loaded)
