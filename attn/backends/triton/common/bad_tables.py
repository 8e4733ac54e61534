"""Makes NaN the rows whose tables do not describe the tensors, by the rule of `attn.core.tables`.

Attention's own kernels only clamp what they read. This one follows them, and so costs them no register.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attn.backends.triton.common.arguments import CallParams, View
from attn.backends.triton.common.hidden import reveal
from attn.backends.triton.common.launch import Tiles, launch, launch_target
from attn.backends.triton.common.rows import address, rows_at, store_tile
from attn.backends.triton.common.sequence import head_count, locate_head, locate_sequence
from attn.backends.triton.common.visibility import key_span
from attn.core.problem import Problem

BLOCK = tl.constexpr(512)  # entries of a table
ORDER_CHECKERS = tl.constexpr(64)  # programs that read all of the cumulative tables, and share the filling


def mark_bad_rows(problem: Problem, call: CallParams, out: View, lse: Tensor | None) -> None:
    if not problem.mask.places_rows:
        return
    dependent = launch_target(problem.query.device).has_dependent_launch
    tiles = Tiles(0, 0, 4, 1, options=(("launch_pdl", True),) if dependent else ())
    launch(bad_rows_kernel, problem.sequences, tiles, call, out, lse, dependent)


@triton.jit
def bad_rows_kernel(call: CallParams, out: View, lse: tl.tensor, dependent_launch: tl.constexpr) -> None:
    """A program for each sequence. The tables are older than the kernel before this one, so they need no wait."""
    if dependent_launch:
        gdc_launch_dependents()
    number = tl.program_id(0)
    sequence = locate_sequence(call, number)
    first_row, end_row, step = sequence.first_row + number * 0, sequence.first_row + sequence.queries + number * 0, 1
    bad = _keys_are_missing(call, number)
    if call.covered is not None:
        bad |= (sequence.queries > reveal(call.covered.queries)) | (sequence.keys > reveal(call.covered.keys))
    if call.tables.block_tables is not None:
        span = key_span(sequence, 0, sequence.queries, 1)
        bad |= _pages_are_missing(call, number, sequence.first_column + span.start, sequence.first_column + span.end)
    if call.tables.q_starts is not None:  # noqa: SIM102
        if number < ORDER_CHECKERS:  # noqa: SIM102
            if _out_of_order(call):
                bad, first_row, end_row = number >= 0, number, reveal(call.sizes.rows)
                step = tl.minimum(tl.num_programs(0), ORDER_CHECKERS)
    if dependent_launch:
        gdc_wait()

    nans = tl.full([1, 1], float("nan"), tl.float32)
    for row in range(first_row, tl.where(bad, end_row, 0), step):
        for first_head in range(0, head_count(call), 8):
            head = locate_head(call, first_head + tl.arange(0, 8))
            present = head.number < head_count(call)
            rows = rows_at(out, address(out, sequence.batch, row, head.group, head.query), present)
            for first in range(0, out.width, 64):
                store_tile(rows, first + tl.arange(0, 64), nans)
            if lse is not None:
                stream = tl.cast(sequence.batch, tl.int64) * head_count(call) + head.number
                tl.store(lse + stream * reveal(call.sizes.rows) + row, float("nan"), present)


@triton.jit
def _keys_are_missing(call: CallParams, number: tl.tensor) -> tl.tensor:
    limit = reveal(call.sizes.columns).to(tl.int64)
    start, end = limit * 0, limit
    if call.tables.k_starts is not None:
        start = tl.load(call.tables.k_starts + number).to(tl.int64)
    if call.tables.k_cumulative:
        end = tl.load(call.tables.k_starts + number + 1).to(tl.int64)
        limit = tl.minimum(limit, end)
    elif call.tables.k_ends is not None:
        end = tl.load(call.tables.k_ends + number).to(tl.int64)
    if call.tables.k_lengths is not None:
        end = start + tl.load(call.tables.k_lengths + number)
    return (start < 0) | (end < start) | (end > limit)


@triton.jit
def _pages_are_missing(call: CallParams, number: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Among those that hold the columns from `start` to `end`."""
    table = call.tables.block_tables + number.to(tl.int64) * reveal(call.tables.block_tables_stride)
    end_entry = tl.where(start < end, tl.cdiv(end, call.tables.page_size), 0)
    missing = tl.zeros([BLOCK], tl.int32)
    for first in range(start // call.tables.page_size, end_entry, BLOCK):
        entries = first + tl.arange(0, BLOCK)
        ids = tl.load(table + entries, entries < end_entry, 0)
        missing |= ((ids < 0) | (ids >= reveal(call.sizes.pages))).to(tl.int32)
    return tl.max(missing) > 0


@triton.jit
def _out_of_order(call: CallParams) -> tl.tensor:
    count, found = reveal(call.sizes.sequences), tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        entries = tl.minimum(first + tl.arange(0, BLOCK), count - 1)
        start, end = tl.load(call.tables.q_starts + entries), tl.load(call.tables.q_starts + entries + 1)
        faults = ((entries == 0) & (start != 0)) | (end < start) | (end > reveal(call.sizes.rows))
        if call.tables.k_cumulative:
            faults |= tl.load(call.tables.k_starts + entries + 1) < tl.load(call.tables.k_starts + entries)
        found |= faults.to(tl.int32)
    return tl.max(found) > 0
