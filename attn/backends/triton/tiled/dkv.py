"""dK and dV: each program carries a tile of keys across the queries, of every head, that see them.

Programs divide the columns among themselves, so each key has one writer whatever the sequences do.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn.backends.triton.common.arguments import CallParams, View, view_of
from attn.backends.triton.common.blocks import hide_blocks
from attn.backends.triton.common.dropout import drop, keep_scale
from attn.backends.triton.common.hidden import hide, reveal
from attn.backends.triton.common.hopper import entry_point
from attn.backends.triton.common.keys import key_rows
from attn.backends.triton.common.launch import launch
from attn.backends.triton.common.numerics import add_product
from attn.backends.triton.common.rows import (
    address,
    elements,
    load_operand,
    query_rows,
    row_products,
    rows_at,
    store_tile,
)
from attn.backends.triton.common.schedule import sequences_touching, take_tile
from attn.backends.triton.common.scores import score, through_score_mod, through_softcap
from attn.backends.triton.common.sequence import (
    Head,
    Sequence,
    has_ragged_keys,
    head_count,
    locate_head,
    locate_sequence,
)
from attn.backends.triton.common.softmax import probabilities
from attn.backends.triton.common.tile_lists import Walker, with_tile_lists
from attn.backends.triton.common.visibility import key_span, query_span, tile_positions, within
from attn.backends.triton.common.walk import start_walk, step_count, tile_at
from attn.backends.triton.tiled.dscores import BackwardParams, load_row_terms, score_gradient
from attn.backends.triton.tiled.plan import TiledPlan, plan_for
from attn.core.arithmetic import ceil_div
from attn.core.bound import run
from attn.core.problem import Problem
from attn.core.scatter import add_at


class Results(NamedTuple):
    """[slab, column, group, head, dim]. A slab is a batch element or, with pages, a sequence."""

    dk: View
    dv: View
    first_slab: int  # hidden
    slabs: int  # hidden
    add: tl.constexpr  # to float32 that starts at zero, since sequences may share keys


class Region(NamedTuple):
    """The part of the results that one program writes."""

    slab: tl.tensor
    head: Head
    qk_dims: tl.tensor
    v_dims: tl.tensor


def compute_dkv(problem: Problem, call: CallParams, backward: BackwardParams, dk: Tensor, dv: Tensor) -> None:
    mask, (_, tiles) = problem.mask, plan_for("dkv", problem)
    adds = mask.paged or (mask.packed and (mask.keys_overlap or mask.k_starts is None))
    # Programs that add divide the columns, so their keys may straddle two of a sequence's own tiles.
    reach = tiles.block_n * (2 if adds and mask.k_starts is not None else 1)
    call = with_tile_lists(problem, call, Walker(tiles.block_n, reach, tiles.block_m, transposed=True))
    if not adds:
        return _fill(problem, call, backward, dk, dv, add=False)
    dk_sums, dv_sums = (gradient.new_zeros(*gradient.shape, dtype=torch.float32) for gradient in (dk, dv))
    if mask.paged:
        run(_add_by_pages, problem, call, backward, dk_sums, dv_sums)
    else:
        _fill(problem, call, backward, dk_sums, dv_sums, add=True)
    run(Tensor.copy_, dk, dk_sums)
    run(Tensor.copy_, dv, dv_sums)


def _fill(
    problem: Problem, call: CallParams, backward: BackwardParams, dk: Tensor, dv: Tensor, add: bool, first_slab: int = 0
) -> None:
    plan, tiles = plan_for("dkv", problem)
    slabs, _, groups, heads, _ = dk.shape
    programs = slabs * ceil_div(problem.key_capacity, tiles.block_n) * (groups * heads * plan.parts.value)
    results = Results(view_of(dk), view_of(dv), hide(first_slab), hide(slabs), tl.constexpr(add))
    launch(dkv_kernel, programs, tiles, call, backward, results, plan)


def _add_by_pages(problem: Problem, call: CallParams, backward: BackwardParams, *totals: Tensor) -> None:
    """A program cannot find the sequences that use a page. So they are computed apart, as many at once as would fill
    the cache, and then summed.
    """
    mask, count = problem.mask, len(totals[0])
    assert mask.block_tables is not None
    pages = mask.block_tables[: problem.sequences, : ceil_div(problem.key_capacity, mask.page_size)]
    at_once = max(1, count // max(pages.shape[1], 1))
    for first in range(0, problem.sequences if pages.numel() else 0, at_once):
        ids = pages[first : first + at_once].clamp(0, count - 1)
        dk, dv = (total.new_zeros(*ids.shape, *total.shape[1:]) for total in totals)
        _fill(problem, call, backward, dk.flatten(1, 2), dv.flatten(1, 2), add=True, first_slab=first)
        for total, addend in zip(totals, (dk, dv), strict=True):
            add_at(total, [ids], addend)


@entry_point
def dkv_kernel(call: CallParams, backward: BackwardParams, results: Results, plan: TiledPlan) -> None:
    kv_heads = head_count(call) // call.heads_per_kv_head
    lane, tile = take_tile(reveal(results.slabs) * kv_heads * plan.parts, last_first=False)
    lane, part = lane // plan.parts, lane % plan.parts
    region = Region(
        lane // kv_heads,
        locate_head(call, lane % kv_heads * call.heads_per_kv_head),
        part * plan.block_qk + tl.arange(0, plan.block_qk),
        part * plan.block_v + tl.arange(0, plan.block_v),
    )
    first_column = tile * plan.block_n
    columns = first_column + tl.arange(0, plan.block_n)
    unclaimed = columns < reveal(call.sizes.columns)

    if call.tables.q_starts is not None and call.tables.block_tables is None:
        first_sequence, end_sequence = sequences_touching(call, first_column, plan.block_n)
        sequences = end_sequence - first_sequence
    else:
        first_sequence, sequences = reveal(results.first_slab) + region.slab, 1
    for turn in range(sequences):
        sequence = locate_sequence(call, first_sequence + turn)
        first_key = first_column - sequence.first_column
        unclaimed &= (columns < sequence.first_column) | (columns >= sequence.first_column + sequence.keys)
        if first_key > -plan.block_n:
            if not results.add:
                # With no key shared, take the sequence's own tile that starts among these columns: fewer are partial.
                first_key = (first_key + plan.block_n - 1) // plan.block_n * plan.block_n
            if first_key < sequence.keys:
                _sum_over_queries(call, backward, results, region, sequence, first_key, plan)

    if has_ragged_keys(call) and not results.add:
        no_dk, no_dv = tl.zeros([plan.block_n, 1], tl.float32), tl.zeros([plan.block_n, 1], tl.float32)
        _write(results, region, columns, unclaimed, no_dk, no_dv)


@triton.jit
def _sum_over_queries(
    call: CallParams,
    backward: BackwardParams,
    results: Results,
    region: Region,
    sequence: Sequence,
    first_key: tl.tensor,
    plan: TiledPlan,
) -> None:
    """Tiles are [keys, queries] here, so that no computed tile has to be transposed."""
    keys = first_key + tl.arange(0, plan.block_n)
    seen = within(key_span(sequence, 0, sequence.queries, plan.block_n), keys)
    k = load_operand(key_rows(call, call.key, sequence, region.head, keys, seen), region.qk_dims)
    v = load_operand(key_rows(call, call.value, sequence, region.head, keys, seen), region.v_dims)
    dk = tl.zeros([plan.block_n, plan.block_qk], tl.float32)
    dv = tl.zeros([plan.block_n, plan.block_v], tl.float32)

    span = query_span(sequence, first_key, plan.block_n, plan.block_m)
    for edge in tl.static_range(2):
        for member in range(call.heads_per_kv_head):
            head = Head(region.head.number + member, region.head.group, region.head.query + member, region.head.kv)
            walk = start_walk(call, sequence, head.number, tl.maximum(first_key, 0) // plan.block_n, span)
            for step in range(step_count(call, walk, edge)):
                tile = tile_at(call, walk, step, edge)
                queries, present = tile_positions(span, tile, edge, plan.block_m)
                q = load_operand(query_rows(call.query, sequence, head, queries, present), region.qk_dims)
                dout = load_operand(query_rows(backward.dout, sequence, head, queries, present), region.v_dims)
                lse, lse_residual, delta = load_row_terms(call, backward, sequence, head, queries, present)

                i, j = queries[None, :], keys[:, None]
                products = row_products(k, q, plan.block_sum, plan.precision)
                dweights = row_products(v, dout, plan.block_sum, plan.precision)
                scores = score(call, sequence, head, products, i, j, edge)
                if edge:
                    offsets = tl.arange(0, plan.block_m)[None, :]
                    scores = hide_blocks(call, sequence, head, scores, j, tile, offsets, True)
                weights = probabilities(call, scores, lse[None, :], lse_residual[None, :])
                kept = drop(call, sequence, head, weights, i, j)
                dv = add_product(dv, kept, dout.tile, plan.precision, plan.long_sums)
                dscores = score_gradient(call, sequence, head, weights, dweights, delta[None, :], i, j)
                dscores = through_score_mod(call, sequence, head, products, i, j, dscores)
                dk = add_product(dk, through_softcap(call, products, dscores), q.tile, plan.precision, plan.long_sums)

    owned = (keys >= 0) & (keys < sequence.keys)
    _write(results, region, sequence.first_column + keys, owned, dk * call.scale, dv * keep_scale(call))


@triton.jit
def _write(
    results: Results, region: Region, columns: tl.tensor, owned: tl.tensor, dk: tl.tensor, dv: tl.tensor
) -> None:
    for which in tl.static_range(2):
        pointers = address(results[which], region.slab, columns, region.head.group, region.head.kv)
        rows = rows_at(results[which], pointers, owned)
        dims, tile = (region.qk_dims, dk) if which == 0 else (region.v_dims, dv)
        if results.add:
            targets, exist = elements(rows, dims)
            tl.atomic_add(targets, tile, exist, sem="relaxed")  # all from one thread, and so in a fixed order
        else:
            store_tile(rows, dims, tile)
