"""Shares out the work by the lengths on the device.

A *lane* is the query heads of one tile. All lanes have the same work, and neighbouring programs take the same keys
in different lanes, so that they read neighbouring memory at the same time.

In a lane, a *unit* is one tile of rows of one sequence, and takes some *steps* to cross its keys. The steps of all
units are laid end to end, and each *worker* takes an equal stream-K range. A unit done in several *splits* leaves them
in the workspace, as a *chain* for the combine.

    stream_k    a step is a tile of keys, and a worker's steps of a unit are one split
    invariant   each step is a split, whose bounds depend on nothing but its own sequence
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn.backends.decoding import FEW_KEYS
from attn.backends.triton.common.arguments import CallParams
from attn.backends.triton.common.hidden import hide, reveal
from attn.backends.triton.common.sequence import Sequence, locate_sequence
from attn.backends.triton.common.visibility import key_span
from attn.backends.triton.decode.plan import DecodePlan
from attn.core.arithmetic import ceil_div
from attn.core.bound import later, most
from attn.core.mask import MAX_LENGTH, MaskSpec
from attn.core.problem import Problem
from attn.core.target import multiprocessors_of

INVARIANT_SPLITS = 16
SHORT_CHAIN = 16  # splits
IDLE_STEPS = 4  # end each unit, and stand for the cost of starting the next
CHAIN_FIELDS = tl.constexpr(5)  # splits, batch, the sequence's first query row, the unit's first row and its rows
STATISTICS = tl.constexpr(4)  # floats after each row's results: its row max and row sum, and padding to 16 bytes


class SplitSchedule(NamedTuple):
    """All integers are hidden."""

    # float32 [lane, row, slot, block_v + STATISTICS], and then int32 [chain, CHAIN_FIELDS]
    workspace: Tensor
    slots: int
    lanes: int
    workers: int
    slot_rows: int
    least_grain: int  # tiles of keys in a step
    most_steps: int
    idle_steps: int
    most_queries: int  # sequences with more are left alone
    stream_k: tl.constexpr
    alike: tl.constexpr  # no table tells the sequences apart


class Work(NamedTuple):
    """A sequence's."""

    units: tl.tensor
    steps: tl.tensor  # of each unit
    grain: tl.tensor
    first_tile: tl.tensor


class StreamKRange(NamedTuple):
    size: tl.tensor
    start: tl.tensor
    end: tl.tensor
    number: tl.tensor  # of the sequence that holds its first step
    sequence_start: tl.tensor


class Grid(NamedTuple):
    """It takes few values for any one spec, and each has its launches traced."""

    lanes: int
    workers: int
    may_split: bool  # whether a unit may be done in splits
    one_chain: bool = False  # there is only one unit, which the first worker opens
    long_chains: bool = False  # This sets the order of the combine's sums, so it is fixed for an invariant call.


