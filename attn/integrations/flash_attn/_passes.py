"""FlashAttention-2's private passes, which ring attention and diffusers' context parallelism run by hand.

Rows that no sequence owns are always 0, which is all that `zero_tensors` asks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import attn
from attn.bias import AttentionBias
from attn.integrations.flash_attn._attention import as_one_batch, cap_of, refuse_dropout_mask, without_autocast
from attn.integrations.flash_attn._checks import check_rank, describe
from attn.integrations.flash_attn._masks import Longest, dense_mask, sequence_mask, with_slopes


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, the LSE, an empty tensor, and the `rng_state` that the backward pass needs."""
    check_rank("q", q, 4)
    bias = with_slopes(dense_mask(causal, (window_size_left, window_size_right)), alibi_slopes)
    return _forward(q, k, v, bias, dropout_p, softmax_scale, softcap, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Longest,
    max_seqlen_k: Longest,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    q, k, v = as_one_batch(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table is not None)
    tables = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table, leftpad_k, seqused_k
    bias = with_slopes(sequence_mask(causal, (window_size_left, window_size_right), k, *tables), alibi_slopes)
    out, lse, empty, rng_state = _forward(q, k, v, bias, dropout_p, softmax_scale, softcap, return_softmax)
    return out.squeeze(0), lse.squeeze(0), empty, rng_state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Overwrites `dq`, `dk` and `dv`, and returns each row's `dout . out`, shaped like the LSE."""
    check_rank("q", q, 4)
    bias = with_slopes(dense_mask(causal, (window_size_left, window_size_right)), alibi_slopes)
    saved = dout, out, softmax_lse, q, k, v
    return _backward(saved, (dq, dk, dv), bias, dropout_p, softmax_scale, softcap, deterministic, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Longest,
    max_seqlen_k: Longest,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    q, k, v = as_one_batch(q, k, v, cu_seqlens_q, cu_seqlens_k, False)
    tables = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    bias = with_slopes(sequence_mask(causal, (window_size_left, window_size_right), k, *tables), alibi_slopes)
    saved = dout[None], out[None], softmax_lse[None], q, k, v
    targets = [None if target is None else target[None] for target in (dq, dk, dv)]
    return _backward(saved, targets, bias, dropout_p, softmax_scale, softcap, deterministic, rng_state)[0]


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: AttentionBias | None,
    p: float,
    scale: float | None,
    softcap: float,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if return_softmax:
        refuse_dropout_mask("return_softmax", p)
    rng_state = torch.randint(1 << 62, (2,), device=q.device) if p else q.new_zeros(2, dtype=torch.int64)
    with without_autocast(q):
        out, lse = attn.memory_efficient_attention_forward_requires_grad(
            q, k, v, bias, p, scale, softcap=cap_of(softcap), seed=rng_state[0] if p else None
        )
    return out, lse, q.new_empty(0), rng_state


def _backward(
    saved: tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor],
    targets: Sequence[Tensor | None],
    bias: AttentionBias | None,
    p: float,
    scale: float | None,
    softcap: float,
    deterministic: bool,
    rng_state: Tensor | None,
) -> Tensor:
    dout, out, lse, q, k, v = saved
    if p and rng_state is None:
        raise ValueError(f"dropout_p={p} needs the rng_state that the forward pass returned")
    for name, target, like in zip(("dq", "dk", "dv"), targets, (q, k, v), strict=True):
        if target is not None and target.shape != like.shape:
            raise ValueError(f"{name} must have the shape of {name[1]}, {list(like.shape)}, not {describe(target)}")
    options: dict[str, Any] = {"softcap": cap_of(softcap), "seed": None if rng_state is None else rng_state[0]}
    with torch.no_grad(), without_autocast(q):
        gradients = attn.attention_backward(*saved, bias, p, scale, deterministic=deterministic or None, **options)
        for target, gradient in zip(targets, (gradients.dq, gradients.dk, gradients.dv), strict=True):
            if target is not None:
                target.copy_(gradient)
        return (dout * out).sum(-1, dtype=lse.dtype).mT
