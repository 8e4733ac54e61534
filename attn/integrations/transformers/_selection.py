"""Models whose indexer selects keys, or blocks of them, for each query, as DeepSeek-V3.2's does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attn.bias import TopKMask
from attn.integrations.transformers._mask import LazyMask, is_traced_with_fakes
from attn.integrations.transformers._pattern import Pattern


def selected_keys(indices: Tensor) -> TopKMask:
    """From [B, Mq, k] or [B, heads, Mq, k]. In transformers a key that is listed twice counts once."""
    if indices.ndim == 4:
        indices = indices[:, 0] if indices.shape[1] == 1 else indices.transpose(1, 2)
    indices = indices.int().sort().values
    return TopKMask(torch.where(indices.diff(prepend=indices[..., :1] - 1) == 0, -1, indices))


def selected_blocks(blocks: Tensor, size: int) -> TopKMask:
    """Each query has blocks of its own, which a `BlockSparseMask` could not hold."""
    return selected_keys((blocks[..., None] * size + torch.arange(size, device=blocks.device)).flatten(-2))


def keep_selections_sparse(names: dict[str, Any]) -> None:
    """Among a model's module's `names`."""
    if names.get("build_attention_mask_from_topk", _mask_from_topk) is _mask_from_topk:
        return
    names["build_attention_mask_from_topk"] = _mask_from_topk
    if (indexer := names.get("MiniMaxM3VLIndexer")) is not None:
        indexer.forward = _as_under_eager(indexer.forward)


def _mask_from_topk(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Tensor | None:
    if config._attn_implementation != "attn" or is_traced_with_fakes():
        return masking_utils.build_attention_mask_from_topk(config, topk_indices, query_states, kv_length)
    pattern = Pattern(topk_indices.shape[0], topk_indices.shape[-2], kv_length, sparse=selected_keys(topk_indices))
    heads = topk_indices.shape[1] if topk_indices.ndim == 4 else 1
    return LazyMask.of(pattern, query_states.dtype, query_states.device, None, heads)


def _as_under_eager(forward: Callable[..., Any]) -> Callable[..., Any]:
    """To any other implementation this indexer gives whole blocks, and nobody learns of the padding in them."""

    def select(indexer: Any, *args: Any, **kwargs: Any) -> Any:
        return forward(_Eager(indexer) if indexer.config._attn_implementation == "attn" else indexer, *args, **kwargs)

    return select


class _Eager:
    """A module, or its config, that names "eager" as its implementation."""

    _attn_implementation = "eager"

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return _Eager(self._real.config) if name == "config" else getattr(self._real, name)
