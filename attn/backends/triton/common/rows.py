"""Addressing, loading and storing rows of a tensor. Offsets are 64-bit throughout."""

from typing import NamedTuple

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import CallParams, View
from attn.backends.triton.common.hidden import reveal
from attn.backends.triton.common.numerics import dot_rows, narrow, widen
from attn.backends.triton.common.sequence import Head, Sequence, stream_of


class Rows(NamedTuple):
    pointers: tl.tensor
    present: tl.tensor  # an absent row reads as zeros and is never written
    last_stride: tl.tensor
    width: tl.tensor


class Operand(NamedTuple):
    """Some dimensions of some rows, and where to find the rest."""

    tile: tl.tensor
    rows: Rows


@triton.jit
def address(view: View, batch: tl.tensor, row: tl.tensor, group: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where rows start. The indices broadcast against each other."""
    pointer = view.pointer + _offset(view, batch, view.batch_stride)
    pointer += _offset(view, group, view.group_stride) + _offset(view, head, view.head_stride)
    return pointer + _offset(view, row, view.row_stride)


@triton.jit
def _offset(view: View, index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    # Rounding changes nothing, but lets the compiler prove that wide loads are aligned.
    return tl.cast(index, tl.int64) * (stride // view.alignment * view.alignment)


@triton.jit
def rows_at(view: View, pointers: tl.tensor, present: tl.tensor) -> Rows:
    return Rows(pointers, present, view.last_stride, view.width)


@triton.jit
def query_rows(view: View, sequence: Sequence, head: Head, queries: tl.tensor, present: tl.tensor) -> Rows:
    """Rows of the query, the output or a gradient of either."""
    return rows_at(view, address(view, sequence.batch, sequence.first_row + queries, head.group, head.query), present)


@triton.jit
def lse_offsets(call: CallParams, sequence: Sequence, head: Head, queries: tl.tensor) -> tl.tensor:
    """Into a contiguous [B, G, H, Mq]."""
    return stream_of(call, sequence, head) * reveal(call.sizes.rows) + sequence.first_row + queries


@triton.jit
def elements(rows: Rows, dims: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to [rows, dims], and which of them exist."""
    pointers = rows.pointers[:, None] + dims.to(tl.int64)[None, :] * rows.last_stride
    return pointers, rows.present[:, None] & (dims < rows.width)[None, :]


@triton.jit
def load_tile(rows: Rows, dims: tl.tensor) -> tl.tensor:
    pointers, exist = elements(rows, dims)
    return tl.load(pointers, exist, 0.0)


@triton.jit
def store_tile(rows: Rows, dims: tl.tensor, tile: tl.tensor) -> None:
    pointers, exist = elements(rows, dims)
    tl.store(pointers, narrow(tile, pointers.dtype.element_ty), exist)


@triton.jit
def load_operand(rows: Rows, dims: tl.tensor) -> Operand:
    return Operand(load_tile(rows, dims), rows)


@triton.jit
def row_products(a: Operand, b: Operand, block_sum: tl.constexpr, precision: tl.constexpr) -> tl.tensor:
    """a @ b.T over whole rows.

    With `block_sum` 0 the tiles must be whole rows. Otherwise the rows are read again in slices of that width, so
    that shared memory does not grow with the head dimension, and a tile that nothing else uses is never loaded.
    """
    if block_sum == 0:
        products = dot_rows(a.tile, b.tile, None, precision)
    else:
        products = tl.zeros([a.tile.shape[0], b.tile.shape[0]], tl.float32)
        for first in range(0, a.rows.width, block_sum):
            dims = first + tl.arange(0, block_sum)
            products = dot_rows(load_tile(a.rows, dims), load_tile(b.rows, dims), products, precision)
    return products


@triton.jit
def paired_products(a: Rows, b: Rows, block: tl.constexpr) -> tl.tensor:
    """The dot product of each row of `a` with the same row of `b`."""
    total = tl.zeros(a.present.shape, tl.float32)
    for first in range(0, a.width, block):
        dims = first + tl.arange(0, block)
        total += tl.sum(widen(load_tile(a, dims)) * widen(load_tile(b, dims)), 1)
    return total
