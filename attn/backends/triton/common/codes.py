"""Dequantizing K and V of any format, grouping and strides, in float32, with no FP8 hardware."""

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import CallParams, CodingParams, View
from attn.backends.triton.common.keys import key_rows
from attn.backends.triton.common.numerics import narrow, widen
from attn.backends.triton.common.rows import load_tile
from attn.backends.triton.common.sequence import Head, Sequence

NAN = tl.constexpr(0x7E00)  # in float16


@triton.jit
def load_features(
    call: CallParams,
    view: View,
    coding: CodingParams,
    sequence: Sequence,
    head: Head,
    keys: tl.tensor,
    present: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    """[keys, width] of K or V in the query's dtype, from feature `first`, a multiple of `width`."""
    rows = key_rows(call, view, sequence, head, keys, present)
    features = tl.arange(0, width) + first
    if rows.pointers.dtype.element_ty != tl.int8:  # Triton 3.6 cannot compare a CodingParams with None
        tile = load_tile(rows, features)
    else:
        if coding.format == "int4":
            pairs = load_tile(rows, tl.arange(0, width // 2) + first // 2)
            tile = tl.interleave(pairs & 15, (pairs >> 4) & 15).to(tl.float32)
        else:
            tile = byte_values(load_tile(rows, features), coding.format)
        tile *= _by_feature(call, coding, coding.scale, sequence, head, keys, present, first, width)
        if coding.shift is not None:
            tile += _by_feature(call, coding, coding.shift, sequence, head, keys, present, first, width)
        tile = narrow(tile, call.query.pointer.dtype.element_ty)  # type: ignore[attr-defined]
    return tile


@triton.jit
def byte_values(codes: tl.tensor, format: tl.constexpr) -> tl.tensor:
    """From signed integers that hold one byte each, to float32."""
    if format == "int8":
        values = codes.to(tl.float32)
    else:
        # In a float16 the same fields, subnormals included, mean a number 256 times smaller.
        bits = (codes.to(tl.int16) << 7) & -0x4080
        bits = tl.where((codes & 0x7F) == 0x7F, NAN, bits).to(tl.int16)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@triton.jit
def load_coefficients(
    call: CallParams,
    coding: CodingParams,
    view: View,
    sequence: Sequence,
    head: Head,
    keys: tl.tensor,
    present: tl.tensor,
    groups: tl.tensor,
) -> tl.tensor:
    """[keys, groups] of the scale or the shift in float32, or [1, groups] if all keys share them."""
    if coding.by_token:
        coefficients = load_tile(key_rows(call, view, sequence, head, keys, present), groups)
    else:
        offsets = head.group * view.group_stride + head.kv * view.head_stride + groups * view.last_stride
        coefficients = tl.load(view.pointer + offsets, groups < view.width, 0.0)[None, :]
    return widen(coefficients)


@triton.jit
def _by_feature(
    call: CallParams,
    coding: CodingParams,
    view: View,
    sequence: Sequence,
    head: Head,
    keys: tl.tensor,
    present: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    """Coefficients that broadcast against [keys, width], each loaded once where groups and tiles line up."""
    size: tl.constexpr = coding.group_size
    if view.width == 1 or size % width == 0:
        groups = tl.arange(0, 1) + (0 if view.width == 1 else first // size)
        tile = load_coefficients(call, coding, view, sequence, head, keys, present, groups)
    elif width % size == 0:
        groups = tl.arange(0, width // size) + first // size
        by_group = load_coefficients(call, coding, view, sequence, head, keys, present, groups)[:, :, None]
        tile = tl.broadcast_to(by_group, [by_group.shape[0], width // size, size]).reshape(by_group.shape[0], width)
    else:
        groups = (tl.arange(0, width) + first) // size
        tile = load_coefficients(call, coding, view, sequence, head, keys, present, groups)
    return tile
