"""dQ, delta and the gradients of captured tensors: each program carries a tile of queries across their keys."""

import triton.language as tl
from torch import Tensor

from attn.backends.triton.common.arguments import CallParams, View, view_of
from attn.backends.triton.common.blocks import hide_blocks
from attn.backends.triton.common.hopper import entry_point
from attn.backends.triton.common.keys import key_rows
from attn.backends.triton.common.launch import launch
from attn.backends.triton.common.numerics import add_product
from attn.backends.triton.common.rows import (
    load_operand,
    lse_offsets,
    paired_products,
    query_rows,
    row_products,
    store_tile,
)
from attn.backends.triton.common.schedule import query_program_count, take_query_tile
from attn.backends.triton.common.scores import add_to_captured, score, through_score_mod, through_softcap
from attn.backends.triton.common.softmax import probabilities, subtractable
from attn.backends.triton.common.tile_lists import Walker, with_tile_lists
from attn.backends.triton.common.visibility import key_span, tile_positions
from attn.backends.triton.common.walk import start_walk, step_count, tile_at
from attn.backends.triton.tiled.dscores import BackwardParams, RowTerms, load_residual, score_gradient, store_row_terms
from attn.backends.triton.tiled.plan import TiledPlan, plan_for
from attn.core.bound import run
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem


def compute_dq(
    problem: Problem,
    call: CallParams,
    backward: BackwardParams,
    saved: Outputs,
    output_gradients: OutputGradients,
    gradients: Gradients,
) -> None:
    plan, tiles = plan_for("dq", problem)
    programs = query_program_count(problem, tiles.block_m, plan.parts.value)
    given = view_of(saved.out), saved.lse, output_gradients.dlse
    dcaptured = tuple(each for each in gradients.dcaptured if each is not None)
    for gradient in dcaptured:
        run(Tensor.zero_, gradient)
    call = with_tile_lists(problem, call, Walker(tiles.block_m, tiles.block_m, tiles.block_n))
    results = view_of(gradients.dq), gradients.delta, dcaptured or None
    launch(dq_kernel, programs, tiles, call, backward, *given, *results, plan)


@entry_point
def dq_kernel(
    call: CallParams,
    backward: BackwardParams,
    out: View,
    lse: tl.tensor,
    dlse: tl.tensor,
    dq: View,
    deltas: tl.tensor,
    dcaptured: tl.tuple,
    plan: TiledPlan,
) -> None:
    sequence, head, first_query, part = take_query_tile(call, plan.block_m, plan.parts)
    if first_query >= sequence.queries:
        return
    queries = first_query + tl.arange(0, plan.block_m)
    owned = queries < sequence.queries
    qk_dims = part * plan.block_qk + tl.arange(0, plan.block_qk)
    v_dims = tl.arange(0, plan.block_v)

    q = load_operand(query_rows(call.query, sequence, head, queries, owned), qk_dims)
    dout = load_operand(query_rows(backward.dout, sequence, head, queries, owned), v_dims)
    offsets = lse_offsets(call, sequence, head, queries)
    delta = paired_products(dout.rows, query_rows(out, sequence, head, queries, owned), plan.block_v)
    if dlse is not None:
        delta -= tl.load(dlse + offsets, owned, 0.0)
    terms = RowTerms(subtractable(tl.load(lse + offsets, owned, 0.0)), load_residual(backward, offsets, owned), delta)
    if part == 0:
        tl.store(deltas + offsets, delta, owned)
        store_row_terms(call, backward, sequence, head, queries, owned, terms)

    total = tl.zeros([plan.block_m, plan.block_qk], tl.float32)
    span = key_span(sequence, first_query, plan.block_m, plan.block_n)
    walk = start_walk(call, sequence, head.number, first_query // plan.block_m, span)
    for edge in tl.static_range(2):
        for step in range(step_count(call, walk, edge)):
            tile = tile_at(call, walk, step, edge)
            keys, present = tile_positions(span, tile, edge, plan.block_n)
            k = load_operand(key_rows(call, call.key, sequence, head, keys, present), qk_dims)
            v = load_operand(key_rows(call, call.value, sequence, head, keys, present), v_dims)
            i, j = queries[:, None], keys[None, :]
            products = row_products(q, k, plan.block_sum, plan.precision)
            dweights = row_products(dout, v, plan.block_sum, plan.precision)
            scores = score(call, sequence, head, products, i, j, edge)
            if edge:
                scores = hide_blocks(call, sequence, head, scores, i, tile, tl.arange(0, plan.block_n)[None, :], False)
            weights = probabilities(call, scores, terms.lse[:, None], terms.lse_residual[:, None])
            dscores = score_gradient(call, sequence, head, weights, dweights, delta[:, None], i, j)
            if dcaptured is not None:
                counted = tl.where(owned[:, None] & (part == 0), dscores, 0.0)
                add_to_captured(call, sequence, head, products, i, j, counted, dcaptured)
            dscores = through_score_mod(call, sequence, head, products, i, j, dscores)
            total = add_product(total, through_softcap(call, products, dscores), k.tile, plan.precision, plan.long_sums)

    store_tile(query_rows(dq, sequence, head, queries, owned), qk_dims, total * call.scale)
