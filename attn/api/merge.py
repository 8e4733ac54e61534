"""`merge_attentions`: one softmax out of several, each over its own keys."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from attn.api import huge_fill
from attn.core import checks
from attn.core.symbolic import as_node
from attn.core.torch_private import is_in_forward_mode
from attn.ops.checks import check_sinks
from attn.ops.residual import huge_from, residual_of, with_residual

LARGE = 1024  # below it, an LSE's residual changes no weight by more than 3e-5


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
    *,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Combines results of `memory_efficient_attention_partial` into attention over all their keys.

    It is differentiable, and sums in float32 at least. A part whose LSE is -inf weighs nothing, whatever it holds.

    Args:
        attn_split: The parts' outputs, [B, M, (G,) (H,) K] each: a list, or stacked along a first dimension.
        lse_split: Their LSEs, [B, (G,) H, M] each, likewise. If rows were masked with a large finite bias such as
            -1e9, pass a list of the LSEs as they were returned: a copy loses the rounding error that they carry.
        write_lse: Whether to return the merged LSE.
        output_dtype: The parts' if None.
        sinks: One logit for each head, added once to the denominator of its rows.

    Returns:
        (output, lse or None).
    """
    if any(isinstance(part, Proxy) for part in (attn_split if isinstance(attn_split, list | tuple) else [attn_split])):
        return as_node(merge_attentions, locals())
    outs, lses = _stacked("attn_split", attn_split), _stacked("lse_split", lse_split)
    if not 4 <= outs.ndim <= 6 or outs.shape[0] == 0:
        raise ValueError(f"attn_split must hold one or more parts [B, M, (G,) (H,) K], not shape {list(outs.shape)}")
    parts, batch, rows, *heads, _ = outs.shape
    checks.check_float_dtype("the dtype of attn_split", outs.dtype)
    checks.check_float_tensor("lse_split", lses, (parts, batch, *(heads or [1]), rows), outs.device)
    if output_dtype is not None:
        checks.check_float_dtype("output_dtype", output_dtype)

    wide = torch.float64 if torch.float64 in (outs.dtype, lses.dtype) else torch.float32

    def by_row(per_part: Tensor, of_sinks: Tensor | None) -> Tensor:
        rows_first = per_part.to(wide).movedim(-1, 2).reshape(outs.shape[:-1])
        if of_sinks is None:
            return rows_first
        return torch.cat([rows_first, of_sinks.to(wide).reshape(heads).expand(1, batch, rows, *heads)])

    def like_lse(per_row: Tensor) -> Tensor:
        return per_row.movedim(1, -1).reshape(lses.shape[1:]).to(lses.dtype).contiguous()

    if sinks is not None:
        check_sinks(sinks, heads, outs.device)
    logits, huge = by_row(lses, sinks), huge_from(lses.dtype)
    residuals, complete = _residuals(lse_split)
    if residuals is not None:
        logits, origin = _rebased(logits, by_row(residuals, None if sinks is None else torch.zeros_like(sinks)))

    # A compiler derives and fuses its own backward, and Dynamo 2.11 loses this Function's first gradient.
    own_backward = (
        torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and not is_in_forward_mode()
        and not torch.jit.is_tracing()
    )
    out, lse = (_Merge.apply if own_backward else _Merge.forward)(outs, logits, huge)
    out = out.to(output_dtype or outs.dtype)
    if not write_lse:
        return out, None
    if residuals is None:
        return out, like_lse(lse)
    whole = (origin + lse).to(lses.dtype)
    residual = ((origin - whole) + lse).nan_to_num(0).masked_fill(lse.isfinite() & (lse.abs() >= huge), math.nan)
    return out, with_residual(like_lse(whole), like_lse(residual), complete)


def _residuals(lse_split: Any) -> tuple[Tensor | None, bool]:
    """Those that the LSEs carry, stacked, with NaN for the others."""
    if isinstance(lse_split, Tensor):
        return residual_of(lse_split)
    found = [residual_of(lse) for lse in lse_split]
    if all(residual is None for residual, _ in found):
        return None, False
    pairs = zip(lse_split, found, strict=True)
    residuals = [torch.full_like(lse, math.nan) if residual is None else residual for lse, (residual, _) in pairs]
    return torch.stack(residuals), all(complete for _, complete in found)


def _rebased(logits: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Large logits as distances from their peak, which leaves room for the residuals; and the peak, or else 0."""
    peak = logits.detach().amax(0)
    lost = (residuals.isnan() & (logits - peak > huge_fill.NEGLIGIBLE)).any(0)
    stays = lost | (peak.abs() < LARGE) | ~peak.isfinite()
    origin = peak.masked_fill(stays, 0)
    return (logits - origin) + residuals.nan_to_num(0).masked_fill(stays, 0), origin


def _stacked(name: str, parts: Any) -> Tensor:
    if not isinstance(parts, list | tuple):
        checks.check_dense(name, parts)
        return parts
    if not parts:
        raise ValueError(f"{name} must hold at least one part, not {parts!r}")
    checks.check_dense(f"{name}[0]", parts[0])
    for index, part in enumerate(parts):
        checks.check_float_tensor(f"{name}[{index}]", part, parts[0].shape, parts[0].device)
    return torch.stack(parts)


def _softmax(logits: Tensor, huge: float) -> tuple[Tensor, Tensor]:
    """The weights and log-sum-exp over the first dimension. Where all are -inf: 0 and -inf, and no NaN gradient."""
    peak = logits.detach().amax(0)
    empty = peak == -math.inf
    terms = (logits - peak.masked_fill(empty, 0)).exp()
    total = terms.sum(0).masked_fill(empty, 1)
    total = huge_fill.checked_total(total, peak, huge)
    return terms / total, peak + total.log()


def _without_empty_parts(outs: Tensor, logits: Tensor) -> Tensor:
    """An empty part may be unwritten memory, and 0 * NaN would spread."""
    return torch.where(logits[: outs.shape[0], ..., None] == -math.inf, 0, outs)


class _Merge(torch.autograd.Function):
    """`outs` is [parts, B, M, heads..., K]. `logits` is [parts, B, M, heads...], and then perhaps the sinks.

    Only the inputs are saved, and the backward is made of torch ops, so it can be differentiated in turn.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(outs: Tensor, logits: Tensor, huge: float) -> tuple[Tensor, Tensor]:
        weights, lse = _softmax(logits, huge)
        out = (_without_empty_parts(outs, logits) * weights[: outs.shape[0], ..., None]).sum(0)
        return out.contiguous(), lse

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.huge = inputs[2]

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor, Tensor, None]:
        outs, logits = ctx.saved_tensors
        weights, _ = _softmax(logits, ctx.huge)
        dweights = (_without_empty_parts(outs, logits) * dout).sum(-1)
        if logits.shape[0] > outs.shape[0]:
            dweights = torch.cat([dweights, torch.zeros_like(dweights[:1])])  # a sink's value is 0
        dlogits = weights * (dweights - (weights * dweights).sum(0) + dlse)
        douts = weights[: outs.shape[0], ..., None] * dout
        return douts.to(outs.dtype), dlogits.masked_fill(logits == -math.inf, 0), None
