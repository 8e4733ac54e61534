"""Which query and heads a program takes, which keys they list, and the scores of those."""

from typing import NamedTuple

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import CallParams, View
from attn.backends.triton.common.hidden import hide, reveal
from attn.backends.triton.common.numerics import INFINITY
from attn.backends.triton.common.rows import Rows, address, query_rows
from attn.backends.triton.common.schedule import locate_query_tile, query_tile_count
from attn.backends.triton.common.scores import score
from attn.backends.triton.common.sequence import Head, Sequence, head_count, locate_head
from attn.backends.triton.common.visibility import visible
from attn.backends.triton.topk.plan import TopKPlan
from attn.core.arithmetic import ceil_div
from attn.core.bound_tensor import broadcast_strides
from attn.core.problem import Problem


class ListParams(NamedTuple):
    view: View  # its width is hidden
    sharing: tl.constexpr  # query heads for each list


class HeadTile(NamedTuple):
    """A program's query, counted inside its sequence, and the heads in the rows of its tile."""

    query: tl.tensor
    leader: Head  # the first, whose KV head and list are those of all
    numbers: tl.tensor
    owned: tl.tensor


def lists_of(problem: Problem) -> ListParams:
    indices, (groups, heads) = problem.mask.indices, problem.query.shape[2:4]
    assert indices is not None
    batch, row, _, head, last = broadcast_strides(indices)
    view = View(indices, batch, row, 0, head, last, hide(indices.shape[-1]), tl.constexpr(1))
    return ListParams(view, tl.constexpr(groups * heads // indices.shape[3]))


def tiles_of_a_query(problem: Problem, plan: TopKPlan) -> int:
    groups, heads = problem.query.shape[2:4]
    return groups * heads // plan.heads.value * ceil_div(plan.heads.value, plan.block_m.value)


def program_count(problem: Problem, plan: TopKPlan) -> int:
    return problem.query.shape[0] * query_tile_count(problem, 1) * tiles_of_a_query(problem, plan)


@triton.jit
def take_work(call: CallParams, program: tl.tensor, plan: TopKPlan) -> tuple[Sequence, HeadTile]:
    """The tiles of one query are neighbours, so all but the first find its keys in the L2 cache."""
    tiles: tl.constexpr = (plan.heads + plan.block_m - 1) // plan.block_m
    lanes = head_count(call) // plan.heads
    tile, lane, row = program % tiles, program // tiles % lanes, program // tiles // lanes
    if call.tables.q_starts is None:
        sequence, query = locate_query_tile(call, row // reveal(call.sizes.rows), row % reveal(call.sizes.rows), 1)
    else:
        sequence, query = locate_query_tile(call, 0, row, 1)
    members = tile * plan.block_m + tl.arange(0, plan.block_m)
    numbers = lane * plan.heads + tl.minimum(members, plan.heads - 1)
    return sequence, HeadTile(query, locate_head(call, lane * plan.heads), numbers, members < plan.heads)


@triton.jit
def head_rows(call: CallParams, view: View, sequence: Sequence, work: HeadTile) -> Rows:
    """Of the query, the output or a gradient of either."""
    return query_rows(view, sequence, locate_head(call, work.numbers), work.query, work.owned)


@triton.jit
def step_count(lists: ListParams, plan: TopKPlan) -> tl.tensor:
    return tl.cdiv(reveal(lists.view.width), plan.block_n)


@triton.jit
def listed_keys(
    lists: ListParams, sequence: Sequence, work: HeadTile, step: tl.tensor, plan: TopKPlan
) -> tuple[tl.tensor, tl.tensor]:
    """A step's keys, and which of them the query sees. The others become 0, and must not be read."""
    entries = step * plan.block_n + tl.arange(0, plan.block_n)
    start = address(lists.view, sequence.batch, sequence.first_row + work.query, 0, work.leader.number // lists.sharing)
    listed = tl.load(start + entries.to(tl.int64) * lists.view.last_stride, entries < reveal(lists.view.width), -1)
    keys = listed.to(tl.int32)
    present = (keys == listed) & visible(sequence, work.query, keys)
    return tl.where(present, keys, 0), present


@triton.jit
def listed_scores(
    call: CallParams, sequence: Sequence, work: HeadTile, products: tl.tensor, keys: tl.tensor, present: tl.tensor
) -> tl.tensor:
    scores = score(call, sequence, locate_head(call, work.numbers[:, None]), products, work.query, keys[None, :], False)
    return tl.where(present[None, :], scores, -INFINITY)
