"""The one call behind every function, with FlashAttention's conventions for its options."""

import contextlib
from typing import Any

import torch
from torch import Tensor

import attn
from attn.bias import AttentionBias
from attn.core.torch_private import is_any_autocast_enabled
from attn.integrations.flash_attn._checks import check_rank, check_table
from attn.integrations.flash_attn._masks import with_slopes

AS_IT_IS = contextlib.nullcontext()


def attend(
    q: Tensor,
    k: Any,
    v: Any,
    mask: AttentionBias | None,
    dropout_p: float,
    softmax_scale: float | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    sinks: Tensor | None,
    return_lse: Any,
) -> Any:
    """Returns the output, or (output, lse)."""
    with without_autocast(q):
        return attn.memory_efficient_attention(
            q,
            k,
            v,
            mask if alibi_slopes is None else with_slopes(mask, alibi_slopes),
            dropout_p,
            softmax_scale,
            softcap=cap_of(softcap),
            sinks=sinks,
            return_lse=return_lse,
            deterministic=deterministic or None,  # False, the default, must not overrule torch's flag
        )


def cap_of(softcap: float | None) -> float | None:
    return None if softcap is None or softcap <= 0 else softcap


def without_autocast(q: Tensor) -> contextlib.AbstractContextManager[Any]:
    """FlashAttention's result has the query's dtype, whatever autocast's is."""
    if not is_any_autocast_enabled():
        return AS_IT_IS
    device = "cuda" if q.is_cuda else "cpu" if q.is_cpu else q.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is not q.dtype:
        return torch.autocast(device, enabled=False)
    return AS_IT_IS


def as_one_batch(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, paged: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Packed rows as a batch of 1. Pages stay as they are."""
    rank = 4 if paged else 3
    if not (type(q) is type(k) is type(v) is Tensor and q.ndim == 3 and k.ndim == v.ndim == rank):
        check_rank("q", q, 3)
        check_rank("k", k, rank)
        check_rank("v", v, rank)
    if paged or cu_seqlens_q is None or cu_seqlens_k is None:  # otherwise the mask checks them
        check_table("cu_seqlens_q", cu_seqlens_q, q.device)
        check_table("cu_seqlens_k", cu_seqlens_k, q.device, cu_seqlens_q.shape[0])
    return (q[None], k, v) if paged else (q[None], k[None], v[None])


def refuse_dropout_mask(name: str, dropout_p: float) -> None:
    if dropout_p:
        raise NotImplementedError(
            f"{name}=True with dropout_p={dropout_p} asks for S_dmask, the scores and drops that attn never stores"
        )
