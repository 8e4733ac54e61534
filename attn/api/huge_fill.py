"""Rows whose LSE is so large that it has lost the log of their sum, and which came without their residual."""

import math

import torch
from torch import Tensor

from attn import ops
from attn.core.torch_private import is_watched
from attn.ops.residual import huge_from, residual_of

NEGLIGIBLE = -40  # keys whose LSE is this far below their row's weigh nothing, whatever the residuals


def checked_total(total: Tensor, peak: Tensor, huge: float) -> Tensor:
    """A merge's sum of exp(LSE - peak), with NaN where rounding hides how the parts near the peak compare."""
    if _host_can_read(peak) and peak.numel() and peak.abs().max().item() < huge:
        return total
    unknown = (peak.abs() >= huge) & (total > 1)
    _refuse(unknown, "lse_split")
    return total.masked_fill(unknown, math.nan)


def residual_for_backward(
    call: ops.Call, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None
) -> tuple[Tensor | None, Tensor]:
    """The residual of `lse`, and `dout` with NaN in the rows where that matters and cannot be known."""
    if call.mask.bias is None and call.score_mod is None:
        return None, dout
    carried, complete = residual_of(lse)
    if complete:
        return carried, dout
    residual = torch.full_like(lse, math.nan) if carried is None else carried
    lost = residual.isnan() & (lse.abs() >= huge_from(lse.dtype)) & lse.isfinite()
    residual = residual.nan_to_num(0)
    if _host_can_read(lost) and not lost.any():
        return residual, dout

    own_out, own_lse, own_residual = ops.forward(_without_keys_unless_any(lost, call))
    assert own_lse is not None and own_residual is not None
    # The same output shows that these are all the keys of the row.
    rounding = max(torch.finfo(out.dtype).eps, torch.finfo(call.query.dtype).eps, 1e-5)
    same = _like(lse, (own_out - out).abs().amax(-1) <= rounding * out.abs().amax(-1)) & (own_lse == lse)
    matters = _like(lse, (dout != 0).any(-1))
    if dlse is not None:
        matters = matters | (dlse != 0)
    unknown = lost & matters & ~same & (own_lse - lse > NEGLIGIBLE)
    _refuse(unknown, "lse")
    rows = (unknown if dout.ndim == 3 else unknown.unsqueeze(-2)).movedim(-1, 1)
    return torch.where(lost & same, own_residual, residual), dout.masked_fill(rows, math.nan)


def _refuse(rows: Tensor, name: str) -> None:
    """Raises if the host can see that any of `rows` is set. Elsewhere the caller makes them NaN."""
    if _host_can_read(rows) and rows.any():
        raise ValueError(
            f"in {int(rows.sum())} rows of {name} a huge fill, such as finfo.min, has swallowed the log of the sum: "
            "hide keys with -inf or a bool mask, or pass each LSE as attn returned it, not copied, stacked or changed"
        )


def _like(lse: Tensor, per_row: Tensor) -> Tensor:
    """[B, M, (G,) (H,)] in the LSE's layout."""
    return per_row.unsqueeze(1) if per_row.ndim < lse.ndim else per_row.movedim(1, -1)


def _without_keys_unless_any(rows: Tensor, call: ops.Call) -> ops.Call:
    """Lets a GPU skip a pass that no row needs, with no wait for the host."""
    if call.mask.ragged_keys or call.mask.paged or type(rows) is not Tensor:
        return call
    lengths = rows.flatten(1).any(1).int() * call.key.shape[1]
    return call._replace(mask=call.mask._replace(k_lengths=lengths))


def _host_can_read(tensor: Tensor) -> bool:
    return not is_watched() and type(tensor) is Tensor and tensor.is_cpu
