"""The two products, with K and V as numbers or as codes.

Codes are not dequantized. They enter the products as they are, and their coefficients are applied to the scores and
the weights, which are far fewer:

    q . (codes * scale + shift)  =  (q . codes) * scale + sum(q) * shift

- Codes are read in 16-bit words, which tensor cores load and transpose as they do numbers. Each plane of a word
  gets a product of its own, with the features of Q or of the result that belong to it.
- With several groups, a tile has a copy of its rows for each, in which the other groups' features count for nothing.
  Decoding leaves most of a tensor core's rows empty anyway.

Layouts that don't suit this are dequantized by `load_features`, and have one plane and one group here.
"""

# Triton accepts no annotation on a tuple that grows, and a CodingParams is there whenever a Reader has planes.
# mypy: disable-error-code="assignment, union-attr"

from typing import NamedTuple

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import CallParams, CodingParams, View
from attn.backends.triton.common.codes import load_coefficients, load_features
from attn.backends.triton.common.keys import key_rows
from attn.backends.triton.common.numerics import add_product, dot, narrow, widen
from attn.backends.triton.common.rows import Rows, address, elements, load_tile
from attn.backends.triton.common.sequence import Head, Sequence
from attn.backends.triton.decode.plan import DecodePlan, Reader
from attn.backends.triton.decode.unpack import float16_unit, int4_origin, unpack

# Weights are at most 1. Times this they fill float16's range, and small ones keep their precision.
FLOAT16_LIFT = tl.constexpr(2.0**15)


class Planes(NamedTuple):
    """Features of the query or of the result."""

    tiles: tuple[tl.tensor, ...]  # each [groups * rows, words]
    sums: tl.tensor  # what multiplies K's shift, [groups, rows]; or what V's shift adds, folded


