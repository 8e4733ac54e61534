"""A replacement for diffusers' "xformers" backend, which spoils masks before the alias could see them.

It adds a 4-D bool mask as 0 and 1, drops any mask under `is_causal`, and fills out the rest to [B, H, Mq, Mk].
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attn import memory_efficient_attention
from attn.bias import AttentionBias, LowerTriangularMask

_DISPATCHER = "diffusers.models.attention_dispatch"


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Tensor:
    """[B, M, H, K]. A 2-D mask is [B, Mk]. Grouped heads need no flag, and diffusers refuses context parallelism."""
    if return_lse:
        raise ValueError("diffusers' xformers backend does not take return_lse=True")
    bias: AttentionBias | Tensor | None = LowerTriangularMask() if is_causal else None
    if attn_mask is not None:
        if attn_mask.ndim not in (2, 4):
            raise ValueError(f"attn_mask must have 2 or 4 dimensions, not {list(attn_mask.shape)}")
        mask = attn_mask[:, None, None] if attn_mask.ndim == 2 else attn_mask
        bias = mask if bias is None else bias & mask if mask.dtype is torch.bool else bias + mask
    return memory_efficient_attention(query, key, value, bias, dropout_p, scale)


def replace_backend_when_imported() -> None:
    """Under `python -m attn run`, it may be the dispatcher's own import that installs the alias."""
    if _DISPATCHER in sys.modules:
        sys.modules[_DISPATCHER].__class__ = _Dispatcher
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Dispatcher(ModuleType):
    """diffusers' module, until its first use after it has registered the backend."""

    def __getattribute__(self, name: str) -> Any:
        names = super().__getattribute__("__dict__")
        if "_xformers_attention" in names:
            self.__class__ = ModuleType  # type: ignore[assignment]
            registry, backend = names["_AttentionBackendRegistry"], names["AttentionBackendName"].XFORMERS
            registry.register(backend, registry._constraints[backend])(attention)
        return ModuleType.__getattribute__(self, name)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _DISPATCHER else None
        if spec is not None:
            spec.loader.create_module = lambda spec: _Dispatcher(spec.name)  # type: ignore[union-attr, method-assign]
        return spec
