"""The second kernel, which combines the splits of each chain in a fixed order."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attn.backends.triton.common.arguments import CallParams, Sizes, View
from attn.backends.triton.common.hidden import hide, reveal
from attn.backends.triton.common.launch import Tiles, launch
from attn.backends.triton.common.numerics import INFINITY
from attn.backends.triton.common.rows import Rows, address, load_tile, rows_at, store_tile
from attn.backends.triton.common.sequence import head_count, locate_head
from attn.backends.triton.common.softmax import OnlineSoftmax, advance_softmax, finish_softmax, start_softmax
from attn.backends.triton.decode.plan import DecodePlan
from attn.backends.triton.decode.schedule import (
    SHORT_CHAIN,
    Grid,
    SplitSchedule,
    chain_count,
    chain_header,
    partial_rows,
)
from attn.core.problem import Problem


class CombineShape(NamedTuple):
    """Of a program."""

    warps: int
    features: int  # of a row, at most
    floats: int  # read at once


# Long chains are few, and wait on each read. Short ones are many, and starting their programs takes most of the time.
LONG, SHORT = CombineShape(4, 64, 4096), CombineShape(1, 512, 2048)


class CombineParams(NamedTuple):
    """What this kernel needs of `CallParams`. Launching costs host time for each member."""

    sizes: Sizes
    heads_per_kv_head: int
    scale: float
    sinks: Tensor | None
    scale_late: tl.constexpr


def combine_splits(
    call: CallParams,
    out: View,
    lse: Tensor | None,
    lse_residual: Tensor | None,
    schedule: SplitSchedule,
    plan: DecodePlan,
    grid: Grid,
    problem: Problem,
) -> None:
    params = CombineParams(call.sizes, 1, call.scale, call.sinks, call.scale_late)
    rows = min(problem.likely_queries * plan.heads.value, plan.block_m.value)
    shape = LONG if grid.long_chains else SHORT
    features = min(plan.block_v.value, shape.features)
    programs = chain_count(problem, grid) * (grid.lanes * rows * plan.block_v.value // features)
    tiles = Tiles(0, 0, shape.warps, 1, options=(("launch_pdl", True),) if plan.dependent_launch.value else ())
    constants = (
        plan.heads,
        plan.block_v,
        features,
        min(shape.floats // features, shape.warps * SHORT_CHAIN),
        plan.dependent_launch,
    )
    arguments = params, out, lse, lse_residual, schedule, hide(rows), *constants
    launch(combine_kernel, programs, tiles, *arguments)


@triton.jit
def combine_kernel(
    call: CombineParams,
    out: View,
    lse: tl.tensor,
    lse_residual: tl.tensor,
    schedule: SplitSchedule,
    row_programs: tl.tensor,
    heads: tl.constexpr,
    block_v: tl.constexpr,
    block: tl.constexpr,
    block_splits: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    program, part = tl.program_id(0) // (block_v // block), tl.program_id(0) % (block_v // block)
    program, first = program // reveal(row_programs), program % reveal(row_programs)
    chain, lane = program // reveal(schedule.lanes), program % reveal(schedule.lanes)
    features = part * block + tl.arange(0, block)
    if dependent_launch:
        gdc_launch_dependents()  # All that came before the first kernel has ended, or this one would not have begun.
        gdc_wait()

    header = chain_header(schedule, chain, block_v)
    splits, batch, first_query_row = tl.load(header), tl.load(header + 1), tl.load(header + 2)
    first_row, row_count = tl.load(header + 3), tl.load(header + 4)
    for row in range(first, tl.where(splits > 0, row_count, 0), reveal(row_programs)):
        softmax, weighted = start_softmax(1), tl.zeros([1, block], tl.float32)
        for first_split in range(0, splits, block_splits):
            split = first_split + tl.arange(0, block_splits)
            starts, present = partial_rows(schedule, chain, split, lane, row, block_v), split < splits
            maxima, totals = tl.load(starts + block_v, present, -INFINITY), tl.load(starts + block_v + 1, present, 0.0)
            tile = load_tile(Rows(starts, present, 1, block_v), features)
            # A split counts like a key whose score is its row max.
            advanced, weights, decay = advance_softmax(call, softmax, maxima[None, :])
            softmax = OnlineSoftmax(advanced.row_max, softmax.row_sum * decay + tl.sum(weights * totals[None, :], 1))
            weighted = weighted * decay[:, None] + tl.sum(tl.trans(weights) * tile, 0)[None, :]

        merged = first_row + row + tl.arange(0, 1)
        query_row, head = first_query_row + merged // heads, locate_head(call, lane * heads + merged % heads)
        normaliser = finish_softmax(call, softmax, head)
        rows = rows_at(out, address(out, batch, query_row, head.group, head.query), merged >= 0)
        store_tile(rows, features, weighted * normaliser.factor[:, None])
        if lse is not None and part == 0:
            stream = batch.to(tl.int64) * head_count(call) + head.number
            tl.store(lse + stream * reveal(call.sizes.rows) + query_row, normaliser.lse)
            if lse_residual is not None:
                tl.store(lse_residual + stream * reveal(call.sizes.rows) + query_row, normaliser.lse_residual)
