"""The forward pass: each program carries a tile of queries across the keys that they see."""

import triton
import triton.language as tl

from attn.backends.triton.common.amd import compiler_settings
from attn.backends.triton.common.arguments import CallParams, View, call_of, view_of
from attn.backends.triton.common.bad_tables import mark_bad_rows
from attn.backends.triton.common.blocks import hide_blocks
from attn.backends.triton.common.codes import load_features
from attn.backends.triton.common.dropout import drop, keep_scale
from attn.backends.triton.common.hidden import reveal
from attn.backends.triton.common.hopper import entry_point
from attn.backends.triton.common.launch import launch
from attn.backends.triton.common.numerics import add_product, dot_rows
from attn.backends.triton.common.rows import Operand, load_operand, load_tile, lse_offsets, query_rows, store_tile
from attn.backends.triton.common.schedule import query_program_count, take_query_tile
from attn.backends.triton.common.scores import score
from attn.backends.triton.common.sequence import Head, Sequence
from attn.backends.triton.common.softmax import advance_softmax, finish_softmax, start_softmax, store_lse
from attn.backends.triton.common.tile_lists import Walker, with_tile_lists
from attn.backends.triton.common.visibility import key_span, tile_positions
from attn.backends.triton.common.walk import start_walk, step_count, tile_at
from attn.backends.triton.tiled.plan import TiledPlan, plan_for
from attn.core.problem import Outputs, Problem


def compute_output(problem: Problem, outputs: Outputs) -> None:
    plan, tiles = plan_for("output", problem)
    programs = query_program_count(problem, tiles.block_m, plan.parts.value)
    call, out = call_of(problem), view_of(outputs.out)
    listed = with_tile_lists(problem, call, Walker(tiles.block_m, tiles.block_m, tiles.block_n))
    launch(output_kernel, programs, tiles, listed, out, *outputs[1:], plan, settings=compiler_settings(problem))
    mark_bad_rows(problem, call, out, outputs.lse)


@entry_point
def output_kernel(call: CallParams, out: View, lse: tl.tensor, lse_residual: tl.tensor, plan: TiledPlan) -> None:
    sequence, head, first_query, part = take_query_tile(call, plan.block_m, plan.parts)
    if (first_query >= sequence.queries) | (sequence.queries <= reveal(call.sizes.spare_queries)):
        return
    queries = first_query + tl.arange(0, plan.block_m)
    owned = queries < sequence.queries
    first_v = part * plan.block_v

    q = load_operand(query_rows(call.query, sequence, head, queries, owned), tl.arange(0, plan.block_qk))
    softmax = start_softmax(plan.block_m)
    weighted = tl.zeros([plan.block_m, plan.block_v], tl.float32)

    span = key_span(sequence, first_query, plan.block_m, plan.block_n)
    walk = start_walk(call, sequence, head.number, first_query // plan.block_m, span)
    for edge in tl.static_range(2):
        for step in range(step_count(call, walk, edge)):
            tile = tile_at(call, walk, step, edge)
            keys, present = tile_positions(span, tile, edge, plan.block_n)
            products = _products(call, sequence, head, q, keys, present, plan)
            i, j = queries[:, None], keys[None, :]
            scores = score(call, sequence, head, products, i, j, edge)
            if edge:
                scores = hide_blocks(call, sequence, head, scores, i, tile, tl.arange(0, plan.block_n)[None, :], False)
            softmax, weights, decay = advance_softmax(call, softmax, scores)
            weights = drop(call, sequence, head, weights, i, j)
            v = load_features(call, call.value, call.value_coding, sequence, head, keys, present, first_v, plan.block_v)
            weighted = add_product(weighted * decay[:, None], weights, v, plan.precision, plan.long_sums)

    normaliser = finish_softmax(call, softmax, head)
    factor = normaliser.factor * keep_scale(call)
    v_dims = first_v + tl.arange(0, plan.block_v)
    store_tile(query_rows(out, sequence, head, queries, owned), v_dims, weighted * factor[:, None])
    store_lse(normaliser, lse, lse_residual, lse_offsets(call, sequence, head, queries), owned, part)


@triton.jit
def _products(
    call: CallParams, sequence: Sequence, head: Head, q: Operand, keys: tl.tensor, present: tl.tensor, plan: TiledPlan
) -> tl.tensor:
    """Like `row_products`, with keys that may be codes."""
    if plan.block_sum == 0:
        k = load_features(call, call.key, call.key_coding, sequence, head, keys, present, 0, plan.block_qk)
        products = dot_rows(q.tile, k, None, plan.precision)
    else:
        products = tl.zeros([plan.block_m, plan.block_n], tl.float32)
        for first in range(0, q.rows.width, plan.block_sum):
            k = load_features(call, call.key, call.key_coding, sequence, head, keys, present, first, plan.block_sum)
            q_slice = load_tile(q.rows, first + tl.arange(0, plan.block_sum))
            products = dot_rows(q_slice, k, products, plan.precision)
    return products
