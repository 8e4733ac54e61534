"""The attention function that each layer of a transformers model calls."""

import warnings
from typing import Any

import torch
from torch import Tensor

from attn import memory_efficient_attention
from attn.bias import AttentionBias, SequenceMask
from attn.integrations.transformers._deferred import deferred_attention
from attn.integrations.transformers._mask import LazyMask, with_values
from attn.integrations.transformers._pattern import Pattern


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From [B, H, M, K] to [B, M, H, K]. `s_aux` holds a sink for each head, and `sinks` one for each row."""
    if attention_mask is None and (kwargs.get("indices") is not None or kwargs.get("block_indices") is not None):
        raise NotImplementedError("attn cannot select keys by indices or block_indices, and the model gave no mask")
    if kwargs.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn("attn returns no attention weights: use attn_implementation='eager' for those", stacklevel=2)
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    shape = (*query.shape[:-1], value.shape[-1])
    queries, keys = query.shape[1], key.shape[1]

    # Layers that do not say, such as Splinter's and Mllama's cross-attention, see every key under eager attention.
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    pattern: Pattern | None = None
    if attention_mask is None:
        reach = None if sliding_window is None else sliding_window - 1
        pattern = Pattern(reach, 0 if causal else reach, keys - queries)
    elif isinstance(attention_mask, LazyMask) and attention_mask.dense is None:
        pattern = _pattern_for(attention_mask, query, key)

    # A model hands its options to every layer, so those of an encoder may describe the text of a decoder.
    starts = kwargs.get("cu_seq_lens_q")
    if starts is not None and not (causal and shape[0] == 1 and queries == keys):
        if (pattern is None or pattern.documents is None) and not torch.compiler.is_compiling():
            warnings.warn("attn follows cu_seq_lens_q only in a decoder's self-attention on one row", stacklevel=2)
        starts = None
    starts = None if starts is None else starts.to(query.device, torch.int32)

    if pattern is None:
        mask = _combined(SequenceMask(cu_seqlens_q=starts), with_values(attention_mask))
    elif starts is not None:
        mask = _packed_by_caller(pattern, starts)
    elif position_bias is not None or sinks is not None:
        mask = pattern.by_row()
    elif isinstance(pattern.tally, Tensor):
        return deferred_attention(query, key, value, pattern, dropout, scaling, softcap, s_aux), None
    else:
        mask, (query, key, value) = pattern.arrange(query, key, value)
    if position_bias is not None:
        mask = mask + position_bias

    arguments = query, key, value, mask, dropout, scaling
    if sinks is None:
        return memory_efficient_attention(*arguments, softcap=softcap, sinks=s_aux).view(shape), None
    out, lse = memory_efficient_attention(*arguments, softcap=softcap, sinks=s_aux, return_lse=True)
    share = torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)
    return (out * share).to(out.dtype), None


def _pattern_for(mask: LazyMask, query: Tensor, key: Tensor) -> Pattern | None:
    """None if the mask was built for another shape, and is meant to broadcast."""
    batch, _, queries, keys = mask.shape
    if batch != query.shape[0] or queries != query.shape[1] or keys != key.shape[1]:
        return None
    return mask.pattern if mask.device == query.device else mask.pattern.to(query.device)


def _combined(mask: SequenceMask, dense: Tensor) -> AttentionBias:
    if dense.dtype is not torch.bool and not dense.is_floating_point():
        raise ValueError(f"a 4-D attention_mask must be bool (True keeps a key) or float (added), not {dense.dtype}")
    return mask & dense if dense.dtype is torch.bool else mask + dense


def _packed_by_caller(pattern: Pattern, starts: Tensor) -> AttentionBias:
    mask = SequenceMask(cu_seqlens_q=starts, window_left=pattern.left, window_right=pattern.right)
    return mask if pattern.padding is None else mask & pattern.padding[:, None, None, :]
