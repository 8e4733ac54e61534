"""FlashAttention-2's functions. Hosts inspect the signatures, so each is written out.

`s_aux` is an addition: attention sinks, [H]. transformers drops a model's sinks unless it finds that name.
"""

from typing import Any

import torch
from torch import Tensor

from attn.integrations.flash_attn._attention import AS_IT_IS, as_one_batch, attend, refuse_dropout_mask
from attn.integrations.flash_attn._cache import Rotary, append, cache_of
from attn.integrations.flash_attn._checks import check_options, check_rank, unpacked
from attn.integrations.flash_attn._masks import (
    Longest,
    Window,
    cached_mask,
    dense_mask,
    is_banded,
    packed_mask,
    sequence_mask,
)
from attn.integrations.flash_attn._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)

_wrapped_flash_attn_forward, _wrapped_flash_attn_varlen_forward = _flash_attn_forward, _flash_attn_varlen_forward
_wrapped_flash_attn_backward, _wrapped_flash_attn_varlen_backward = _flash_attn_backward, _flash_attn_varlen_backward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention of [B, Mq, H, K] over [B, Mk, Hk, K]. `causal` and the window align with the bottom right.

    Returns:
        The output, or with `return_attn_probs` (output, lse [B, H, Mq], an empty tensor).
    """
    check_rank("q", q, 4)
    if return_attn_probs:
        refuse_dropout_mask("return_attn_probs", dropout_p)
    mask = dense_mask(causal, window_size)
    result = attend(
        q, k, v, mask, dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, s_aux, return_attn_probs
    )
    return (*result, q.new_empty(0)) if return_attn_probs else result


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on [B, M, 3, H, K]."""
    q, k, v = unpacked("qkv", qkv, 4, 3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with K and V in [B, Mk, 2, Hk, K]."""
    k, v = unpacked("kv", kv, 4, 2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Longest,
    max_seqlen_k: Longest,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention within each of the sequences packed into [Tq, H, K] and [Tk, Hk, K]. The LSE is [H, Tq].

    With `block_table`, K and V are [pages, page_size, Hk, K].
    """
    q, k, v = as_one_batch(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table is not None)
    if return_attn_probs:
        refuse_dropout_mask("return_attn_probs", dropout_p)
    layout = causal, window_size, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    mask = packed_mask(*layout) if block_table is None else sequence_mask(*layout, block_table)
    result = attend(
        q, k, v, mask, dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, s_aux, return_attn_probs
    )
    return (result[0].squeeze(0), result[1].squeeze(0), q.new_empty(0)) if return_attn_probs else result.squeeze(0)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: Longest,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on [T, 3, H, K]."""
    q, k, v = unpacked("qkv", qkv, 3, 3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Longest,
    max_seqlen_k: Longest,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with K and V in [Tk, 2, Hk, K]."""
    k, v = unpacked("kv", kv, 3, 2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Writes `k` and `v` into the cache at `cache_seqlens`, which stays as it is, and attends. It has no gradient.

    Returns:
        The output, or with `return_softmax_lse` (output, lse).
    """
    with torch.set_grad_enabled(False) if torch.is_grad_enabled() else AS_IT_IS:
        cache = cache_of(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
        ends, turns = cache.lengths, rotary_cos is not None or rotary_sin is not None
        if k is not None or v is not None or turns:
            check_options(q, cache.sequences, softmax_scale, softcap, alibi_slopes, s_aux)
            rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, is_banded(causal, window_size))
            q, ends = append(q, k, v, cache, rotary if turns else None)
        mask = cached_mask(causal, window_size, k_cache, cache.pages, cache_leftpad, ends)
        return attend(
            q, cache.k, cache.v, mask, 0, softmax_scale, softcap, alibi_slopes, False, s_aux, return_softmax_lse
        )
