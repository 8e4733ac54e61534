"""The attention function that each layer of a transformers model calls."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn import attention_weights, memory_efficient_attention
from attn.api.repeated import RepeatedAttention
from attn.bias import AttentionBias, TopKMask
from attn.integrations._context_parallel import refuse_context_parallel
from attn.integrations.transformers._batching import requests_of
from attn.integrations.transformers._deferred import deferred_attention
from attn.integrations.transformers._mask import LazyMask, with_values
from attn.integrations.transformers._models import is_tower
from attn.integrations.transformers._pattern import Pattern, end_to_end
from attn.integrations.transformers._selection import selected_blocks, selected_keys
from attn.integrations.transformers._weights import records_weights

Window = int | tuple[int, int] | None


class _Layer(NamedTuple):
    """What decides a layer's mask, apart from the tensors that describe it."""

    shape: tuple[int, int, int]  # batch, queries, keys
    device: torch.device
    causal: bool
    window: Window
    in_rows: bool  # as it must stay for a position bias, a sink for each row, selected keys or returned weights
    selects: bool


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
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    output_attentions: bool | None = None,
    deterministic: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """From [B, H, M, K] to [B, M, H, K], and the weights if they are asked for.

    `s_aux` holds a sink for each head, and `sinks` one for each row.
    """
    deterministic = deterministic or None  # a model's False is only its default, and does not overrule torch's flag
    if "read_index" in kwargs:
        key, value, mask = requests_of(module, key, value, cu_seq_lens_q, cu_seq_lens_k, sliding_window, kwargs)
        return memory_efficient_attention(
            query.transpose(1, 2), key, value, mask, dropout, scaling,
            softcap=softcap, sinks=s_aux, deterministic=deterministic,
        ), None  # fmt: skip
    batch, _, queries, _ = query.shape
    # Layers that do not say, such as Splinter's and Mllama's cross-attention, see every key under eager attention.
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if attention_mask is None and causal and is_causal is None and _is_in_an_encoder(module):
        causal = False
    selection = (
        None
        if indices is None and block_indices is None
        else _selection(module, attention_mask, indices, block_indices)
    )
    wants_weights = (output_attentions or records_weights()) and not _drops_weights(module, cu_seq_lens_q)
    in_rows = position_bias is not None or sinks is not None or selection is not None or wants_weights
    layer = (batch, queries, key.shape[2]), query.device, causal, sliding_window, in_rows, selection is not None
    packing = position_ids, cu_seq_lens_q, cu_seq_lens_k
    bias: Any
    bias, flattens, deferred, repeated = _choose_once(module, attention_mask, layer, packing)

    if repeated is not None and not dropout and s_aux is None:
        return repeated(query, key, value, scaling, softcap, deterministic), None
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if deferred is not None:
        return deferred_attention(query, key, value, deferred, dropout, scaling, softcap, s_aux, deterministic), None
    if flattens:
        query, key, value = end_to_end(query), end_to_end(key), end_to_end(value)
    for term in (selection, position_bias):
        if term is not None:
            bias = term if bias is None else bias + term
    weights = None
    if wants_weights:
        counted = None if type(module).__name__.startswith("Granite") else s_aux  # it reports them before its sinks
        weights = attention_weights(query, key, bias, scaling, softcap=softcap, sinks=counted)
    options: dict[str, Any] = {"softcap": softcap, "sinks": s_aux, "deterministic": deterministic}
    if sinks is None:
        out = memory_efficient_attention(query, key, value, bias, dropout, scaling, **options)
        return out.view(batch, queries, *out.shape[2:]) if flattens else out, weights
    out, lse = memory_efficient_attention(query, key, value, bias, dropout, scaling, return_lse=True, **options)
    share = torch.sigmoid(lse[..., None] - sinks)
    return (out * share.transpose(1, 2)).to(out.dtype), None if weights is None else (weights * share).to(out.dtype)


def _is_in_an_encoder(module: Any) -> bool:
    """Some of transformers' own, such as BridgeTower's, call a layer causal. Its eager attention does not ask."""
    config = getattr(module, "config", None)
    return type(module).__module__.startswith("transformers.") and getattr(config, "is_decoder", None) is False


