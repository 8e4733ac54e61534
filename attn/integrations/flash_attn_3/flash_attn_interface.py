"""FlashAttention-3's functions. They have no dropout and no ALiBi, so their positions differ from FlashAttention-2's.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` tune kernels and change no result: attn plans its own.
"""

from typing import Any

import torch
from torch import Tensor

import attn
from attn.integrations.flash_attn._attention import as_one_batch
from attn.integrations.flash_attn._cache import Rotary, append, cache_of
from attn.integrations.flash_attn._checks import check_options, check_rank, describe, split_heads, unpacked
from attn.integrations.flash_attn._masks import Longest, Window, dense_mask, is_banded, packed_mask, sequence_mask
from attn.integrations.flash_attn_3._attention import Extras, attend


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention of [B, Mq, H, K] over [B, Mk, Hk, K]. Returns the output, or with `return_attn_probs` (output, lse)."""
    check_rank("q", q, 4)
    mask = sequence_mask(causal, window_size, k) if attention_chunk else dense_mask(causal, window_size)
    extras = Extras(qv, q_descale, k_descale, v_descale, attention_chunk)
    return attend(q, k, v, mask, extras, softmax_scale, softcap, deterministic, s_aux, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on [B, M, 3, H, K], or with `num_heads_q` on [B, M, H + 2 * Hk, K]."""
    q, k, v = unpacked("qkv", qkv, 4, 3) if num_heads_q is None else split_heads(qkv, num_heads_q)
    options = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, *options, deterministic=deterministic, return_attn_probs=return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Longest,
    max_seqlen_k: Longest,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention within each packed sequence, of whose rows only the first `seqused_q` and `seqused_k` count.

    With None for both `cu_seqlens`, the inputs are a padded batch.
    """
    packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    if packed:
        q, k, v = as_one_batch(q, k, v, cu_seqlens_q, cu_seqlens_k, False)
    else:
        check_rank("q", q, 4)
    layout = causal, window_size, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    whole = packed and seqused_q is None and seqused_k is None and not attention_chunk
    mask = packed_mask(*layout) if whole else sequence_mask(*layout, end=seqused_k)
    extras = Extras(qv, q_descale, k_descale, v_descale, attention_chunk, seqused_q)
    result = attend(q, k, v, mask, extras, softmax_scale, softcap, deterministic, s_aux, return_attn_probs)
    return _without_batch(result) if packed else result


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: Longest = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Writes `k` and `v` into the cache at `cache_seqlens`, which stays as it is, and attends. It has no gradient.

    Returns:
        The output, or with `return_softmax_lse` (output, lse, and two empty tensors in place of scratch).
    """
    with torch.set_grad_enabled(False):
        cache = cache_of(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table, cu_seqlens_q)
        extras = Extras(qv, q_descale, k_descale, v_descale, attention_chunk)
        ends, turns = cache.lengths, rotary_cos is not None or rotary_sin is not None
        if k is not None or v is not None or turns:
            check_options(q, cache.sequences, softmax_scale, softcap, None, s_aux)
            extras.check(q, v_cache, cache.sequences)
            advances = is_banded(causal, window_size) or bool(attention_chunk)
            rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, advances, rotary_seqlens)
            q, ends = append(q, k, v, cache, rotary if turns else None, cu_seqlens_q, cu_seqlens_k_new)
        mask = sequence_mask(
            causal, window_size, k_cache, cu_seqlens_q, None, max_seqlen_q, None, cache.pages, cache_leftpad, ends
        )
        q = q if cu_seqlens_q is None else q.unsqueeze(0)
        result = attend(q, cache.k, cache.v, mask, extras, softmax_scale, softcap, False, s_aux, return_softmax_lse)
    result = result if cu_seqlens_q is None else _without_batch(result)
    return (*result, q.new_empty(0), q.new_empty(0)) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges [parts, B, M, H, K] and [parts, B, M, H] into the output and its LSE, [B, M, H]."""
    merged, lse = attn.merge_attentions(out_partial, lse_partial.mT, output_dtype=out_dtype)
    assert lse is not None
    if out is not None and (out.shape != merged.shape or out_dtype not in (None, out.dtype)):
        raise ValueError(f"out must be {out_dtype or 'a tensor'} {list(merged.shape)}, not {describe(out)}")
    return merged if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(*shapes: Any, **options: Any) -> Tensor:
    """Something to pass as `scheduler_metadata`. attn's kernels share out their work as they run."""
    return torch.empty(0, dtype=torch.int32)


def _without_batch(result: Any) -> Any:
    return result.squeeze(0) if isinstance(result, Tensor) else (result[0].squeeze(0), result[1].squeeze(0))
