"""Lists the tiles that a mask's blocks leave, ahead of the kernel that walks them and in that kernel's tile sizes.

Lists know nothing of the band or of a sequence's lengths, so all sequences and heads with the same blocks share one.
They are made on the device at each launch, since the blocks may have changed.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn.backends.triton.common.arguments import Blocks, CallParams, TileLists, View, blocks_of
from attn.backends.triton.common.blocks import load_blocks, most_blocks
from attn.backends.triton.common.hidden import hide, reveal
from attn.backends.triton.common.launch import Tiles, launch
from attn.backends.triton.common.rows import address
from attn.backends.triton.common.sequence import Head, locate_head
from attn.core.arithmetic import ceil_div
from attn.core.bound import most, smallest
from attn.core.bound_tensor import broadcast_strides
from attn.core.mask import FULL, HIDDEN
from attn.core.problem import Problem

COUNTS = tl.constexpr(2)  # that start a list
SCAN = tl.constexpr(64)  # tiles that are judged at once
KEEP_BLOCK = 64
# A bool tensor's hidden blocks are looked for in calls with this many scores, which outlast the launches that it takes.
MANY_SCORES = 1 << 26

_HIDDEN, _FULL, _PARTIAL = map(tl.constexpr, (HIDDEN, FULL, FULL + 1))
_LAUNCH = Tiles(0, 0, 4, 1)


class Walker(NamedTuple):
    """What a program of the kernel owns, and the steps that it takes. Without `transposed` it owns queries."""

    block: int  # from the first position of one program to that of the next
    reach: int  # the positions that it may hold, from there
    step: int
    transposed: bool = False
    heads: int = 1
    masks_all: bool = False  # so that no tile need be listed as full


def with_tile_lists(problem: Problem, call: CallParams, walker: Walker) -> CallParams:
    mask = problem.mask
    keep = _keep_blocks(problem, call) if skips_by_keep(problem) and not walker.masks_all else None
    if keep is None and not mask.by_blocks:
        return call
    sources: list[Any] = [mask.rule_blocks, mask.sparse_blocks, None if keep is None else mask.keep]
    varies = [_varies(each) for each in sources if each is not None]
    by_sequence, by_head = any(each[0] for each in varies), any(any(each[1:-2]) for each in varies)

    lengths = smallest(problem.query.shape[1], mask.covered_queries), smallest(problem.key_capacity, mask.covered_keys)
    own, other = lengths[::-1] if walker.transposed else lengths
    sequences = problem.sequences if by_sequence else 1
    lanes = problem.query.shape[2] * problem.query.shape[3] // walker.heads if by_head else 1
    own_tiles, other_tiles = ceil_div(own, walker.block), ceil_div(other, walker.step)
    count = sequences * lanes * own_tiles
    entries = problem.query.new_empty(count * (COUNTS.value + other_tiles), dtype=torch.int32)
    lists = TileLists(entries, *map(hide, (sequences, lanes, own_tiles, other_tiles)))

    numbers = map(hide, (walker.block, smallest(walker.reach, own), walker.heads if by_head else 1))
    launch(list_kernel, count, _LAUNCH, call, keep, lists, *numbers, walker.step, walker.transposed, walker.masks_all)
    return call._replace(lists=lists, keep_on_edges=tl.constexpr(keep is not None))


def skips_by_keep(problem: Problem) -> bool:
    """The bool tensor's rows and columns must be those of the sequences. Lists change the order of a row's sums."""
    mask, (batch, rows, groups, heads, _) = problem.mask, problem.query.shape
    if mask.keep is None or mask.packed or mask.k_starts is not None or problem.batch_invariant:
        return False
    return most(batch) * most(rows) * groups * heads * problem.longest_keys >= MANY_SCORES


def _varies(tensor: Tensor) -> list[bool]:
    return [stride != 0 for stride in broadcast_strides(tensor)]


def _keep_blocks(problem: Problem, call: CallParams) -> Blocks:
    keep: Any = problem.mask.keep
    sizes = [size if varies else 1 for size, varies in zip(keep.shape, _varies(keep), strict=True)]
    if sizes[3] == 1:
        return blocks_of(
            keep.as_strided(sizes, keep.stride()), 1 << 30, 1
        )  # one row, whose flags are their own summary
    counts = *sizes[:3], ceil_div(sizes[3], KEEP_BLOCK), ceil_div(sizes[4], KEEP_BLOCK)
    states = keep.new_empty(*counts, dtype=torch.int8)
    programs = counts[0] * counts[1] * counts[2] * counts[3] * counts[4]
    launch(
        summary_kernel, programs, Tiles(0, 0, 2, 1), call.keep, states, *map(hide, (sizes[3], *counts[1:])), KEEP_BLOCK
    )
    return blocks_of(states, KEEP_BLOCK, KEEP_BLOCK)


@triton.jit
def summary_kernel(
    keep: View,
    states: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    heads: tl.tensor,
    row_blocks: tl.tensor,
    column_blocks: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Says of each block of a bool tensor whether it is hidden, full or partial."""
    index, column_block = tl.program_id(0) // reveal(column_blocks), tl.program_id(0) % reveal(column_blocks)
    index, row_block = index // reveal(row_blocks), index % reveal(row_blocks)
    index, head = index // reveal(heads), index % reveal(heads)
    i, j = row_block * block + tl.arange(0, block)[:, None], column_block * block + tl.arange(0, block)[None, :]
    pointers = (
        address(keep, index // reveal(groups), i, index % reveal(groups), head) + j.to(tl.int64) * keep.last_stride
    )
    exist = (i < reveal(rows)) & (j < keep.width)
    seen = tl.sum(tl.load(pointers, exist, 0).to(tl.int32))
    area = tl.minimum(reveal(rows) - row_block * block, block) * tl.minimum(keep.width - column_block * block, block)
    tl.store(
        states + tl.program_id(0), tl.where(seen == 0, _HIDDEN, tl.where(seen == area, _FULL, _PARTIAL)).to(tl.int8)
    )


@triton.jit
def list_kernel(
    call: CallParams,
    keep: Blocks,
    lists: TileLists,
    block: tl.tensor,
    reach: tl.tensor,
    heads: tl.tensor,
    step: tl.constexpr,
    transposed: tl.constexpr,
    masks_all: tl.constexpr,
) -> None:
    """A program for each list."""
    index, first = (
        tl.program_id(0) // reveal(lists.own_tiles),
        tl.program_id(0) % reveal(lists.own_tiles) * reveal(block),
    )
    number, first_head = index // reveal(lists.lanes), index % reveal(lists.lanes) * reveal(heads)
    last, count = first + reveal(reach) - 1, reveal(lists.other_tiles)
    entries = lists.entries + tl.program_id(0).to(tl.int64) * (COUNTS + count) + COUNTS

    full_tiles, partial_tiles = 0, 0
    for scanned in range(0, count, SCAN):
        tiles = scanned + tl.arange(0, SCAN)
        visited, full = tiles < 0, tiles < (0 if masks_all else count)
        for head_number in range(first_head, first_head + reveal(heads)):
            head, seen = locate_head(call, head_number), tiles < count
            if call.rule is not None:
                seen, full = _judge(call.rule, number, head, first, last, tiles, step, transposed, seen, full)
            if call.sparse is not None:
                seen, full = _judge(call.sparse, number, head, first, last, tiles, step, transposed, seen, full)
            if keep is not None:
                seen, full = _judge(keep, number, head, first, last, tiles, step, transposed, seen, full)
            visited |= seen
        fulls, partials = full.to(tl.int32), (visited & (full == 0)).to(tl.int32)
        tl.store(entries + (full_tiles - 1) + tl.cumsum(fulls, 0), tiles, fulls != 0)
        tl.store(entries + (count - partial_tiles) - tl.cumsum(partials, 0), tiles, partials != 0)
        full_tiles, partial_tiles = full_tiles + tl.sum(fulls), partial_tiles + tl.sum(partials)
    tl.store(entries - 2, full_tiles)
    tl.store(entries - 1, partial_tiles)


@triton.jit
def _judge(
    blocks: Blocks,
    number: tl.tensor,
    head: Head,
    first: tl.tensor,
    last: tl.tensor,
    tiles: tl.tensor,
    step: tl.constexpr,
    transposed: tl.constexpr,
    seen: tl.tensor,
    full: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Narrows `seen` to the tiles that touch a block which is not hidden, and `full` to those with only full ones."""
    own_size: tl.constexpr = blocks.columns if transposed else blocks.rows
    size: tl.constexpr = blocks.rows if transposed else blocks.columns
    places = tl.arange(0, triton.next_power_of_2(most_blocks(step, size)))
    others = tl.minimum((tiles * step // size)[:, None] + places[None, :], ((tiles * step + step - 1) // size)[:, None])
    some, every = tl.zeros(others.shape, tl.int32), tl.full(others.shape, 1, tl.int32)
    for own in range(first // own_size, last // own_size + 1):
        states = load_blocks(blocks, number, head, own, others, transposed)
        some, every = some | (states != _HIDDEN).to(tl.int32), every & (states == _FULL).to(tl.int32)
    return seen & (tl.max(some, 1) != 0), full & (tl.min(every, 1) != 0)
