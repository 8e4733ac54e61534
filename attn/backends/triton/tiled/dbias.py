"""dBias: each program owns a tile of it, and sums over the axes along which the bias is broadcast."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn.backends.triton.common.arguments import CallParams, View, dense_view_of
from attn.backends.triton.common.blocks import hide_blocks
from attn.backends.triton.common.hidden import hide, reveal
from attn.backends.triton.common.hopper import entry_point
from attn.backends.triton.common.keys import key_rows
from attn.backends.triton.common.launch import launch
from attn.backends.triton.common.numerics import narrow
from attn.backends.triton.common.rows import address, load_operand, query_rows, row_products
from attn.backends.triton.common.schedule import locate_query_tile, query_tile_count
from attn.backends.triton.common.scores import dense_elements, score, through_score_mod
from attn.backends.triton.common.sequence import Head, has_ragged_keys, locate_head
from attn.backends.triton.common.softmax import probabilities
from attn.backends.triton.common.visibility import key_span, visible, within
from attn.backends.triton.tiled.dscores import BackwardParams, load_row_terms, score_gradient
from attn.backends.triton.tiled.plan import TiledPlan, plan_for
from attn.core.arithmetic import ceil_div
from attn.core.bound import least, run
from attn.core.problem import Problem
from attn.core.target import multiprocessors_of

PROGRAMS_PER_SM = 8  # a few rounds of as many as fit at once


class Axes(NamedTuple):
    """A count (hidden) or an index along each axis of the scores."""

    batch: int
    group: int
    head: int
    query_tile: int
    column_tile: int


def compute_dbias(problem: Problem, call: CallParams, backward: BackwardParams, dbias: Tensor) -> None:
    plan, tiles = plan_for("dbias", problem)
    batch, rows, groups, heads, _ = problem.query.shape
    sum_columns = dbias.shape[4] == 1
    sum_rows = dbias.shape[3] == 1 and not sum_columns
    result = dbias
    if sum_columns or sum_rows:
        # Such a bias has too few tiles to fill a GPU. Take a vector for each head, and leave the rest to torch.
        vector = (rows, 1) if sum_columns else (1, dbias.shape[4])
        result = dbias.new_empty(batch, groups, heads, *vector, dtype=torch.float32)

    columns = problem.key_capacity if sum_columns else dbias.shape[4]
    counts = (groups, heads, query_tile_count(problem, tiles.block_m), ceil_div(columns, tiles.block_n))
    is_summed = (*(size == 1 for size in result.shape[1:3]), sum_rows, sum_columns)
    kept = [1 if flag else count for count, flag in zip(counts, is_summed, strict=True)]
    summed = [count if flag else 1 for count, flag in zip(counts, is_summed, strict=True)]

    elements = 1  # of the batch, for each program
    if result.shape[0] == 1 and batch != 1:
        assert call.bias is not None
        call = call._replace(bias=call.bias._replace(batch_stride=tl.constexpr(0)))  # so that it is loaded once
        elements, wanted = batch, PROGRAMS_PER_SM * multiprocessors_of(dbias.device)
        if math.prod(least(size) for size in dbias.shape) < wanted * tiles.block_m * tiles.block_n // 2:
            # Split the batch until the GPU is full. Each split has a sum of its own, so the order stays fixed.
            elements = ceil_div(batch, ceil_div(wanted, math.prod(kept)))
            result = dbias.new_empty(ceil_div(batch, elements), *dbias.shape[1:], dtype=torch.float32)
    else:
        tiles = tiles._replace(stages=1)

    axes = Axes(*map(hide, (result.shape[0], *kept))), Axes(*map(hide, (elements, *summed)))
    view, programs = dense_view_of(result, result.shape[4]), result.shape[0] * math.prod(kept)
    launch(dbias_kernel, programs, tiles, call, backward, view, *axes, sum_rows, sum_columns, tiles.stages, plan)
    if result is not dbias:
        run(lambda total, parts: total.copy_(parts.sum_to_size(total.shape)), dbias, result)


@entry_point
def dbias_kernel(
    call: CallParams,
    backward: BackwardParams,
    dbias: View,
    kept: Axes,
    summed: Axes,
    sum_rows: tl.constexpr,
    sum_columns: tl.constexpr,
    stages: tl.constexpr,
    plan: TiledPlan,
) -> None:
    own = _unravel(tl.program_id(0), kept)
    first_element = own.batch * reveal(summed.batch)
    end_element = tl.minimum(first_element + reveal(summed.batch), reveal(call.sizes.batch))
    terms = 1
    for axis in tl.static_range(1, 5):
        terms *= reveal(summed[axis])

    total = tl.zeros([plan.block_m, plan.block_n], tl.float32)
    for term in range(terms):
        other = _unravel(term, summed)
        head = locate_head(call, (own.group + other.group) * reveal(call.sizes.heads) + own.head + other.head)
        tile, first_column = own.query_tile + other.query_tile, (own.column_tile + other.column_tile) * plan.block_n
        # The loop over the batch has no branch, so that it loads ahead. Its first element speaks for those like it.
        needed = _in_band(call, first_element, tile, first_column, plan)
        if has_ragged_keys(call) or call.tables.offsets is not None:
            needed |= end_element - first_element > 1
        if needed:
            for element in tl.range(first_element, end_element, num_stages=stages):
                total += _tile_gradient(call, backward, element, head, tile, first_column, plan)

    columns = own.column_tile * plan.block_n + tl.arange(0, plan.block_n)
    if sum_rows:
        pointers = address(dbias, own.batch, 0, own.group, own.head) + columns * dbias.last_stride
        tl.store(pointers, tl.sum(total, 0), columns < dbias.width)
    else:
        if sum_columns:
            total, columns = tl.sum(total, 1, keep_dims=True), tl.arange(0, 1)
        own_sequence, own_query = locate_query_tile(call, own.batch, own.query_tile, plan.block_m)
        own_head = locate_head(call, own.group * reveal(call.sizes.heads) + own.head)
        queries = own_query + tl.arange(0, plan.block_m)
        pointers, exist = dense_elements(dbias, own_sequence, own_head, queries[:, None], columns[None, :])
        tl.store(pointers, narrow(total, pointers.dtype.element_ty), exist)


@triton.jit
def _in_band(
    call: CallParams, element: tl.tensor, tile: tl.tensor, first_column: tl.tensor, plan: TiledPlan
) -> tl.tensor:
    sequence, first_query = locate_query_tile(call, element, tile, plan.block_m)
    span, first_key = key_span(sequence, first_query, plan.block_m, plan.block_n), first_column - sequence.first_column
    return tl.maximum(first_key, span.start) < tl.minimum(first_key + plan.block_n, span.end)


@triton.jit
def _tile_gradient(
    call: CallParams,
    backward: BackwardParams,
    element: tl.tensor,
    head: Head,
    tile: tl.tensor,
    first_column: tl.tensor,
    plan: TiledPlan,
) -> tl.tensor:
    sequence, first_query = locate_query_tile(call, element, tile, plan.block_m)
    keys = first_column - sequence.first_column + tl.arange(0, plan.block_n)
    present = within(key_span(sequence, first_query, plan.block_m, plan.block_n), keys)
    queries = first_query + tl.arange(0, plan.block_m)
    owned = queries < sequence.queries
    qk_dims, v_dims = tl.arange(0, plan.block_qk), tl.arange(0, plan.block_v)
    q = load_operand(query_rows(call.query, sequence, head, queries, owned), qk_dims)
    k = load_operand(key_rows(call, call.key, sequence, head, keys, present), qk_dims)
    products = row_products(q, k, plan.block_sum, plan.precision)
    dout = load_operand(query_rows(backward.dout, sequence, head, queries, owned), v_dims)
    v = load_operand(key_rows(call, call.value, sequence, head, keys, present), v_dims)
    dweights = row_products(dout, v, plan.block_sum, plan.precision)

    i, j = queries[:, None], keys[None, :]
    lse, lse_residual, delta = load_row_terms(call, backward, sequence, head, queries, owned)
    scores, offsets = score(call, sequence, head, products, i, j, False), tl.arange(0, plan.block_m)[:, None]
    scores = hide_blocks(call, sequence, head, scores, j, first_query // plan.block_m, offsets, True)
    weights = probabilities(call, scores, lse[:, None], lse_residual[:, None])
    dscores = score_gradient(call, sequence, head, weights, dweights, delta[:, None], i, j)
    dscores = through_score_mod(call, sequence, head, products, i, j, dscores)
    if call.covered is not None:  # The keys of a hidden block may hold NaN.
        dscores = tl.where(weights == 0, 0.0, dscores)
    return tl.where(owned[:, None] & visible(sequence, i, j), dscores, 0.0)


@triton.jit
def _unravel(index: tl.tensor, counts: Axes) -> Axes:
    index, column_tile = index // reveal(counts.column_tile), index % reveal(counts.column_tile)
    index, query_tile = index // reveal(counts.query_tile), index % reveal(counts.query_tile)
    index, head = index // reveal(counts.head), index % reveal(counts.head)
    return Axes(index // reveal(counts.group), index % reveal(counts.group), head, query_tile, column_tile)