def _drops_weights(module: Any, cu_seq_lens_q: Tensor | None) -> bool:
    """A tower of windows does, and they would be those of all its windows against each other."""
    return cu_seq_lens_q is not None and is_tower(getattr(module, "config", None))


def _selection(module: Any, mask: Tensor | None, indices: Tensor | None, blocks: Tensor | None) -> AttentionBias | None:
    """None if the model has made it part of the mask."""
    if isinstance(mask, LazyMask) and isinstance(mask.pattern.sparse, TopKMask):
        return None
    return selected_keys(indices) if blocks is None else selected_blocks(blocks, module.indexer.block_size)  # type: ignore[arg-type]


def _choose_once(module: Any, mask: Tensor | None, layer: tuple[Any, ...], packing: tuple[Any, ...]) -> _Choice:
    """The first layer chooses for those that follow. If it comes again, so has a new pass, maybe with new values."""
    if type(mask) is not LazyMask or torch.compiler.is_compiling():
        return _choose(module, mask, _Layer(*layer), *packing)
    call = layer, id(mask.dense), id(packing[0]), id(packing[1]), id(packing[2])
    first, chosen_for, choice, _ = mask.memo
    if first == id(module) or chosen_for != call:
        choice = _choose(module, mask, facts := _Layer(*layer), *packing)
        if mask.dense is None and not (choice.flattens or choice.deferred or facts.in_rows):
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
    pattern = _band_of(layer) if mask is None else getattr(mask, "pattern", None)
    # A mask that was built for another shape is meant to broadcast.
    is_ours = pattern is not None and (pattern.batch, pattern.queries, pattern.keys) == layer.shape
    if pattern is None or not is_ours:
        pattern = Pattern(*layer.shape, offset=keys - queries)
    elif mask is not None and mask.device != layer.device:
        pattern = pattern.to(layer.device)
    whole: Tensor | AttentionBias | None = pattern.sparse
    if mask is not None and not (is_ours and isinstance(mask, LazyMask) and mask.dense is None):
        whole = with_values(mask)
    if whole is not None:
        # It holds the builder's documents. The band only says whether the keys may lie in a cache.
        pattern = pattern._replace(right=0 if layer.causal else None, documents=None, tally=None)

    if cu_seq_lens_q is not None:
        cu_seq_lens_q = cu_seq_lens_q.to(layer.device, torch.int32)
        cu_seq_lens_k = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k.to(layer.device, torch.int32)
        _check_lengths(cu_seq_lens_q, cu_seq_lens_k)
        pattern = pattern.packed_by_lengths(cu_seq_lens_q, cu_seq_lens_k, _attends_to_its_text(module, pattern))
    elif is_ours and position_ids is not None and _may_pack(position_ids, pattern):
        pattern = pattern.packed_by_positions(position_ids.to(layer.device))

    if whole is not None:  # it holds the band and the padding
        pattern = Pattern(*layer.shape, documents=pattern.documents)
    elif layer.selects:
        pattern = pattern.from_first_slots()
    if (pattern.extents is not None or pattern.tally is not None) and not layer.in_rows:
        return _Choice(deferred=pattern)
    flattens = pattern.documents is not None and batch > 1
    if whole is None and not (layer.in_rows and pattern.documents is not None):
        return _Choice(pattern.fastest(), flattens)
    # A tensor is indexed by rows of Q and K, but a sparse mask by positions in a sequence, which packing would move.
    packs = isinstance(whole, Tensor) and not (flattens or layer.in_rows)
    chosen = (pattern.fastest() if packs else None) or pattern.by_row()
    return _Choice(chosen if whole is None else _combined(chosen, whole))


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


def _combined(mask: AttentionBias, dense: Tensor | AttentionBias) -> AttentionBias:
    if isinstance(dense, AttentionBias):
        return mask + dense
    if dense.dtype is not torch.bool and not dense.is_floating_point():
        raise ValueError(f"a 4-D attention_mask must be bool (True keeps a key) or float (added), not {dense.dtype}")
    return mask & dense if dense.dtype is torch.bool else mask + dense
