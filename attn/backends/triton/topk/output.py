"""The forward pass. Where queries are too few to fill the GPU, their lists are split, and a second kernel combines."""

import torch
import triton
import triton.language as tl

from attn.backends.triton.common.amd import compiler_settings
from attn.backends.triton.common.arguments import CallParams, CodingParams, View, call_of, view_of
from attn.backends.triton.common.bad_tables import mark_bad_rows
from attn.backends.triton.common.codes import load_features
from attn.backends.triton.common.dropout import drop, keep_scale
from attn.backends.triton.common.hidden import hide, reveal
from attn.backends.triton.common.hopper import entry_point
from attn.backends.triton.common.launch import Tiles, launch, padded
from attn.backends.triton.common.numerics import INFINITY, dot_rows
from attn.backends.triton.common.rows import Rows, address, load_tile, lse_offsets, rows_at, store_tile
from attn.backends.triton.common.sequence import Sequence, head_count, locate_head
from attn.backends.triton.common.softmax import OnlineSoftmax, advance_softmax, finish_softmax, start_softmax, store_lse
from attn.backends.triton.topk import lists as listing
from attn.backends.triton.topk.lists import (
    HeadTile,
    ListParams,
    head_rows,
    listed_keys,
    listed_scores,
    step_count,
    take_work,
)
from attn.backends.triton.topk.plan import SLICE, TopKPlan, plan_for
from attn.backends.triton.topk.slices import add_products, load_slices, store_slices, zero_slices
from attn.core.bound import most
from attn.core.problem import Outputs, Problem
from attn.core.target import multiprocessors_of

MOST_SPLITS = tl.constexpr(16)
LEAST_STEPS = 2  # of a split
STATE = tl.constexpr(4)  # floats after a split's weighted sum: its row max, its row sum, and two that keep rows aligned


def compute_output(problem: Problem, outputs: Outputs) -> None:
    plan, tiles = plan_for(problem, backward=False)
    call, out, splits = call_of(problem), view_of(outputs.out), _split_count(problem, plan)
    batch, rows, groups, heads, _ = problem.query.shape
    partials = None
    if splits > 1:
        shape = batch * rows * groups * heads, splits, plan.block_v.value + STATE.value
        partials = problem.query.new_empty(*shape, dtype=torch.float32)
    results = out, *outputs[1:], partials, hide(splits)
    programs, lists = listing.program_count(problem, plan) * splits, listing.lists_of(problem)
    launch(gather_kernel, programs, tiles, call, lists, *results, plan, settings=compiler_settings(problem))
    if partials is not None:
        launch(
            combine_kernel,
            partials.shape[0],
            Tiles(0, 0, 4, 1),
            call,
            *results,
            plan.block_v,
            tl.constexpr(padded(plan.block_v.value)),
        )
    mark_bad_rows(problem, call, out, outputs.lse)


