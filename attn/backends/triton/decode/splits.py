"""The main kernel. Each program crosses its stream-K range, finishing whole units and leaving splits of others."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attn.backends.triton.common.arguments import CallParams, View, call_of, view_of
from attn.backends.triton.common.bad_tables import mark_bad_rows
from attn.backends.triton.common.blocks import hide_blocks
from attn.backends.triton.common.hidden import reveal
from attn.backends.triton.common.hopper import entry_point
from attn.backends.triton.common.launch import launch
from attn.backends.triton.common.numerics import INTERPRETED
from attn.backends.triton.common.rows import Rows, lse_offsets, query_rows, store_tile
from attn.backends.triton.common.scores import score
from attn.backends.triton.common.sequence import Sequence, locate_head, locate_sequence
from attn.backends.triton.common.softmax import OnlineSoftmax, advance_softmax, finish_softmax, start_softmax
from attn.backends.triton.common.tile_lists import Walker, with_tile_lists
from attn.backends.triton.common.visibility import TileSpan, key_span, within
from attn.backends.triton.common.walk import start_walk, step_count, tile_at
from attn.backends.triton.decode.combine import combine_splits
from attn.backends.triton.decode.operands import (
    Planes,
    add_values,
    folded,
    key_products,
    load_query,
    result_plane,
    start_result,
)
from attn.backends.triton.decode.plan import DecodePlan, plan_for
from attn.backends.triton.decode.schedule import (
    CHAIN_FIELDS,
    Grid,
    SplitSchedule,
    chain_header,
    clear_chains,
    grid_for,
    partial_rows,
    schedule_for,
    stream_k_range,
    work_of,
)
from attn.core.bound import switch
from attn.core.mask import MAX_LENGTH
from attn.core.problem import Outputs, Problem

# Triton's interpreter takes any `tl.condition` for true.
condition = (lambda holds, disable_licm: holds) if INTERPRETED else tl.condition


def compute_output(problem: Problem, outputs: Outputs) -> None:
    plan, tiles, resident = plan_for(problem)
    walker = Walker(MAX_LENGTH, problem.most_queries, tiles.block_n, heads=plan.heads.value, masks_all=True)

    def launch_with(grid: Grid) -> None:
        schedule = schedule_for(problem, plan, grid)
        call, out = call_of(problem), view_of(outputs.out)
        listed = with_tile_lists(problem, call, walker)
        launch(split_kernel, grid.workers * grid.lanes, tiles, listed, out, *outputs[1:], schedule, plan)
        if grid.may_split:
            combine_splits(call, out, *outputs[1:], schedule, plan, grid, problem)
        mark_bad_rows(problem, call, out, outputs.lse)

    switch(grid_for(problem, plan, resident), launch_with)


@entry_point
def split_kernel(
    call: CallParams, out: View, lse: tl.tensor, lse_residual: tl.tensor, schedule: SplitSchedule, plan: DecodePlan
) -> None:
    if not schedule.alike:  # Otherwise there is no table to read, and the wait comes later.
        _await_earlier_kernels(plan)
    lane, worker = tl.program_id(0) % reveal(schedule.lanes), tl.program_id(0) // reveal(schedule.lanes)
    own = stream_k_range(call, schedule, worker, plan)
    position, number, sequence_start = own.start, own.number, own.sequence_start
    opened = 0
    # These loops turn few times. What is hoisted out of them only takes registers from the loop over keys.
    while condition((position < own.end) & (number <= reveal(call.sizes.sequences)), disable_licm=True):
        sequence = locate_sequence(call, number)
        work = work_of(sequence, schedule, plan)
        sequence_end = sequence_start + work.units.to(tl.int64) * work.steps
        end = tl.minimum(sequence_end, own.end)
        while condition(position < end, disable_licm=True):
            unit = ((position - sequence_start) // work.steps).to(tl.int32)
            unit_start = sequence_start + unit.to(tl.int64) * work.steps
            step = (position - unit_start).to(tl.int32)
            steps = (tl.minimum(unit_start + work.steps, end) - position).to(tl.int32) if schedule.stream_k else 1
            first_row, first_tile = unit * plan.block_m, work.first_tile + step * work.grain
            softmax, result = _attend(call, sequence, lane, first_row, first_tile, steps * work.grain, plan)

            if steps == work.steps:
                _finish(call, out, lse, lse_residual, sequence, lane, first_row, softmax, result, plan)
            else:
                if schedule.stream_k:
                    chain = (unit_start // own.size).to(tl.int32)
                    split, splits = (
                        worker - chain,
                        ((unit_start + work.steps - 1) // own.size).to(tl.int32) - chain + 1,
                    )
                else:
                    chain, split, splits = sequence.number, step, work.steps
                _leave(call, schedule, sequence, lane, first_row, chain, split, splits, softmax, result, plan)
                opened |= (split == 0).to(tl.int32)
            position += steps
        number, sequence_start = number + 1, sequence_end

    _await_earlier_kernels(plan)
    if lane == 0:
        clear_chains(call, schedule, worker, opened, plan)


@triton.jit
def _await_earlier_kernels(plan: DecodePlan) -> None:
    """Must come before every load and store. A second call returns at once."""
    if plan.dependent_launch:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _attend(
    call: CallParams,
    sequence: Sequence,
    lane: tl.tensor,
    first_row: tl.tensor,
    first_tile: tl.tensor,
    tiles: tl.tensor,
    plan: DecodePlan,
) -> tuple[OnlineSoftmax, Planes]:
    queries, numbers = _merged_rows(lane, first_row, plan)
    rows = query_rows(call.query, sequence, locate_head(call, numbers), queries, queries < sequence.queries)
    head, heads = locate_head(call, lane * plan.heads), locate_head(call, numbers[:, None])
    softmax, result = start_softmax(plan.block_m), start_result(plan)
    totals = tl.zeros([plan.block_m, plan.fold], tl.float32)

    first_query = first_row // plan.heads
    span = key_span(sequence, first_query, (first_row + plan.block_m - 1) // plan.heads + 1 - first_query, plan.block_n)
    start, end = tl.maximum(first_tile, span.first_tile), tl.minimum(first_tile + tiles, span.end_tile)

    _await_earlier_kernels(plan)
    q = load_query(call, rows, 0, plan.block_k, plan)
    if plan.block_tail > 0:
        q_tail = load_query(call, rows, plan.block_k, plan.block_tail, plan)
    if call.lists is not None:
        end = tl.maximum(start, end)
        walk = start_walk(call, sequence, lane, 0, TileSpan(span.start, span.end, start, end, start, start))
        start, end = 0, step_count(call, walk, True)
    # Every tile is masked. With so few rows that is cheaper than draining the pipeline for a second loop.
    for step in tl.range(start, end, num_stages=plan.stages):
        tile = step if call.lists is None else tile_at(call, walk, step, True)
        keys = tile * plan.block_n + tl.arange(0, plan.block_n)
        present = within(span, keys)
        products = key_products(call, sequence, head, q, keys, present, 0, plan.block_k, plan)
        if plan.block_tail > 0:
            products += key_products(call, sequence, head, q_tail, keys, present, plan.block_k, plan.block_tail, plan)
        scores = score(call, sequence, heads, products, queries[:, None], keys[None, :], True)
        offsets = tl.arange(0, plan.block_n)[None, :]
        scores = hide_blocks(call, sequence, heads, scores, queries[:, None], tile, offsets, False)
        softmax, weights, decay = advance_softmax(call, softmax, scores)
        totals = totals * decay[:, None] + folded(weights, plan)
        if plan.value_in_key:  # The compiler sees that it has made this load already.
            result = add_values(call, call.key, sequence, head, result, weights, decay, keys, present, plan)
        else:
            result = add_values(call, call.value, sequence, head, result, weights, decay, keys, present, plan)
    return OnlineSoftmax(softmax.row_max, tl.sum(totals, 1)), result


@triton.jit
def _finish(
    call: CallParams,
    out: View,
    lse: tl.tensor,
    lse_residual: tl.tensor,
    sequence: Sequence,
    lane: tl.tensor,
    first_row: tl.tensor,
    softmax: OnlineSoftmax,
    result: Planes,
    plan: DecodePlan,
) -> None:
    queries, numbers = _merged_rows(lane, first_row, plan)
    heads, owned = locate_head(call, numbers), queries < sequence.queries
    normaliser = finish_softmax(call, softmax, heads)
    for plane in tl.static_range(plan.value.planes):
        features, weighted = result_plane(call, locate_head(call, lane * plan.heads), result, plane, plan)
        store_tile(query_rows(out, sequence, heads, queries, owned), features, weighted * normaliser.factor[:, None])
    if lse is not None:
        tl.store(lse + lse_offsets(call, sequence, heads, queries), normaliser.lse, owned)
    if lse_residual is not None:
        tl.store(lse_residual + lse_offsets(call, sequence, heads, queries), normaliser.lse_residual, owned)


@triton.jit
def _leave(
    call: CallParams,
    schedule: SplitSchedule,
    sequence: Sequence,
    lane: tl.tensor,
    first_row: tl.tensor,
    chain: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    softmax: OnlineSoftmax,
    result: Planes,
    plan: DecodePlan,
) -> None:
    row_count = tl.minimum(sequence.queries * plan.heads - first_row, plan.block_m)
    rows = tl.arange(0, plan.block_m)
    starts, owned = partial_rows(schedule, chain, split, lane, rows, plan.block_v), rows < row_count
    for plane in tl.static_range(plan.value.planes):
        features, weighted = result_plane(call, locate_head(call, lane * plan.heads), result, plane, plan)
        store_tile(Rows(starts, owned, 1, plan.block_v), features, weighted)
    # Kept apart, since an LSE loses the row sum beside a row max of finfo.min.
    tl.store(starts + plan.block_v, softmax.row_max, owned)
    tl.store(starts + plan.block_v + 1, softmax.row_sum, owned)
    if (split == 0) & (lane == 0):
        fields = splits, sequence.batch, sequence.first_row, first_row, row_count
        for field in tl.static_range(CHAIN_FIELDS):
            tl.store(chain_header(schedule, chain, plan.block_v) + field, fields[field])


@triton.jit
def _merged_rows(lane: tl.tensor, first_row: tl.tensor, plan: DecodePlan) -> tuple[tl.tensor, tl.tensor]:
    """Each row's query and head. Masks see the query, so merging heads is right under all of them."""
    rows = first_row + tl.arange(0, plan.block_m)
    return rows // plan.heads, lane * plan.heads + rows % plan.heads
