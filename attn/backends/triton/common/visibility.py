"""Which keys a query sees under the band, and so the span of tiles that a block of queries or keys may visit."""

from typing import NamedTuple

import triton
import triton.language as tl

from attn.backends.triton.common.numerics import clamp
from attn.backends.triton.common.sequence import Sequence


class TileSpan(NamedTuple):
    # The positions that anything in the block sees.
    start: tl.tensor
    end: tl.tensor
    # The tiles that hold them, and among those the ones that everything in the block sees whole.
    first_tile: tl.tensor
    end_tile: tl.tensor
    first_inner: tl.tensor
    end_inner: tl.tensor


@triton.jit
def visible(sequence: Sequence, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """For positions past the end of the queries, the answer means nothing."""
    # As unsigned numbers, one comparison checks both ends of a range.
    width = tl.where(sequence.low <= sequence.high, (sequence.high - sequence.low).to(tl.uint32) + 1, 0)
    in_band = (keys - (queries + sequence.low)).to(tl.uint32) < width
    return in_band & (keys.to(tl.uint32) < sequence.keys.to(tl.uint32))


@triton.jit
def key_span(sequence: Sequence, first_query: tl.tensor, count: tl.tensor, block: tl.constexpr) -> TileSpan:
    """The keys that `count` consecutive queries see, in tiles of `block`."""
    last_query = tl.minimum(first_query + count, sequence.queries) - 1
    return _span(first_query, last_query, sequence.low, sequence.high, sequence.keys, block)


@triton.jit
def query_span(sequence: Sequence, first_key: tl.tensor, count: tl.tensor, block: tl.constexpr) -> TileSpan:
    """The queries that see `count` consecutive keys, in tiles of `block`."""
    last_key = tl.minimum(first_key + count, sequence.keys) - 1
    return _span(tl.maximum(first_key, 0), last_key, -sequence.high, -sequence.low, sequence.queries, block)


@triton.jit
def _span(
    first: tl.tensor, last: tl.tensor, low: tl.tensor, high: tl.tensor, length: tl.tensor, block: tl.constexpr
) -> TileSpan:
    start = clamp(first + low, 0, length)
    end = tl.where(first <= last, clamp(last + high + 1, start, length), start)
    first_tile = start // block
    end_tile = tl.where(start < end, (end + block - 1) // block, first_tile)
    first_inner = clamp((clamp(last + low, 0, length) + block - 1) // block, first_tile, end_tile)
    end_inner = clamp(clamp(first + high + 1, 0, length) // block, first_inner, end_tile)
    return TileSpan(start, end, first_tile, end_tile, first_inner, end_inner)


@triton.jit
def within(span: TileSpan, positions: tl.tensor) -> tl.tensor:
    return (positions >= span.start) & (positions < span.end)


@triton.jit
def tile_count(span: TileSpan, edge: tl.constexpr) -> tl.tensor:
    count = span.end_inner - span.first_inner
    if edge:
        count = span.end_tile - span.first_tile - count
    return count


@triton.jit
def band_tile(span: TileSpan, step: tl.tensor, edge: tl.constexpr) -> tl.tensor:
    """The tile at `step` among the inner ones, or among those on the edges."""
    if edge:
        tile = span.first_tile + step
        tile += tl.where(tile < span.first_inner, 0, span.end_inner - span.first_inner)
    else:
        tile = span.first_inner + step
    return tile


@triton.jit
def tile_positions(
    span: TileSpan, tile: tl.tensor, edge: tl.constexpr, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The positions in a tile, and which to load. The others may hold NaN, which a weight of 0 would not remove."""
    positions = tile * block + tl.arange(0, block)
    return positions, within(span, positions) if edge else tl.full([block], True, tl.int1)


@triton.jit
def visited_tile(span: TileSpan, visit: tl.tensor) -> tl.tensor:
    """The tile that is reached after `visit` steps, inner tiles first, for a kernel that loads ahead."""
    inner = tile_count(span, False)
    return tl.where(visit < inner, span.first_inner + visit, band_tile(span, visit - inner, True))
