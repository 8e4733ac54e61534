"""Adapters for other libraries. Each is imported, and imports its host, only when it is asked for.

`xformers`, `flash_attn` and `flash_attn_3` each have an `install()`, after which importing that library gives attn's
version of it. `transformers` and `vllm` each have a `register()`, which adds attn to that library's backends.
"""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("flash_attn", "flash_attn_3", "transformers", "vllm", "xformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
