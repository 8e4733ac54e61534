"""Which tile and head a program takes. No length is known on the host, and none is summed on the device."""

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import CallParams
from attn.backends.triton.common.hidden import reveal
from attn.backends.triton.common.sequence import (
    Head,
    Sequence,
    column_range,
    first_packed_row,
    head_count,
    locate_head,
    locate_sequence,
)
from attn.core.arithmetic import ceil_div
from attn.core.problem import Problem

COHORT = tl.constexpr(8)
SCAN_BLOCK = tl.constexpr(512)


def query_tile_count(problem: Problem, block: int) -> int:
    """How many tiles `locate_query_tile` numbers in a batch element."""
    rows = problem.query.shape[1]
    return rows // block + problem.sequences + 2 if problem.mask.packed else ceil_div(rows, block)


def query_program_count(problem: Problem, block: int, parts: int) -> int:
    """The grid of a kernel that starts with `take_query_tile`."""
    batch, _, groups, heads, _ = problem.query.shape
    return batch * groups * heads * parts * query_tile_count(problem, block)


@triton.jit
def take_query_tile(
    call: CallParams, block: tl.constexpr, parts: tl.constexpr
) -> tuple[Sequence, Head, tl.tensor, tl.tensor]:
    """This program's sequence, head and first query, and which it is of the `parts` programs that share them."""
    heads = head_count(call)
    lane, tile = take_tile(reveal(call.sizes.batch) * heads * parts, last_first=True)
    lane, part = lane // parts, lane % parts
    sequence, first_query = locate_query_tile(call, lane // heads, tile, block)
    return sequence, locate_head(call, lane % heads), first_query, part


@triton.jit
def take_tile(lanes: tl.tensor, last_first: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's (lane, tile) in a grid of lanes x tiles. A lane is whatever else tells programs apart.

    Under a causal mask tiles differ in cost, and the dearest should start first. Doing that across all lanes at
    once would push their operands out of the L2 cache, so lanes advance in small cohorts.
    """
    tiles = tl.num_programs(0) // lanes
    first_lane = tl.program_id(0) // tiles // COHORT * COHORT
    place = tl.program_id(0) - first_lane * tiles
    members = tl.minimum(lanes - first_lane, COHORT)
    tile = place // members
    if last_first:
        tile = tiles - 1 - tile
    return first_lane + place % members, tile


@triton.jit
def locate_query_tile(
    call: CallParams, batch: tl.tensor, tile: tl.tensor, block: tl.constexpr
) -> tuple[Sequence, tl.tensor]:
    """A tile's sequence and first query. Each row is in exactly one tile; a spare tile starts past the last query.

    Packed sequence s, from -1 to n, starts at tile `first_row // block + s + 1`. That ascends with s and leaves
    each sequence enough tiles, so a binary search finds the owner.
    """
    if call.tables.q_starts is None:
        number = batch
    else:
        number = -1
        beyond = reveal(call.sizes.sequences) + 1
        while beyond - number > 1:
            middle = (number + beyond) >> 1
            reached = first_packed_row(call, middle) // block + middle + 1 <= tile
            number = tl.where(reached, middle, number)
            beyond = tl.where(reached, beyond, middle)
        tile -= first_packed_row(call, number) // block + number + 1
    return locate_sequence(call, number), tile * block


@triton.jit
def sequences_touching(call: CallParams, first_column: tl.tensor, block: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A range of sequences that includes all with a key among `block` columns. Key ranges may be in any order."""
    sequences = reveal(call.sizes.sequences)
    first, beyond = sequences, 0
    for scanned in range(0, sequences, SCAN_BLOCK):
        entries = tl.minimum(scanned + tl.arange(0, SCAN_BLOCK), sequences - 1)
        start, end = column_range(call, entries)
        touches = tl.maximum(start, first_column) < tl.minimum(end, first_column + block)
        first = tl.minimum(first, tl.min(tl.where(touches, entries, sequences)))
        beyond = tl.maximum(beyond, tl.max(tl.where(touches, entries + 1, 0)))
    return first, beyond