def _split_count(problem: Problem, plan: TopKPlan) -> int:
    query, indices = problem.query, problem.mask.indices
    assert indices is not None
    if problem.batch_invariant:
        return 1
    programs = most(query.shape[0]) * most(query.shape[1]) * listing.tiles_of_a_query(problem, plan)
    steps = most(indices.shape[-1]) // plan.block_n.value
    return max(1, min(multiprocessors_of(query.device) // programs, steps // LEAST_STEPS, MOST_SPLITS.value))


@entry_point
def gather_kernel(
    call: CallParams,
    lists: ListParams,
    out: View,
    lse: tl.tensor,
    lse_residual: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    plan: TopKPlan,
) -> None:
    sequence, work = take_work(call, tl.program_id(0) // reveal(splits), plan)
    if work.query >= sequence.queries:
        return
    split, share = tl.program_id(0) % reveal(splits), tl.cdiv(step_count(lists, plan), reveal(splits))
    softmax, weighted = _attend(call, lists, sequence, work, split * share, share, plan)

    heads = locate_head(call, work.numbers)
    offsets = lse_offsets(call, sequence, heads, work.query)
    if partials is None:
        normaliser = finish_softmax(call, softmax, heads)
        factor = normaliser.factor * keep_scale(call)
        store_slices(head_rows(call, out, sequence, work), weighted, factor[:, None])
        store_lse(normaliser, lse, lse_residual, offsets, work.owned, 0)
    else:
        starts = partials + (offsets * reveal(splits) + split) * (plan.block_v + STATE)
        store_slices(Rows(starts, work.owned, 1, plan.block_v), weighted, 1.0)
        tl.store(starts + plan.block_v, softmax.row_max, work.owned)
        tl.store(starts + plan.block_v + 1, softmax.row_sum, work.owned)


@triton.jit
def _attend(
    call: CallParams,
    lists: ListParams,
    sequence: Sequence,
    work: HeadTile,
    first_step: tl.tensor,
    steps: tl.tensor,
    plan: TopKPlan,
) -> tuple[OnlineSoftmax, tl.tuple]:
    rows, heads = head_rows(call, call.query, sequence, work), locate_head(call, work.numbers[:, None])
    q = load_slices(rows, plan.block_k)
    softmax, weighted = start_softmax(plan.block_m), zero_slices(plan.block_m, plan.block_v)

    for step in tl.range(first_step, first_step + steps, num_stages=plan.stages):
        keys, present = listed_keys(lists, sequence, work, step, plan)
        k = _gather(call, call.key, call.key_coding, sequence, work, keys, present, plan.block_k)
        products = tl.zeros([plan.block_m, plan.block_n], tl.float32)
        if plan.block_sum > 0:
            for first in range(0, call.query.width, plan.block_sum):
                some = load_features(
                    call, call.key, call.key_coding, sequence, work.leader, keys, present, first, plan.block_sum
                )
                products = dot_rows(
                    load_tile(rows, first + tl.arange(0, plan.block_sum)), some, products, plan.precision
                )
        else:
            for each in tl.static_range(len(k)):
                products = dot_rows(q[each], k[each], products, plan.precision)
        scores = listed_scores(call, sequence, work, products, keys, present)
        softmax, weights, decay = advance_softmax(call, softmax, scores)
        weights = drop(call, sequence, heads, weights, work.query, keys[None, :])
        if plan.value_in_key:
            v = k
        else:
            v = _gather(call, call.value, call.value_coding, sequence, work, keys, present, plan.block_v)
        weighted = add_products(weighted, decay[:, None], weights, v, plan)
    return softmax, weighted


@triton.jit
def _gather(
    call: CallParams,
    view: View,
    coding: CodingParams,
    sequence: Sequence,
    work: HeadTile,
    keys: tl.tensor,
    present: tl.tensor,
    features: tl.constexpr,
) -> tl.tuple:
    slices = ()
    for first in tl.static_range(0, features, SLICE):
        slices += (  # type: ignore[assignment]
            load_features(
                call, view, coding, sequence, work.leader, keys, present, first, min(SLICE, features - first)
            ),
        )
    return slices


@triton.jit
def combine_kernel(
    call: CallParams,
    out: View,
    lse: tl.tensor,
    lse_residual: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    block_v: tl.constexpr,
    padded_v: tl.constexpr,
) -> None:
    """A program for each element of the LSE. A split counts like a key whose score is its row max."""
    offset, split, dims = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, MOST_SPLITS), tl.arange(0, padded_v)
    starts = partials + (tl.program_id(0).to(tl.int64) * reveal(splits) + split) * (block_v + STATE)
    present = split < reveal(splits)
    maxima, totals = tl.load(starts + block_v, present, -INFINITY), tl.load(starts + block_v + 1, present, 0.0)
    softmax, weights, _ = advance_softmax(call, start_softmax(1), maxima[None, :])
    weighted = tl.sum(tl.trans(weights) * load_tile(Rows(starts, present, 1, block_v), dims), 0)

    stream, row = offset // reveal(call.sizes.rows), offset % reveal(call.sizes.rows)
    head = locate_head(call, stream % head_count(call))
    normaliser = finish_softmax(call, OnlineSoftmax(softmax.row_max, tl.sum(weights * totals[None, :], 1)), head)
    rows = rows_at(out, address(out, stream // head_count(call), row, head.group, head.query), offset >= 0)
    store_tile(rows, dims, weighted[None, :] * (normaliser.factor * keep_scale(call))[:, None])
    store_lse(normaliser, lse, lse_residual, offset, offset >= 0, 0)
