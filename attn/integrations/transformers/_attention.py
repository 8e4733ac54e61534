"""The attention function that each layer of a transformers model calls."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn import memory_efficient_attention
from attn.api.repeated import RepeatedAttention
from attn.bias import AttentionBias
from attn.integrations._context_parallel import refuse_context_parallel
from attn.integrations.transformers._deferred import deferred_attention
from attn.integrations.transformers._mask import LazyMask, with_values
from attn.integrations.transformers._pattern import Pattern, end_to_end

Window = int | tuple[int, int] | None


class _Layer(NamedTuple):
    """What decides a layer's mask, apart from the tensors that describe it."""

    shape: tuple[int, int, int]  # batch, queries, keys
    device: torch.device
    causal: bool
    window: Window
    has_row_terms: bool  # a position bias or sinks, which need the batch to stay in rows


class _Choice(NamedTuple):
    mask: AttentionBias | None = None
    flattens: bool = False  # whether the mask is for the rows laid end to end
    deferred: Pattern | None = None
    repeated: RepeatedAttention | None = None  # for the layers that share the mask


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: Window = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From [B, H, M, K] to [B, M, H, K]. `s_aux` holds a sink for each head, and `sinks` one for each row."""
    if attention_mask is None and (kwargs.get("indices") is not None or kwargs.get("block_indices") is not None):
        raise NotImplementedError("attn cannot select keys by indices or block_indices, and the model gave no mask")
    if kwargs.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn("attn returns no attention weights: use attn_implementation='eager' for those", stacklevel=2)
    batch, _, queries, _ = query.shape
    # Layers that do not say, such as Splinter's and Mllama's cross-attention, see every key under eager attention.
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    has_row_terms = position_bias is not None or sinks is not None
    layer = (batch, queries, key.shape[2]), query.device, causal, sliding_window, has_row_terms
    packing = position_ids, cu_seq_lens_q, cu_seq_lens_k
    mask, flattens, deferred, repeated = _choose_once(module, attention_mask, layer, packing)

    if repeated is not None and not dropout and s_aux is None:
        return repeated(query, key, value, scaling, softcap), None
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if deferred is not None:
        return deferred_attention(query, key, value, deferred, dropout, scaling, softcap, s_aux), None
    if flattens:
        query, key, value = end_to_end(query), end_to_end(key), end_to_end(value)
    bias = mask if position_bias is None else position_bias if mask is None else mask + position_bias
    if sinks is None:
        out = memory_efficient_attention(query, key, value, bias, dropout, scaling, softcap=softcap, sinks=s_aux)
        return out.view(batch, queries, *out.shape[2:]) if flattens else out, None
    out, lse = memory_efficient_attention(
        query, key, value, bias, dropout, scaling, softcap=softcap, sinks=s_aux, return_lse=True
    )
    share = torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)
    return (out * share).to(out.dtype), None


def _choose_once(module: Any, mask: Tensor | None, layer: tuple[Any, ...], packing: tuple[Any, ...]) -> _Choice:
    """The first layer chooses for those that follow. If it comes again, so has a new pass, maybe with new values."""
    if type(mask) is not LazyMask or torch.compiler.is_compiling():
        return _choose(module, mask, _Layer(*layer), *packing)
    call = layer, id(mask.dense), id(packing[0]), id(packing[1]), id(packing[2])
    first, chosen_for, choice, _ = mask.memo
    if first == id(module) or chosen_for != call:
        choice = _choose(module, mask, facts := _Layer(*layer), *packing)
        if mask.dense is None and not (choice.flattens or choice.deferred or facts.has_row_terms):
            choice = choice._replace(repeated=RepeatedAttention(choice.mask))
        mask.memo = id(module), call, choice, packing  # held, so that no other tensor gets their ids
    return choice


def _choose(
    module: Any,
    mask: Tensor | None,
    layer: _Layer,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
) -> _Choice:
    refuse_context_parallel()
    batch, queries, keys = layer.shape
    pattern, dense = _band_of(layer) if mask is None else getattr(mask, "pattern", None), None
    # A mask that was built for another shape is meant to broadcast.
    is_ours = pattern is not None and (pattern.batch, pattern.queries, pattern.keys) == layer.shape
    if pattern is None or not is_ours:
        pattern = Pattern(*layer.shape, offset=keys - queries)
    elif mask is not None and mask.device != layer.device:
        pattern = pattern.to(layer.device)
    if mask is not None and not (is_ours and isinstance(mask, LazyMask) and mask.dense is None):
        dense = with_values(mask)
        # The values hold the builder's documents. The band only says whether the keys may lie in a cache.
        pattern = pattern._replace(right=0 if layer.causal else None, documents=None, tally=None)

    if cu_seq_lens_q is not None:
        cu_seq_lens_q = cu_seq_lens_q.to(layer.device, torch.int32)
        cu_seq_lens_k = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k.to(layer.device, torch.int32)
        _check_lengths(cu_seq_lens_q, cu_seq_lens_k)
        pattern = pattern.packed_by_lengths(cu_seq_lens_q, cu_seq_lens_k, _attends_to_its_text(module, pattern))
    elif is_ours and position_ids is not None and _may_pack(position_ids, pattern):
        pattern = pattern.packed_by_positions(position_ids.to(layer.device))

    if dense is not None:  # it holds the band and the padding
        pattern = Pattern(*layer.shape, documents=pattern.documents)
    if (pattern.extents is not None or pattern.tally is not None) and not layer.has_row_terms:
        return _Choice(deferred=pattern)
    flattens = pattern.documents is not None and batch > 1
    if dense is None and not (flattens and layer.has_row_terms):
        return _Choice(pattern.fastest(), flattens)
    chosen = (None if flattens else pattern.fastest()) or pattern.by_row()
    return _Choice(chosen if dense is None else _combined(chosen, dense))


def _band_of(layer: _Layer) -> Pattern:
    """A window is a size, or FlashAttention's (left, right), in which -1 is no limit."""
    left = right = None
    if isinstance(layer.window, tuple):
        left, right = (None if reach < 0 else reach for reach in layer.window)
    elif layer.window is not None:
        left = right = layer.window - 1
    _, queries, keys = layer.shape
    return Pattern(*layer.shape, left, 0 if layer.causal else right, keys - queries)


