"""Rotary embeddings from tables of cosines and sines, which may hold any numbers."""

import math

import torch
from torch import Tensor

from attn.integrations.flash_attn._checks import can_read, check_rank, check_table, describe
from attn.integrations.flash_attn._masks import locate_rows


def check_tables(x: Tensor, cos: Tensor, sin: Tensor, positions: int) -> None:
    pairs = x.shape[-1] // 2
    for table in (cos, sin):
        fits = isinstance(table, Tensor) and table.ndim == 2 and table.is_floating_point() and table.device == x.device
        if not fits or table.shape != cos.shape or table.shape[0] < positions or not 0 < table.shape[1] <= pairs:
            raise ValueError(
                f"the rotary cos and sin must be alike, [at least {positions} positions, 1 to {pairs} pairs] on "
                f"{x.device}, not {describe(cos)} and {describe(sin)}"
            )


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`cos` and `sin` have a row for each of `x`'s, which all heads share."""
    pairs, wide = cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos.unsqueeze(-2).to(wide), sin.unsqueeze(-2).to(wide)
    axis = -1 if interleaved else -2
    a, b = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack((a * cos - b * sin, a * sin + b * cos), axis).flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.shape[-1] else torch.cat((turned, x[..., 2 * pairs :]), -1)


def turn_at(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """A position outside the tables raises, or where only the device knows, gives NaN."""
    rows = positions.clamp(0, cos.shape[0] - 1)
    outside = rows != positions
    if can_read(outside) and outside.any():
        raise ValueError(f"the rotary tables have {cos.shape[0]} positions, but a token is at {positions[outside][0]}")
    return turn(x, cos[rows].masked_fill(outside.unsqueeze(-1), math.nan), sin[rows], interleaved)


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None, interleaved: bool
) -> Tensor:
    """Turns each row at its index in its sequence plus the sequence's offset. The tables get no gradient."""
    check_rank("x", x, 4 if cu_seqlens is None else 3)
    check_tables(x, cos, sin, 0)
    cos, sin = cos.detach(), sin.detach()
    if cu_seqlens is None and not isinstance(offsets, Tensor):
        if offsets < 0:
            raise ValueError(f"seqlen_offsets must be at least 0, not {offsets}")
        check_tables(x, cos, sin, end := offsets + x.shape[1])
        return turn(x, cos[offsets:end], sin[offsets:end], interleaved)

    if cu_seqlens is not None:
        check_table("cu_seqlens", cu_seqlens := cu_seqlens.int(), x.device)
    sequence, index = locate_rows(x, cu_seqlens)
    if isinstance(offsets, Tensor):
        offsets = offsets.int() if offsets.dtype is torch.int64 else offsets
        check_table("seqlen_offsets", offsets, x.device, x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1)
        offsets = offsets[sequence]
    if cu_seqlens is None:
        return turn_at(x, cos, sin, index + offsets, interleaved)
    owned = index >= 0
    return torch.where(owned[:, None, None], turn_at(x, cos, sin, (index + offsets) * owned, interleaved), x)