def grid_for(problem: Problem, plan: DecodePlan, resident: int) -> Grid:
    query, mask = problem.query, problem.mask
    lanes = query.shape[2] * query.shape[3] // plan.heads.value
    workers = max(1, max(1, multiprocessors_of(query.device) - problem.spare_sms) * resident // lanes)
    if problem.batch_invariant:
        return Grid(lanes, workers, may_split=True)
    if min(problem.longest_keys, mask.most_in_band) <= FEW_KEYS or workers == 1:
        return Grid(lanes, workers, may_split=False)
    one_tile = not mask.packed and most(query.shape[1]) * plan.heads.value <= plan.block_m.value
    return later(_stream_k_grid, lanes, workers, problem.sequences, _are_alike(mask), one_tile)


def _stream_k_grid(lanes: int, workers: int, sequences: int, alike: bool, one_tile: bool) -> Grid:
    if alike and sequences % workers == 0:
        return Grid(lanes, workers, may_split=False)
    return Grid(lanes, workers, True, one_tile and sequences == 1, ceil_div(workers, sequences) > SHORT_CHAIN)


def _are_alike(mask: MaskSpec) -> bool:
    return not (mask.packed or mask.ragged_keys or mask.offsets is not None)


def chain_count(problem: Problem, grid: Grid) -> int:
    """That the workers may leave."""
    return problem.sequences if problem.batch_invariant else 1 if grid.one_chain else grid.workers


def schedule_for(problem: Problem, plan: DecodePlan, grid: Grid) -> SplitSchedule:
    lanes, workers = grid[:2]
    if problem.batch_invariant:
        least_grain, most_steps = ceil_div(FEW_KEYS, plan.block_n.value), INVARIANT_SPLITS
        headers, slots, slot_rows = problem.sequences, problem.sequences * most_steps, plan.heads.value
    else:
        least_grain, most_steps = 1, MAX_LENGTH if grid.may_split else 1
        headers, slots, slot_rows = workers, 2 * workers if grid.may_split else 0, plan.block_m.value
    partials = slots * (lanes * slot_rows * (plan.block_v.value + STATISTICS.value))
    workspace = problem.query.new_empty(partials + headers * CHAIN_FIELDS.value, dtype=torch.float32)
    idle_steps = 0 if problem.sequences == 1 else IDLE_STEPS
    numbers = map(hide, (slots, lanes, workers, slot_rows, least_grain, most_steps, idle_steps, problem.most_queries))
    fields: tuple[Any, ...] = (
        *numbers,
        tl.constexpr(not problem.batch_invariant),
        tl.constexpr(_are_alike(problem.mask)),
    )
    return SplitSchedule(workspace, *fields)


@triton.jit
def work_of(sequence: Sequence, schedule: SplitSchedule, plan: DecodePlan) -> Work:
    """The fields of `sequence` may be vectors."""
    span = key_span(sequence, 0, sequence.queries, plan.block_n)
    tiles = span.end_tile - span.first_tile
    if schedule.stream_k:
        steps = tl.minimum(tl.maximum(tiles + reveal(schedule.idle_steps), 1), reveal(schedule.most_steps))
        grain = tl.where(steps > 1, 1, tiles)
    else:
        # The workspace has room for one query of each sequence.
        most_steps = tl.where(sequence.queries == 1, reveal(schedule.most_steps), 1)
        grain = tl.maximum(tl.cdiv(tiles, most_steps), reveal(schedule.least_grain))
        steps = tl.maximum(tl.cdiv(tiles, grain), 1)
    units = tl.cdiv(sequence.queries * plan.heads, plan.block_m)
    return Work(tl.where(sequence.queries <= reveal(schedule.most_queries), units, 0), steps, grain, span.first_tile)


@triton.jit
def stream_k_range(call: CallParams, schedule: SplitSchedule, worker: tl.tensor, plan: DecodePlan) -> StreamKRange:
    count, workers = reveal(call.sizes.sequences), reveal(schedule.workers)
    if schedule.alike:
        each = _steps_of(call, schedule, 0, plan)
        total = each * count
        size = tl.cdiv(total, workers)
        number = (worker * size // each).to(tl.int32)
        sequence_start = number * each
    else:
        # A packed batch has two more sequences, of the rows that its tables leave out.
        extra: tl.constexpr = 0 if call.tables.q_starts is None else 1
        total = tl.cast(0, tl.int64)
        for first in range(-extra, count + extra, plan.scan):
            total += tl.sum(_scan(call, schedule, first, count + extra, plan))
        size = tl.cdiv(total, workers)

        number, sequence_start, passed = tl.cast(-extra, tl.int32), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
        for first in range(-extra, count + extra, plan.scan):
            steps = _scan(call, schedule, first, count + extra, plan)
            before = passed + tl.cumsum(steps, 0) <= worker * size
            number += tl.sum(before.to(tl.int32))
            sequence_start += tl.sum(tl.where(before, steps, 0))
            passed += tl.sum(steps)
    return StreamKRange(size, worker * size, tl.minimum(worker * size + size, total), number, sequence_start)


@triton.jit
def partial_rows(
    schedule: SplitSchedule, chain: tl.tensor, split: tl.tensor, lane: tl.tensor, row: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    """Where rows start in the workspace.

    A stream-K chain is numbered by the worker that opens it. Its split n is from the n-th worker after that, so the
    next chain's number is at least n higher, and two slots for each number keep them apart.
    """
    spacing = 2 if schedule.stream_k else reveal(schedule.most_steps)
    slots = reveal(schedule.slots).to(tl.int64)
    first = (lane * reveal(schedule.slot_rows) + row) * slots + chain * spacing
    return schedule.workspace + first * (width + STATISTICS) + split * (width + STATISTICS)


@triton.jit
def chain_header(schedule: SplitSchedule, chain: tl.tensor, width: tl.constexpr) -> tl.tensor:
    rows = reveal(schedule.slots).to(tl.int64) * reveal(schedule.lanes) * reveal(schedule.slot_rows)
    return (schedule.workspace + rows * (width + STATISTICS)).to(tl.pointer_type(tl.int32)) + chain * CHAIN_FIELDS


@triton.jit
def clear_chains(
    call: CallParams, schedule: SplitSchedule, worker: tl.tensor, opened: tl.tensor, plan: DecodePlan
) -> None:
    """Marks as empty each chain that no worker records."""
    if schedule.stream_k:
        tl.store(chain_header(schedule, worker, plan.block_v), 0, opened == 0)
    else:
        count = reveal(call.sizes.sequences)
        for first in range(worker * plan.scan, count, reveal(schedule.workers) * plan.scan):
            numbers = first + tl.arange(0, plan.scan)
            work = work_of(locate_sequence(call, numbers), schedule, plan)
            whole = (work.units == 0) | (work.steps == 1)
            tl.store(chain_header(schedule, numbers, plan.block_v), 0, whole & (numbers < count))


@triton.jit
def _steps_of(call: CallParams, schedule: SplitSchedule, number: tl.tensor, plan: DecodePlan) -> tl.tensor:
    work = work_of(locate_sequence(call, number), schedule, plan)
    return work.units.to(tl.int64) * work.steps


@triton.jit
def _scan(call: CallParams, schedule: SplitSchedule, first: tl.tensor, end: tl.tensor, plan: DecodePlan) -> tl.tensor:
    numbers = first + tl.arange(0, plan.scan)
    return tl.where(numbers < end, _steps_of(call, schedule, numbers, plan), 0)
