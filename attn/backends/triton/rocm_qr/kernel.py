"""The QR-prefetch pipeline. A program keeps its queries in registers and, for each tile of keys:

    multiplies Q by the K that the step before requested
    requests this tile's V and the next tile's K
    runs the softmax while both are in flight
    multiplies the weights by V

Loads land in registers, so nothing is staged in shared memory and Triton's own pipelining stays off.
"""

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import CallParams, View, call_of, view_of
from attn.backends.triton.common.bad_tables import mark_bad_rows
from attn.backends.triton.common.hidden import reveal
from attn.backends.triton.common.hopper import entry_point
from attn.backends.triton.common.keys import key_rows
from attn.backends.triton.common.launch import launch
from attn.backends.triton.common.numerics import clamp
from attn.backends.triton.common.rows import lse_offsets, query_rows
from attn.backends.triton.common.schedule import query_program_count, take_query_tile
from attn.backends.triton.common.scores import score
from attn.backends.triton.common.sequence import Head, Sequence
from attn.backends.triton.common.softmax import OnlineSoftmax, advance_softmax, finish_softmax, start_softmax, store_lse
from attn.backends.triton.common.visibility import (
    TileSpan,
    band_tile,
    key_span,
    tile_count,
    tile_positions,
    visited_tile,
)
from attn.backends.triton.rocm_qr.plan import QrPlan, plan_for
from attn.backends.triton.rocm_qr.slices import add_weighted, load_slices, sliced_products, store_slices, zero_slices
from attn.core.problem import Outputs, Problem


def compute_output(problem: Problem, outputs: Outputs) -> None:
    plan, tiles = plan_for(problem)
    programs = query_program_count(problem, tiles.block_m, plan.parts.value)
    call, out = call_of(problem), view_of(outputs.out)
    launch(qr_kernel, programs, tiles, call, out, *outputs[1:], plan)
    mark_bad_rows(problem, call, out, outputs.lse)


@entry_point
def qr_kernel(call: CallParams, out: View, lse: tl.tensor, lse_residual: tl.tensor, plan: QrPlan) -> None:
    sequence, head, first_query, part = take_query_tile(call, plan.block_m, plan.parts)
    if (first_query >= sequence.queries) | (sequence.queries <= reveal(call.sizes.spare_queries)):
        return
    queries = first_query + tl.arange(0, plan.block_m)
    owned = queries < sequence.queries
    first_v_dim = part * plan.v_slices * plan.v_width
    span = key_span(sequence, first_query, plan.block_m, plan.block_n)

    q = load_slices(query_rows(call.query, sequence, head, queries, owned), 0, plan.qk_slices, plan.qk_width)
    k = request_keys(call, sequence, head, span, 0, span.start < span.end, plan)
    softmax = start_softmax(plan.block_m)
    weighted = zero_slices(plan.block_m, plan.v_slices, plan.v_width)

    for edge in tl.static_range(2):
        for step in range(tile_count(span, edge)):
            visit = edge * tile_count(span, False) + step
            keys, present = tile_positions(span, band_tile(span, step, edge), edge, plan.block_n)
            if not plan.prefetch:
                k = request_keys(call, sequence, head, span, visit, True, plan)
            scores = score(call, sequence, head, sliced_products(q, k), queries[:, None], keys[None, :], edge)
            if call.bias is not None or call.keep is not None:
                # AMD's loads complete in order, so waiting for one requested after V or K would wait for them too.
                softmax = fence(softmax, plan)

            v_rows = key_rows(call, call.value, sequence, head, keys, present)
            v = load_slices(v_rows, first_v_dim, plan.v_slices, plan.v_width)
            if plan.prefetch:
                k = request_keys(call, sequence, head, span, visit + 1, True, plan)

            softmax, weights, decay = advance_softmax(call, fence(softmax, plan), scores)
            softmax = fence(softmax, plan)
            weighted = add_weighted(weighted, decay, weights, v, plan.long_sums)

    normaliser = finish_softmax(call, softmax, head)
    store_slices(query_rows(out, sequence, head, queries, owned), first_v_dim, weighted, normaliser.factor)
    store_lse(normaliser, lse, lse_residual, lse_offsets(call, sequence, head, queries), owned, part)


@triton.jit
def request_keys(
    call: CallParams,
    sequence: Sequence,
    head: Head,
    span: TileSpan,
    visit: tl.tensor,
    any_keys: tl.tensor,
    plan: QrPlan,
) -> tl.tuple:
    """K for a visit, which may be one past the last.

    A masked load costs a branch on AMD. So a row outside the span repeats one inside it, and `score` hides it.
    """
    keys = clamp(visited_tile(span, visit) * plan.block_n + tl.arange(0, plan.block_n), span.start, span.end - 1)
    present = tl.full([plan.block_n], 1, tl.int1) & any_keys
    return load_slices(key_rows(call, call.key, sequence, head, keys, present), 0, plan.qk_slices, plan.qk_width)


@triton.jit
def fence(softmax: OnlineSoftmax, plan: QrPlan) -> OnlineSoftmax:
    """The same state, through a point across which AMD's scheduler moves nothing.

    Left alone, it sinks the loads below the softmax to save registers, or waits for V above it. The assembly is
    empty. Its operands tie the softmax to it, and naming the lane mask as clobbered makes it a scheduling boundary.
    """
    if plan.amd:
        state = [softmax.row_max, softmax.row_sum]
        maximum, total = tl.inline_asm_elementwise(
            "", "=v,=v,0,1,~{exec}", state, (tl.float32, tl.float32), is_pure=False, pack=1
        )
        softmax = OnlineSoftmax(maximum, total)
    return softmax