def _may_pack(position_ids: Tensor, pattern: Pattern) -> bool:
    """FlashAttention's path reads positions in a single row. Those with more axes are an image's coordinates."""
    if pattern.documents is not None or pattern.batch != 1 or pattern.queries < 2:
        return False
    return position_ids.shape == (1, pattern.queries) and (pattern.right == 0 or pattern.queries == pattern.keys)


def _attends_to_its_text(module: Any, pattern: Pattern) -> bool:
    """A model hands its options to every layer, a vision tower's too, and `generate` hands them to every step."""
    if pattern.right == 0:
        return pattern.queries > 1
    config = getattr(module, "config", None)
    return pattern.queries == pattern.keys and hasattr(config, "vocab_size") and not config.is_encoder_decoder  # type: ignore[union-attr]


def _check_lengths(cu_seq_lens_q: Tensor, cu_seq_lens_k: Tensor) -> None:
    if cu_seq_lens_q.ndim != 1 or cu_seq_lens_q.shape[0] < 2 or cu_seq_lens_q.shape != cu_seq_lens_k.shape:
        raise ValueError(
            "cu_seq_lens_q and cu_seq_lens_k must both be [documents + 1], "
            f"not {list(cu_seq_lens_q.shape)} and {list(cu_seq_lens_k.shape)}"
        )


def _combined(mask: AttentionBias, dense: Tensor) -> AttentionBias:
    if dense.dtype is not torch.bool and not dense.is_floating_point():
        raise ValueError(f"a 4-D attention_mask must be bool (True keeps a key) or float (added), not {dense.dtype}")
    return mask & dense if dense.dtype is torch.bool else mask + dense
