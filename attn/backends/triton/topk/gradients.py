"""The backward pass. A program sums its own dQ, and adds to dK and dV atomically: any query may list any key."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn.backends.triton.common.arguments import CallParams, View, call_of, view_of
from attn.backends.triton.common.bad_tables import mark_bad_rows
from attn.backends.triton.common.dropout import drop, keep_scale
from attn.backends.triton.common.hopper import entry_point
from attn.backends.triton.common.keys import key_rows
from attn.backends.triton.common.launch import launch
from attn.backends.triton.common.numerics import INFINITY, dot
from attn.backends.triton.common.rows import (
    Rows,
    elements,
    load_operand,
    load_tile,
    lse_offsets,
    paired_products,
    row_products,
)
from attn.backends.triton.common.scores import through_softcap
from attn.backends.triton.common.sequence import locate_head
from attn.backends.triton.common.softmax import probabilities, subtractable
from attn.backends.triton.topk import lists as listing
from attn.backends.triton.topk.lists import ListParams, head_rows, listed_keys, listed_scores, step_count, take_work
from attn.backends.triton.topk.plan import TopKPlan, plan_for
from attn.backends.triton.topk.slices import add_products, load_slices, store_slices, zero_slices
from attn.core.bound import run
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem


class RowParams(NamedTuple):
    """Each is laid out like the LSE."""

    lse: Tensor
    lse_residual: Tensor | None
    dlse: Tensor | None
    delta: Tensor


def compute_gradients(
    problem: Problem, saved: Outputs, output_gradients: OutputGradients, gradients: Gradients
) -> None:
    assert saved.lse is not None
    plan, tiles = plan_for(problem, backward=True)
    call, dq = call_of(problem), view_of(gradients.dq)
    dk, dv = (each.new_zeros(*each.shape, dtype=torch.float32) for each in (gradients.dk, gradients.dv))
    given = call, listing.lists_of(problem), view_of(saved.out), view_of(output_gradients.dout)
    per_row = RowParams(saved.lse, saved.lse_residual, output_gradients.dlse, gradients.delta)
    programs = listing.program_count(problem, plan)
    launch(scatter_kernel, programs, tiles, *given, per_row, dq, view_of(dk), view_of(dv), plan)
    run(Tensor.copy_, gradients.dk, dk)
    run(Tensor.copy_, gradients.dv, dv)
    mark_bad_rows(problem, call, dq, None)


@entry_point
def scatter_kernel(
    call: CallParams,
    lists: ListParams,
    out: View,
    dout: View,
    per_row: RowParams,
    dq: View,
    dk: View,
    dv: View,
    plan: TopKPlan,
) -> None:
    sequence, work = take_work(call, tl.program_id(0), plan)
    if work.query >= sequence.queries:
        return
    some = tl.arange(0, plan.block_sum)
    q = load_operand(head_rows(call, call.query, sequence, work), some)
    do = load_operand(head_rows(call, dout, sequence, work), some)

    offsets = lse_offsets(call, sequence, locate_head(call, work.numbers), work.query)
    delta = paired_products(do.rows, head_rows(call, out, sequence, work), plan.block_sum)
    if per_row.dlse is not None:
        delta -= tl.load(per_row.dlse + offsets)
    tl.store(per_row.delta + offsets, delta, work.owned)
    lse, residual = subtractable(tl.load(per_row.lse + offsets, work.owned, -INFINITY)), tl.zeros_like(delta)
    if per_row.lse_residual is not None:
        residual = tl.load(per_row.lse_residual + offsets)
    delta = tl.where(lse == INFINITY, 0.0, delta)  # a loss that meets an empty row's LSE may send back NaN

    total = zero_slices(plan.block_m, plan.block_k)
    heads = locate_head(call, work.numbers[:, None])
    for step in range(step_count(lists, plan)):
        keys, present = listed_keys(lists, sequence, work, step, plan)
        k = load_operand(key_rows(call, call.key, sequence, work.leader, keys, present), some)
        v = load_operand(key_rows(call, call.value, sequence, work.leader, keys, present), some)
        products = row_products(q, k, plan.block_sum, plan.precision)
        scores = listed_scores(call, sequence, work, products, keys, present)
        weights = probabilities(call, scores, lse[:, None], residual[:, None])
        kept = drop(call, sequence, heads, weights, work.query, keys[None, :]) * keep_scale(call)
        _scatter(key_rows(call, dv, sequence, work.leader, keys, present), kept, do.rows, 1.0, plan)

        dscores = kept * row_products(do, v, plan.block_sum, plan.precision) - weights * delta[:, None]
        dscores = through_softcap(call, products, dscores)
        _scatter(key_rows(call, dk, sequence, work.leader, keys, present), dscores, q.rows, call.scale, plan)
        total = add_products(total, 1.0, dscores, load_slices(k.rows, plan.block_k), plan)

    store_slices(head_rows(call, dq, sequence, work), total, call.scale)


@triton.jit
def _scatter(gradient: Rows, tile: tl.tensor, rows: Rows, factor: tl.tensor, plan: TopKPlan) -> None:
    """gradient += factor * tile.T @ rows, a slice of the dimensions at a time."""
    for first in range(0, rows.width, plan.block_sum):
        dims = first + tl.arange(0, plan.block_sum)
        pointers, exist = elements(gradient, dims)
        product = dot(tl.trans(tile), load_tile(rows, dims), None, plan.precision)
        tl.atomic_add(pointers, product * factor, exist, sem="relaxed")
