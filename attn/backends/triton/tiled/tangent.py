"""Forward mode: each program carries a tile of queries across the keys that they see, as in the forward pass.

With P the probabilities, S the scores and a prime for a tangent:

    lse' = sum(P * S')        out' = (P * S') @ V + P @ V' - lse' * out

The forward pass has found the LSE, so there is no online softmax, and one accumulator.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attn.backends.triton.common.arguments import CallParams, View, call_of, dense_view_of, view_of
from attn.backends.triton.common.blocks import hide_blocks
from attn.backends.triton.common.dropout import drop, keep_scale
from attn.backends.triton.common.hopper import entry_point
from attn.backends.triton.common.keys import key_rows
from attn.backends.triton.common.launch import launch
from attn.backends.triton.common.numerics import add_product, widen
from attn.backends.triton.common.rows import load_operand, load_tile, lse_offsets, query_rows, row_products, store_tile
from attn.backends.triton.common.schedule import query_program_count, take_query_tile
from attn.backends.triton.common.scores import dense_elements, score, through_score_mod, through_softcap
from attn.backends.triton.common.sequence import Head, Sequence
from attn.backends.triton.common.softmax import probabilities, subtractable
from attn.backends.triton.common.tile_lists import Walker, with_tile_lists
from attn.backends.triton.common.visibility import key_span, tile_positions
from attn.backends.triton.common.walk import start_walk, step_count, tile_at
from attn.backends.triton.tiled.plan import TiledPlan, plan_for
from attn.core.problem import Outputs, Problem, Tangents


class TangentParams(NamedTuple):
    """`Tangents`, as the kernel receives them."""

    query: View | None
    key: View | None
    value: View | None
    bias: View | None
    second_bias: View | None
    sinks: Tensor | None
    moves_scores: tl.constexpr


def compute_tangents(problem: Problem, saved: Outputs, tangents: Tangents, results: Outputs) -> None:
    plan, tiles = plan_for("tangent", problem)
    query, key, value = (each if each is None else view_of(each) for each in tangents[:3])
    bias, second_bias = (
        each if each is None else dense_view_of(each, problem.key_capacity)
        for each in (tangents.bias, tangents.second_bias)
    )
    moves_scores = any(each is not None for each in (query, key, bias, second_bias))
    given = TangentParams(query, key, value, bias, second_bias, tangents.sinks, tl.constexpr(moves_scores))
    programs = query_program_count(problem, tiles.block_m, plan.parts.value)
    arguments = view_of(saved.out), saved.lse, saved.lse_residual, view_of(results.out), results.lse
    call = with_tile_lists(problem, call_of(problem), Walker(tiles.block_m, tiles.block_m, tiles.block_n))
    launch(tangent_kernel, programs, tiles, call, given, *arguments, plan)


@entry_point
def tangent_kernel(
    call: CallParams,
    given: TangentParams,
    out: View,
    lse: tl.tensor,
    lse_residual: tl.tensor,
    tout: View,
    tlse: tl.tensor,
    plan: TiledPlan,
) -> None:
    sequence, head, first_query, part = take_query_tile(call, plan.block_m, plan.parts)
    if first_query >= sequence.queries:
        return
    queries = first_query + tl.arange(0, plan.block_m)
    owned = queries < sequence.queries
    qk_dims = tl.arange(0, plan.block_qk)
    v_dims = part * plan.block_v + tl.arange(0, plan.block_v)

    q = load_operand(query_rows(call.query, sequence, head, queries, owned), qk_dims)
    if given.query is not None:
        tq = load_operand(query_rows(given.query, sequence, head, queries, owned), qk_dims)
    offsets = lse_offsets(call, sequence, head, queries)
    row_lse = subtractable(tl.load(lse + offsets, owned, 0.0))
    residual = tl.zeros([plan.block_m], tl.float32)
    if lse_residual is not None:
        residual = tl.load(lse_residual + offsets, owned, 0.0)

    mean = tl.zeros([plan.block_m], tl.float32)  # of the scores' tangents
    total = tl.zeros([plan.block_m, plan.block_v], tl.float32)
    span = key_span(sequence, first_query, plan.block_m, plan.block_n)
    walk = start_walk(call, sequence, head.number, first_query // plan.block_m, span)
    for edge in tl.static_range(2):
        for step in range(step_count(call, walk, edge)):
            tile = tile_at(call, walk, step, edge)
            keys, present = tile_positions(span, tile, edge, plan.block_n)
            i, j = queries[:, None], keys[None, :]
            k = load_operand(key_rows(call, call.key, sequence, head, keys, present), qk_dims)
            products = row_products(q, k, plan.block_sum, plan.precision)
            tproducts = tl.zeros([plan.block_m, plan.block_n], tl.float32)
            if given.query is not None:
                tproducts = row_products(tq, k, plan.block_sum, plan.precision)
            if given.key is not None:
                tk = load_operand(key_rows(call, given.key, sequence, head, keys, present), qk_dims)
                tproducts += row_products(q, tk, plan.block_sum, plan.precision)

            scores = score(call, sequence, head, products, i, j, edge)
            if edge:
                scores = hide_blocks(call, sequence, head, scores, i, tile, tl.arange(0, plan.block_n)[None, :], False)
            weights = probabilities(call, scores, row_lse[:, None], residual[:, None])
            if given.value is not None:
                tv = load_tile(key_rows(call, given.value, sequence, head, keys, present), v_dims)
                kept = drop(call, sequence, head, weights, i, j)
                total = add_product(total, kept, tv, plan.precision, plan.long_sums)
            if given.moves_scores:
                tscores = through_softcap(call, products, tproducts * call.scale)
                tscores = _with_bias(given.bias, sequence, head, tscores, weights, i, j)
                moved = weights * _with_bias(given.second_bias, sequence, head, tscores, weights, i, j)
                moved = through_score_mod(call, sequence, head, products, i, j, moved)
                mean += tl.sum(moved, 1)
                v = load_tile(key_rows(call, call.value, sequence, head, keys, present), v_dims)
                total = add_product(total, drop(call, sequence, head, moved, i, j), v, plan.precision, plan.long_sums)

    if given.sinks is not None:
        sink_weight = tl.exp((tl.load(call.sinks + head.number) - row_lse) - residual)
        mean += sink_weight * tl.load(given.sinks + head.number)
    output = widen(load_tile(query_rows(out, sequence, head, queries, owned), v_dims))
    result = total * keep_scale(call) - mean[:, None] * output
    store_tile(query_rows(tout, sequence, head, queries, owned), v_dims, result)
    if part == 0:
        tl.store(tlse + offsets, mean, owned)


@triton.jit
def _with_bias(
    tangent: View,
    sequence: Sequence,
    head: Head,
    tscores: tl.tensor,
    weights: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    """A hidden score's tangent may be anything."""
    if tangent is not None:
        pointers, exist = dense_elements(tangent, sequence, head, queries, sequence.first_column + keys)
        tscores += tl.where(weights == 0, 0.0, widen(tl.load(pointers, exist, 0.0)))
    return tscores