@triton.jit
def load_query(call: CallParams, rows: Rows, first: tl.constexpr, width: tl.constexpr, plan: DecodePlan) -> Planes:
    tiles, sums = (), tl.zeros([plan.key.groups, plan.block_m], tl.float32)
    for plane in tl.static_range(plan.key.planes):
        features = tl.arange(0, width // plan.key.planes) * plan.key.planes + (first + plane)
        tile = load_tile(rows, features)
        if plan.key.planes > 1:
            copies = tl.where(_in_group(call.key_coding, features, plan.key), widen(tile)[None, :, :], 0.0)
            sums += tl.sum(copies, 2)
            tile = narrow(_stacked(copies), tile.dtype)
        tiles += (tile,)
    return Planes(tiles, sums)


@triton.jit
def key_products(
    call: CallParams,
    sequence: Sequence,
    head: Head,
    query: Planes,
    keys: tl.tensor,
    present: tl.tensor,
    first: tl.constexpr,
    width: tl.constexpr,
    plan: DecodePlan,
) -> tl.tensor:
    """[rows, keys] of q . k, over the features that `query` holds."""
    if plan.key.planes == 1:
        tile = load_features(call, call.key, call.key_coding, sequence, head, keys, present, first, width)
        products = dot(query.tiles[0], tl.trans(tile), None, plan.precision)
    else:
        words = tl.trans(_load_words(call, call.key, sequence, head, keys, present, first, width, plan.key))
        products = tl.zeros([plan.key.groups * plan.block_m, plan.block_n], tl.float32)
        for plane in tl.static_range(plan.key.planes):
            codes = unpack(words, plane, call.key_coding.format, plan.key.method, query.tiles[0].dtype, plan.ptx)
            products = dot(query.tiles[plane], codes, products, plan.precision)
        scale, shift = _coefficients(call, call.key_coding, sequence, head, keys, present, plan.key)
        products = products.reshape(plan.key.groups, plan.block_m, plan.block_n) * scale
        if call.key_coding.shift is not None or call.key_coding.format == "int4":
            products = tl.fma(query.sums[:, :, None], shift, products)
        products = tl.sum(products, 0)
    return products


@triton.jit
def start_result(plan: DecodePlan) -> Planes:
    tiles = ()
    for _ in tl.static_range(plan.value.planes):
        tiles += (tl.zeros([plan.value.groups * plan.block_m, plan.block_v // plan.value.planes], tl.float32),)
    return Planes(tiles, tl.zeros([plan.value.groups * plan.block_m, plan.fold], tl.float32))


@triton.jit
def add_values(
    call: CallParams,
    view: View,
    sequence: Sequence,
    head: Head,
    result: Planes,
    weights: tl.tensor,
    decay: tl.tensor,
    keys: tl.tensor,
    present: tl.tensor,
    plan: DecodePlan,
) -> Planes:
    """result * decay + weights @ V"""
    tiles, sums = (), result.sums
    if plan.value.planes == 1:
        tile = load_features(call, view, call.value_coding, sequence, head, keys, present, 0, plan.block_v)
        tiles += (add_product(result.tiles[0] * decay[:, None], weights, tile, plan.precision, plan.long_sums),)
    else:
        words = _load_words(call, view, sequence, head, keys, present, 0, plan.block_v, plan.value)
        scale, shift = _coefficients(call, call.value_coding, sequence, head, keys, present, plan.value)
        if float16_unit(plan.value.method):  # All keys have one scale, which `result_plane` applies.
            scaled = narrow(weights * FLOAT16_LIFT, tl.float16)
        else:  # In bfloat16 whatever the query's dtype: a small weight times a small scale would underflow float16.
            scaled = narrow(_stacked(weights[None, :, :] * scale), tl.bfloat16)
        decays = _stacked(tl.broadcast_to(decay[None, :, None], [plan.value.groups, plan.block_m, 1]))
        if call.value_coding.shift is not None or call.value_coding.format == "int4":
            sums = sums * decays + folded(_stacked(weights[None, :, :] * shift), plan)
        for plane in tl.static_range(plan.value.planes):
            codes = unpack(words, plane, call.value_coding.format, plan.value.method, scaled.dtype, plan.ptx)
            tiles += (add_product(result.tiles[plane] * decays, scaled, codes, plan.precision, plan.long_sums),)
    return Planes(tiles, sums)


@triton.jit
def result_plane(
    call: CallParams, head: Head, result: Planes, plane: tl.constexpr, plan: DecodePlan
) -> tuple[tl.tensor, tl.tensor]:
    """Some features, and [rows, features] of their weighted sums."""
    features = tl.arange(0, plan.block_v // plan.value.planes) * plan.value.planes + plane
    tile = result.tiles[plane]
    if float16_unit(plan.value.method):
        scale = widen(tl.load(address(call.value_coding.scale, 0, 0, head.group, head.kv)))
        tile = tile * (float16_unit(plan.value.method) / FLOAT16_LIFT) * scale
    if plan.value.planes > 1:
        copies = (tile + tl.sum(result.sums, 1)[:, None]).reshape(plan.value.groups, plan.block_m, tile.shape[1])
        tile = tl.sum(tl.where(_in_group(call.value_coding, features, plan.value), copies, 0.0), 0)
    return features, tile


@triton.jit
def folded(tile: tl.tensor, plan: DecodePlan) -> tl.tensor:
    """Sums [rows, keys] as far as each thread can alone. The rest takes barriers, and can wait for the loop's end."""
    return tl.sum(tile.reshape(tile.shape[0], plan.block_n // plan.fold, plan.fold), 1)


@triton.jit
def _load_words(
    call: CallParams,
    view: View,
    sequence: Sequence,
    head: Head,
    keys: tl.tensor,
    present: tl.tensor,
    first: tl.constexpr,
    width: tl.constexpr,
    reader: Reader,
) -> tl.tensor:
    starts = key_rows(call, view, sequence, head, keys, present).pointers.to(tl.pointer_type(tl.int16))
    rows = Rows(tl.multiple_of(starts, reader.alignment), present, 1, view.width // 2)
    return load_tile(rows, tl.arange(0, width // reader.planes) + first // reader.planes)


@triton.jit
def _coefficients(
    call: CallParams,
    coding: CodingParams,
    sequence: Sequence,
    head: Head,
    keys: tl.tensor,
    present: tl.tensor,
    reader: Reader,
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and shift of codes as `unpack` gives them, to broadcast against [groups, rows, keys]."""
    scale = _load_coefficients(call, coding, coding.scale, sequence, head, keys, present, reader)
    shift = scale * int4_origin(reader.method) if coding.format == "int4" else tl.zeros_like(scale)
    if coding.shift is not None:
        shift += _load_coefficients(call, coding, coding.shift, sequence, head, keys, present, reader)
    return tl.trans(scale)[:, None, :], tl.trans(shift)[:, None, :]


@triton.jit
def _load_coefficients(
    call: CallParams,
    coding: CodingParams,
    view: View,
    sequence: Sequence,
    head: Head,
    keys: tl.tensor,
    present: tl.tensor,
    reader: Reader,
) -> tl.tensor:
    groups = tl.arange(0, reader.groups)
    dtype: tl.constexpr = view.pointer.dtype.element_ty  # type: ignore[attr-defined]
    if coding.by_token and reader.lone_halves and dtype != tl.float32:
        # NVIDIA fetches nothing under 4 bytes ahead of time, so take the aligned word that holds each.
        pointers, exist = elements(key_rows(call, view, sequence, head, keys, present), groups)
        first_row = address(view, 0, 0, head.group, head.kv) + groups[None, :] * view.last_stride
        halves = (first_row.to(tl.int64) >> 1).to(tl.int32) & 1
        words = tl.load((pointers - halves).to(tl.pointer_type(tl.int32)), exist, 0)
        coefficients = widen((words >> halves * 16).to(tl.int16).to(dtype, bitcast=True))
    else:
        coefficients = load_coefficients(call, coding, view, sequence, head, keys, present, groups)
    return coefficients


@triton.jit
def _in_group(coding: CodingParams, features: tl.tensor, reader: Reader) -> tl.tensor:
    """[groups, 1, features]"""
    return (features // coding.group_size)[None, None, :] == tl.arange(0, reader.groups)[:, None, None]


@triton.jit
def _stacked(copies: tl.tensor) -> tl.tensor:
    return copies.reshape(copies.shape[0] * copies.shape[1], copies.shape[2])
