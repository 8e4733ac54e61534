"""How a backward pass is divided among tiles, and the float32 sums that tiles which share keys then need."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn.backends.base import Refusal
from attn.backends.cuda import block_lists, launch, params
from attn.backends.cuda.variants import HEADS_IN_STEP, MOST_SPLITS
from attn.core.arithmetic import ceil_div
from attn.core.bound import later, most, run, smallest, switch
from attn.core.mask import MAX_LENGTH
from attn.core.problem import Gradients, OutputGradients, Problem
from attn.core.torch_private import foreach_zero_

_FEWEST_SPLIT_QUERIES = 1024
_SPLIT_ALIGNMENT = 128  # a multiple of every block of queries
_WORTH_SUMMING_IN_MEMORY = 16384  # query rows for each key, from which that costs under 5%
_LARGEST_SUMMED_BIAS = 9 << 25


class Division(NamedTuple):
    """How the work on one run of keys is divided among tiles."""

    head_step: int  # the query heads that one tile sums over
    query_splits: int
    shared_keys: bool  # several tiles add to the same rows of dK and dV

    def split_queries(self, problem: Problem) -> int:
        if self.query_splits == 1:
            return MAX_LENGTH
        return ceil_div(problem.query.shape[1], self.query_splits * _SPLIT_ALIGNMENT) * _SPLIT_ALIGNMENT

    def tiles(self, problem: Problem, tile_keys: int) -> int:
        heads = problem.query.shape[2] * problem.query.shape[3] // self.head_step
        return problem.sequences * heads * ceil_div(problem.key.shape[1], tile_keys) * self.query_splits

    def streamed_bytes(self, problem: Problem) -> int:
        """Of Q, dO and dQ's sums, for the heads of one tile."""
        return mean_queries(problem) * (self.head_step * (6 * problem.query.shape[-1] + 2 * problem.value.shape[-1]))


class Workload(NamedTuple):
    """What a division is chosen by."""

    tiles: int  # of keys, over all sequences and KV heads
    seen: int  # the queries of one head that see a typical key
    sharing: int
    banded: bool
    multiprocessors: int


def refusals(problem: Problem, gradients: Gradients) -> Iterator[Refusal]:
    """Of the sums for a bias and for captured tensors."""
    mask, dbias = problem.mask, gradients.dbias
    if any(math.prod(map(most, each.shape)) > 1 << 31 for each in gradients.dcaptured if each is not None):
        yield Refusal("numbers a captured tensor's elements in 32 bits, and this one may have more")
    if dbias is None or mask.bias is None:
        return
    if 1 in dbias.shape[3:] or params.is_by_key(mask.bias) or mask.packed or problem.softcap is not None:
        yield Refusal("gives the gradient only of a bias with rows and columns, unpacked and with no softcap")
    elif math.prod(bias_sums_shape(tuple(map(most, dbias.shape)))) > _LARGEST_SUMMED_BIAS:
        yield Refusal("sums a bias's gradient in float32, and this one is too large for that")


def bias_sums_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """At their largest: in strips of 16 queries, with room for a last block that starts at the last strip."""
    *heads, queries, keys = shape
    return *heads, ceil_div(queries, 16) + 3, keys, 16


def mean_queries(problem: Problem) -> int:
    rows = problem.query.shape[1]
    return ceil_div(rows, problem.sequences) if problem.mask.packed else rows


def seen_by(problem: Problem) -> int:
    """The queries of one head that see a typical key."""
    return smallest(mean_queries(problem), problem.mask.left + problem.mask.right + 1)


def divide(
    problem: Problem,
    output_gradients: OutputGradients,
    gradients: Gradients,
    tile_keys: int,
    launch_tiles: Callable[[OutputGradients, Gradients, Division], None],
) -> None:
    """Gives `launch_tiles` a dO whose rows are aligned, and zeroes what it sums into, but for dQ and the bias."""
    batches, keys, groups, kv_heads, _ = problem.key.shape
    mask, seen = problem.mask, seen_by(problem)
    tiles = batches * groups * kv_heads * ceil_div(keys, tile_keys)
    shape = Workload(tiles, seen, problem.sharing, mask.banded, launch.multiprocessors(problem))
    step, splits = 1, 1
    if problem.sharing > 1 and not block_lists.varies_by_head(problem):  # a tile has one list
        step = later(head_step, shape)
    if most(seen) >= _FEWEST_SPLIT_QUERIES and not (mask.banded or mask.packed or params.features_of(problem).listed):
        splits = later(query_splits, shape, step)

    def divided(choice: tuple[int, bool]) -> None:
        step, is_split = choice
        shared_keys = is_split or mask.keys_overlap or step < problem.sharing or problem.sums_many_queries(step)
        aligned = output_gradients._replace(dout=_aligned(output_gradients.dout))
        sums = _zeroed_sums(problem, gradients, shared_keys)
        launch_tiles(aligned, sums, Division(step, splits if is_split else 1, shared_keys))
        if shared_keys:
            run(Tensor.copy_, gradients.dk, sums.dk)
            run(Tensor.copy_, gradients.dv, sums.dv)

    switch((step, later(bool, splits - 1)), divided)


def _aligned(dout: Tensor) -> Tensor:
    if params.has_aligned_rows(dout):
        return dout
    run(Tensor.copy_, copy := dout.new_empty(*dout.shape), dout)
    return copy


def _zeroed_sums(problem: Problem, gradients: Gradients, shared_keys: bool) -> Gradients:
    zeroed = [each for each in gradients.dcaptured if each is not None]
    if shared_keys:
        dk, dv = (each.new_empty(*each.shape, dtype=torch.float32) for each in (gradients.dk, gradients.dv))
        gradients = gradients._replace(dk=dk, dv=dv)
    if shared_keys or problem.mask.ragged_keys:  # no tile visits the rows outside every sequence
        zeroed += [gradients.dk, gradients.dv]
    if zeroed:
        run(foreach_zero_, tuple(zeroed))
    return gradients


@functools.lru_cache(maxsize=256)
def head_step(shape: Workload) -> int:
    """How many query heads one tile sums over. With fewer than share its keys, dK and dV are summed in memory."""
    tiles, seen, sharing, banded, multiprocessors = shape
    # Under a band the longest tile is twice the average, so it takes twice as many to even the blocks out.
    wanted = multiprocessors * (1.6 if banded else 0.8)
    # Tiles are also out of step there, and the queries of many heads overflow L2.
    most = HEADS_IN_STEP if banded and sharing * seen >= _WORTH_SUMMING_IN_MEMORY else sharing
    steps = (step for step in range(most, 0, -1) if sharing % step == 0 and tiles * sharing // step >= wanted)
    return next(steps, 1)


@functools.lru_cache(maxsize=256)
def query_splits(shape: Workload, head_step: int) -> int:
    """Among how many tiles the queries are split, so that the last wave of tiles fills the GPU."""
    tiles = shape.tiles * shape.sharing // head_step

    def cost(splits: int) -> float:
        """In queries of one tile. Summing dK and dV in memory takes three more launches, and passes over them."""
        summing = 512 + 256 * shape.tiles / shape.multiprocessors if splits > 1 or head_step < shape.sharing else 0
        return ceil_div(tiles * splits, shape.multiprocessors) * (head_step * shape.seen / splits + 192) + summing

    return min(range(1, min(2 * shape.seen // _FEWEST_SPLIT_QUERIES, MOST_SPLITS) + 1), key=cost, default=1)
