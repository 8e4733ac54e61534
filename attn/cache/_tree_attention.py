"""`tree_attention`: draft tokens attend to the cache and to their ancestors, under one softmax."""

from typing import Any

import torch
from torch import Tensor

from attn.api.arguments import Op
from attn.api.attention import memory_efficient_attention_partial
from attn.api.checks import check_dense
from attn.api.merge import merge_attentions
from attn.bias import VARLEN_BIASES, AttentionBias, SequenceMask
from attn.bias._base import _CombinedBias
from attn.bias._lower import is_paged
from attn.cache._write import Cache
from attn.core.quantized import QuantizedKV


def tree_attention(
    q: Tensor,
    spec_k: Tensor,
    spec_v: Tensor,
    cache_k: Cache,
    cache_v: Cache,
    spec_attn_bias: Tensor,
    prefix_attn_bias: AttentionBias | None,
    prefix_op: Op = None,
    suffix_op: Op = None,
    autotune: bool = False,
    quantized_kv_scales: tuple[Tensor, Tensor] | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention of a tree of draft tokens, whose keys and values are not in the cache yet.

    Args:
        q: [B, Tq, (G,) H, D].
        spec_k, spec_v: The drafts' keys and values, [B, Tk, (G,) H, D].
        cache_k, cache_v: [B, Mk, (G,) H, D], or pages.
        spec_attn_bias: [Tq, Tk] over the drafts, such as `TreeAttnMetadata.attention_bias`.
        prefix_attn_bias: Over the cache, and usually not causal. A mask that packs its sequences sees the queries
            and the cache flattened to a batch of 1.
        prefix_op, suffix_op: The backends for the cache and for the drafts.
        autotune: For xformers' callers. Launch settings come from tables either way.
        quantized_kv_scales: The coefficient words of K and V, when the cache holds xformers' FP8 rows.
        scale, softcap, sinks: As in `memory_efficient_attention`.

    Returns:
        The output, shaped like `q` with the values' head dim.
    """
    check_dense("q", q)
    if q.ndim not in (4, 5):
        raise ValueError(f"q must be [B, Tq, (G,) H, D], not {list(q.shape)}")
    if quantized_kv_scales is not None:
        if not isinstance(quantized_kv_scales, tuple | list) or len(quantized_kv_scales) != 2:
            raise ValueError(f"quantized_kv_scales must be a pair of tensors, not {type(quantized_kv_scales).__name__}")
        cache_k = _from_fp8_rows("cache_k", cache_k, quantized_kv_scales[0])
        cache_v = _from_fp8_rows("cache_v", cache_v, quantized_kv_scales[1])

    prefix_q, packed = q, _packs(prefix_attn_bias)
    if packed:
        prefix_q = _flattened("q", q)
        if not is_paged(prefix_attn_bias):
            cache_k, cache_v = _flattened("cache_k", cache_k), _flattened("cache_v", cache_v)
    # The parts stay wide, so that the result is rounded once.
    shared: dict[str, Any] = {"scale": scale, "softcap": softcap}
    shared["output_dtype"] = torch.promote_types(q.dtype, torch.float32)
    drafts, drafts_lse = memory_efficient_attention_partial(q, spec_k, spec_v, spec_attn_bias, op=suffix_op, **shared)
    prefix, prefix_lse = memory_efficient_attention_partial(
        prefix_q, cache_k, cache_v, prefix_attn_bias, op=prefix_op, **shared
    )
    if packed:
        prefix = prefix[0].unflatten(0, q.shape[:2])
        prefix_lse = prefix_lse[0].unflatten(-1, q.shape[:2]).movedim(-2, 0)
    return merge_attentions([prefix, drafts], [prefix_lse, drafts_lse], False, q.dtype, sinks=sinks)[0]


def _packs(bias: AttentionBias | None) -> bool:
    mask = bias.mask if isinstance(bias, _CombinedBias) else bias
    return mask.cu_seqlens_q is not None if isinstance(mask, SequenceMask) else isinstance(mask, VARLEN_BIASES)


def _flattened(name: str, rows: Any) -> Any:
    if isinstance(rows, QuantizedKV):
        return rows.map_rows(lambda tensor: _flattened(name, tensor))
    check_dense(name, rows)
    if rows.ndim not in (4, 5):
        raise ValueError(f"{name} must be [B, M, (G,) H, D], not {list(rows.shape)}")
    return rows.flatten(0, 1)[None]


def _from_fp8_rows(name: str, rows: Any, words: Tensor) -> QuantizedKV:
    check_dense(name, rows)
    check_dense("each of quantized_kv_scales", words)
    if rows.dtype not in (torch.uint8, torch.float8_e4m3fn, torch.int32):
        raise ValueError(f"with quantized_kv_scales, {name} must hold FP8 codes, not {rows.dtype}")
    if words.numel() != rows.shape[:-1].numel():
        raise ValueError(
            f"quantized_kv_scales must have a word for each row of {name}, {list(rows.shape[:-1])}, "
            f"not shape {list(words.shape)}"
        )
    return QuantizedKV.from_fp8_words(rows.view(torch.int32), words.reshape(rows.shape[:-1]))
