"""The second kernel, which joins the pieces of each chain in a fixed order."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attn.backends.triton.common.arguments import Call, Sizes, View, hide, reveal
from attn.backends.triton.common.launch import Tiles, launch
from attn.backends.triton.common.numerics import INFINITY
from attn.backends.triton.common.rows import Rows, address, load_tile, rows_at, store_tile
from attn.backends.triton.common.sequence import head_count, locate_head
from attn.backends.triton.common.softmax import Softmax, advance_softmax, finish_softmax, start_softmax
from attn.backends.triton.decode.plan import Plan
from attn.backends.triton.decode.schedule import SHORT_CHAIN, Grid, Split, chain_count, chain_record, partial_rows
from attn.core.problem import Problem


class Shape(NamedTuple):
    """Of a program."""

    warps: int
    features: int  # of a row, at most
    floats: int  # read at once


# Long chains are few, and wait on each read. Short ones are many, and starting their programs takes most of the time.
LONG, SHORT = Shape(4, 64, 4096), Shape(1, 512, 2048)


class Finish(NamedTuple):
    """What this kernel needs of a Call. Launching costs host time for each member."""

    sizes: Sizes
    heads_per_kv_head: int
    scale: float
    sinks: Tensor | None
    scale_late: tl.constexpr


def merge_pieces(
    call: Call,
    out: View,
    lse: Tensor | None,
    lse_residual: Tensor | None,
    split: Split,
    plan: Plan,
    grid: Grid,
    problem: Problem,
) -> None:
    finish = Finish(call.sizes, 1, call.scale, call.sinks, call.scale_late)
    rows = min(problem.likely_queries * plan.heads.value, plan.block_m.value)
    shape = LONG if grid.long_chains else SHORT
    features = min(plan.block_v.value, shape.features)
    programs = chain_count(problem, grid) * (grid.lanes * rows * plan.block_v.value // features)
    tiles = Tiles(0, 0, shape.warps, 1, options=(("launch_pdl", True),) if plan.early_launch.value else ())
    constants = (
        plan.heads,
        plan.block_v,
        features,
        min(shape.floats // features, shape.warps * SHORT_CHAIN),
        plan.early_launch,
    )
    arguments = finish, out, lse, lse_residual, split, hide(rows), *constants
    launch(merge_kernel, programs, tiles, *arguments)


@triton.jit
def merge_kernel(
    call: Finish,
    out: View,
    lse: tl.tensor,
    lse_residual: tl.tensor,
    split: Split,
    row_programs: tl.tensor,
    heads: tl.constexpr,
    block_v: tl.constexpr,
    block: tl.constexpr,
    block_pieces: tl.constexpr,
    early_launch: tl.constexpr,
) -> None:
    program, part = tl.program_id(0) // (block_v // block), tl.program_id(0) % (block_v // block)
    program, first = program // reveal(row_programs), program % reveal(row_programs)
    chain, lane = program // reveal(split.lanes), program % reveal(split.lanes)
    features = part * block + tl.arange(0, block)
    if early_launch:
        gdc_launch_dependents()  # All that came before the first kernel has ended, or this one would not have begun.
        gdc_wait()

    record = chain_record(split, chain, block_v)
    pieces, batch, first_query_row = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    first_row, row_count = tl.load(record + 3), tl.load(record + 4)
    for row in range(first, tl.where(pieces > 0, row_count, 0), reveal(row_programs)):
        softmax, weighted = start_softmax(1), tl.zeros([1, block], tl.float32)
        for first_piece in range(0, pieces, block_pieces):
            piece = first_piece + tl.arange(0, block_pieces)
            starts, present = partial_rows(split, chain, piece, lane, row, block_v), piece < pieces
            maxima, totals = tl.load(starts + block_v, present, -INFINITY), tl.load(starts + block_v + 1, present, 0.0)
            tile = load_tile(Rows(starts, present, 1, block_v), features)
            # A piece counts like a key whose score is its maximum.
            advanced, weights, decay = advance_softmax(call, softmax, maxima[None, :])
            softmax = Softmax(advanced.maximum, softmax.total * decay + tl.sum(weights * totals[None, :], 1))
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
