"""Adapters for other libraries. Each is imported, and imports its host, only when it is asked for."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("flash_attn", "flash_attn_3", "transformers", "vllm", "xformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
