"""Where a sequence's queries and keys lie, and which heads go together. Every table entry is clamped here.

That keeps kernels inside the tensors. `bad_tables` then makes NaN the rows of an entry that needed it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import CallParams
from attn.backends.triton.common.hidden import reveal
from attn.backends.triton.common.numerics import clamp
from attn.core.mask import MAX_LENGTH

MAX_OFFSET = tl.constexpr(MAX_LENGTH)


class Sequence(NamedTuple):
    number: tl.tensor  # its entry in the tables
    batch: tl.tensor
    first_row: tl.tensor
    queries: tl.tensor
    first_column: tl.tensor
    keys: tl.tensor
    diagonal: tl.tensor  # query i is level with key i + diagonal
    low: tl.tensor  # and sees the keys from i + low
    high: tl.tensor  # to i + high


class Head(NamedTuple):
    number: tl.tensor  # among the query heads of all groups
    group: tl.tensor
    query: tl.tensor  # within the group
    kv: tl.tensor  # within the group


@triton.jit
def head_count(call: CallParams) -> tl.tensor:
    return reveal(call.sizes.groups) * reveal(call.sizes.heads)


@triton.jit
def has_ragged_keys(call: CallParams) -> tl.constexpr:
    return call.tables.k_starts is not None or call.tables.k_ends is not None or call.tables.k_lengths is not None


@triton.jit
def locate_head(call: CallParams, number: tl.tensor) -> Head:
    """`number` is a scalar, or holds a head for each row of a tile."""
    heads = reveal(call.sizes.heads)
    return Head(number, number // heads, number % heads, number % heads // call.heads_per_kv_head)


@triton.jit
def stream_of(call: CallParams, sequence: Sequence, head: Head) -> tl.tensor:
    """The head's place in [B, G, H]."""
    return tl.cast(sequence.batch, tl.int64) * head_count(call) + head.number


@triton.jit
def locate_sequence(call: CallParams, number: tl.tensor) -> Sequence:
    """In a packed call, `number` may also be -1 or n: the rows before and after all sequences, which see no key."""
    entry = clamp(number, 0, reveal(call.sizes.sequences) - 1)
    first_column, end_column = column_range(call, entry)
    keys = end_column - first_column
    if call.tables.q_starts is None:
        batch, first_row, queries = number, 0, reveal(call.sizes.rows)
    else:
        batch, first_row = 0, first_packed_row(call, number)
        queries = tl.maximum(first_packed_row(call, number + 1) - first_row, 0)
        keys = tl.where(entry == number, keys, 0)

    diagonal = reveal(call.band.bottom_right) * (keys - queries) + reveal(call.band.offset)
    if call.tables.offsets is not None:
        diagonal += clamp(tl.load(call.tables.offsets + entry), -MAX_OFFSET, MAX_OFFSET)
    low, high = diagonal - reveal(call.band.left), diagonal + reveal(call.band.right)
    return Sequence(entry, batch, first_row, queries, first_column, keys, diagonal, low, high)


@triton.jit
def first_packed_row(call: CallParams, number: tl.tensor) -> tl.tensor:
    """`q_starts`, continued with 0 before it and the number of rows after it."""
    rows = reveal(call.sizes.rows)
    listed = (number >= 0) & (number <= reveal(call.sizes.sequences))
    return clamp(tl.load(call.tables.q_starts + number, listed, tl.where(number < 0, 0, rows)), 0, rows)


@triton.jit
def column_range(call: CallParams, entry: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first column of a sequence and the one past its last. `entry` may be a vector."""
    columns = reveal(call.sizes.columns)
    start = entry * 0
    if call.tables.k_starts is not None:
        start = clamp(tl.load(call.tables.k_starts + entry), 0, columns)
    end = entry * 0 + columns
    if call.tables.k_cumulative:
        end = clamp(tl.load(call.tables.k_starts + entry + 1), start, columns)
    elif call.tables.k_ends is not None:
        end = clamp(tl.load(call.tables.k_ends + entry), start, columns)
    if call.tables.k_lengths is not None:
        end = start + clamp(tl.load(call.tables.k_lengths + entry), 0, end - start)
    return start, end
