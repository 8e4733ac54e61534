"""Which tiles a program visits. There are two sources: the band's span alone, or what a list leaves of it.

A kernel walks twice: over the tiles that need no mask, and then over those on an edge of the band or of a block.

    walk = start_walk(call, sequence, head, own_tile, span)
    for edge in tl.static_range(2):
        for step in range(step_count(call, walk, edge)):
            tile = tile_at(call, walk, step, edge)
            keys, present = tile_positions(span, tile, edge, block)
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import CallParams
from attn.backends.triton.common.hidden import reveal
from attn.backends.triton.common.sequence import Sequence
from attn.backends.triton.common.tile_lists import COUNTS
from attn.backends.triton.common.visibility import TileSpan, band_tile, tile_count


class ListWalk(NamedTuple):
    entries: tl.tensor
    full: TileSpan  # the band's, with places in the list for its tiles
    first_partial: tl.tensor  # its place, from which the others descend
    partial_tiles: tl.tensor


@triton.jit
def start_walk(call: CallParams, sequence: Sequence, lane: tl.tensor, own_tile: tl.tensor, span: TileSpan) -> tl.tuple:
    """Gives `span` itself or a `ListWalk`. `lane` is the head, or counts groups of the `Walker`'s heads."""
    if call.lists is None:
        return span
    else:
        lanes, own_tiles, tiles = reveal(call.lists.lanes), reveal(call.lists.own_tiles), reveal(call.lists.other_tiles)
        index = tl.minimum(sequence.number, reveal(call.lists.sequences) - 1) * lanes + tl.minimum(lane, lanes - 1)
        index = index * own_tiles + tl.minimum(own_tile, own_tiles - 1)
        entries = call.lists.entries + index.to(tl.int64) * (COUNTS + tiles) + COUNTS
        fulls, partials = tl.load(entries - 2), tl.load(entries - 1)
        full = TileSpan(
            span.start,
            span.end,
            _listed_before(span.first_tile, entries, 1, fulls, tiles),
            _listed_before(span.end_tile, entries, 1, fulls, tiles),
            _listed_before(span.first_inner, entries, 1, fulls, tiles),
            _listed_before(span.end_inner, entries, 1, fulls, tiles),
        )
        skipped = _listed_before(span.first_tile, entries + tiles - 1, -1, partials, tiles)
        reached = _listed_before(span.end_tile, entries + tiles - 1, -1, partials, tiles)
        return ListWalk(entries, full, tiles - 1 - skipped, reached - skipped)


@triton.jit
def step_count(call: CallParams, walk: tl.tuple, edge: tl.constexpr) -> tl.tensor:
    if call.lists is None:
        count = tile_count(walk, edge)
    else:
        count = tile_count(walk.full, edge) + (walk.partial_tiles if edge else 0)
    return count


@triton.jit
def tile_at(call: CallParams, walk: tl.tuple, step: tl.tensor, edge: tl.constexpr) -> tl.tensor:
    if call.lists is None:
        tile = band_tile(walk, step, edge)
    else:
        place = band_tile(walk.full, step, edge)
        if edge:
            partial = step - tile_count(walk.full, edge)
            place = tl.where(partial < 0, place, walk.first_partial - partial)
        tile = tl.load(walk.entries + place)
    return tile


@triton.jit
def _listed_before(
    tile: tl.tensor, entries: tl.tensor, direction: tl.constexpr, count: tl.tensor, tiles: tl.tensor
) -> tl.tensor:
    """A binary search, which loads nothing unless the band cuts the list."""
    low, high = tl.where(tile < tiles, 0, count), tl.where(tile > 0, count, 0)
    while low < high:
        middle = (low + high) >> 1
        before = tl.load(entries + direction * middle) < tile
        low, high = tl.where(before, middle + 1, low), tl.where(before, high, middle)
    return low
