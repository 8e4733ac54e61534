"""`tree_attention`: draft tokens attend to the cache and to their ancestors, under one softmax."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from attn.api.arguments import Op, parts_of
from attn.api.attention import memory_efficient_attention_partial
from attn.api.merge import merge_attentions
from attn.bias import VARLEN_BIASES, AttentionBias, SequenceMask
from attn.bias._base import _CombinedBias, is_user_defined
from attn.bias._lower import is_paged
from attn.bias._steps import facts_of
from attn.cache._write import Cache
from attn.core.checks import check_dense
from attn.core.lost_writes import raise_pending
from attn.core.mask import MaskSpec
from attn.core.quantized import QuantizedKV
from attn.core.torch_private import is_watched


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
            and the cache flattened to a batch of 1, and must give its sequences whole trees of Tq queries.
        prefix_op, suffix_op: The backends for the cache and for the drafts.
        autotune: For xformers' callers. Launch settings come from tables either way.
        quantized_kv_scales: The coefficient words of K and V, when the cache holds xformers' FP8 rows.
        scale, softcap, sinks: As in `memory_efficient_attention`.

    Returns:
        The output, shaped like `q` with the values' head dim.
    """
    raise_pending()
    check_dense("q", q)
    if q.ndim not in (4, 5):
        raise ValueError(f"q must be [B, Tq, (G,) H, D], not {list(q.shape)}")
    if quantized_kv_scales is not None:
        if not isinstance(quantized_kv_scales, tuple | list) or len(quantized_kv_scales) != 2:
            raise ValueError(f"quantized_kv_scales must be a pair of tensors, not {type(quantized_kv_scales).__name__}")
        cache_k = _from_fp8_rows("cache_k", cache_k, quantized_kv_scales[0])
        cache_v = _from_fp8_rows("cache_v", cache_v, quantized_kv_scales[1])

    mask = prefix_attn_bias.mask if isinstance(prefix_attn_bias, _CombinedBias) else prefix_attn_bias
    prefix_q, packed = q, _packs(mask)
    if packed:
        prefix_q = _flattened(q)
        if not is_paged(mask):
            cache_k, cache_v, prefix_attn_bias = _as_one_run_of_rows(cache_k, cache_v, prefix_attn_bias)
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
    out = merge_attentions([prefix, drafts], [prefix_lse, drafts_lse], False, q.dtype, sinks=sinks)[0]
    return _if_trees_are_whole(out, mask) if packed and out.numel() else out


def _packs(mask: AttentionBias | None) -> bool:
    return mask.cu_seqlens_q is not None if isinstance(mask, SequenceMask) else isinstance(mask, VARLEN_BIASES)


def _if_trees_are_whole(out: Tensor, mask: Any) -> Tensor:
    """A sequence that begins or ends inside a tree gives some of its drafts another request's cache."""
    starts: Any = mask.cu_seqlens_q if isinstance(mask, SequenceMask) else mask.q_seqinfo.seqstart
    size = out.shape[1]
    # A recorded program will meet other lengths than these.
    recorded = torch.compiler.is_compiling() or (out.is_cuda and torch.cuda.is_current_stream_capturing())
    if recorded or (known := _on_host(mask, starts)) is None:
        return out.masked_fill((starts % size).any().to(out.device), torch.nan)
    if any(start % size for start in known):
        counts = [end - start for start, end in pairwise(known)]
        raise ValueError(f"q has {size} drafts for each sequence, but prefix_attn_bias gives them {counts} queries")
    return out


def _on_host(mask: Any, starts: Tensor) -> list[int] | None:
    if (facts := facts_of(starts)) is not None:
        return facts["q_starts"]
    if not isinstance(mask, SequenceMask) and mask.q_seqinfo._is_current():
        return mask.q_seqinfo.seqstart_py
    return starts.tolist() if starts.is_cpu and not is_watched() else None


@dataclass(eq=False)
class _OverPages(AttentionBias):
    """A mask over a cache's rows laid end to end, which finds them in pages: one for each batch element."""

    mask: AttentionBias
    pages: int

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        spec = self.mask._spec(batch, q_len, self.pages * k_len, device)
        assert spec.q_starts is not None
        table = torch.arange(self.pages, dtype=torch.int32, device=device).expand(spec.q_starts.shape[0] - 1, -1)
        return spec._replace(block_tables=table, page_size=k_len, keys_overlap=True)


def _as_one_run_of_rows(keys: Any, values: Any, bias: Any) -> tuple[Cache, Cache, AttentionBias]:
    """Flattens the caches if that copies nothing. A head-major one is read as pages instead."""
    parts = []
    for name, cache in (("cache_k", keys), ("cache_v", values)):
        rows, *coefficients = parts_of(cache)
        check_dense(name, rows)
        if rows.ndim not in (4, 5):
            raise ValueError(f"{name} must be [B, M, (G,) H, D], not {list(rows.shape)}")
        parts += [rows, *(each.expand(*rows.shape[:-1], -1) for each in coefficients if each is not None and each.ndim)]
    mask, terms = (bias.mask, bias.terms) if isinstance(bias, _CombinedBias) else (bias, ())
    assert mask is not None
    views = all(min(part.shape[:2]) <= 1 or part.stride(0) == part.shape[1] * part.stride(1) for part in parts)
    if views or is_user_defined(mask):  # a user's own mask has only its dense form, which is as long as the cache
        return _flattened(keys), _flattened(values), bias
    return keys, values, _CombinedBias(_OverPages(mask, keys.shape[0]), terms)


def _flattened(rows: Any) -> Any:
    return rows.map_rows(_flattened) if isinstance(rows, QuantizedKV) else rows.flatten(0, 1)[None]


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
