"""A forward pass with too few queries to fill the GPU: into how many splits its keys go, and how they are combined."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from attn.backends.cuda import launch, params
from attn.backends.cuda.variants import MOST_SPLITS, Features, Variant
from attn.core.arithmetic import ceil_div
from attn.core.bound import later, most
from attn.core.problem import Outputs, Problem

_FEWEST_KEYS = 1024
_COMBINING_THREADS = 256


class Shape(NamedTuple):
    """What tiles and splits are chosen by. Lengths are those of a typical sequence."""

    queries: int
    keys: int
    heads: int  # over all sequences
    banded: bool
    multiprocessors: int


def shape_of(problem: Problem) -> Shape:
    (_, rows, groups, heads, _), mask = problem.query.shape, problem.mask
    queries = ceil_div(rows, problem.sequences) if mask.packed else rows
    keys = mask.max_k or (queries if mask.packed and not mask.paged else problem.key_capacity)
    return Shape(queries, keys, problem.sequences * groups * heads, mask.banded, launch.multiprocessors(problem))


def count(problem: Problem, outputs: Outputs, features: Features, shape: Shape, tile_queries: int) -> int:
    if most(shape.keys) < 2 * _FEWEST_KEYS or features.listed:
        return 1
    if problem.spare_queries or outputs.lse_residual is not None:
        return 1
    return later(_quickest, shape, tile_queries)


@functools.lru_cache(maxsize=256)
def _quickest(shape: Shape, tile_queries: int) -> int:
    tiles = ceil_div(shape.queries, tile_queries) * shape.heads
    if tiles > 2 * shape.multiprocessors or shape.keys < 4 * shape.queries:
        return 1

    def cost(splits: int) -> float:
        """In keys of one tile. Writing a split and combining it take as long as some hundreds."""
        waves = ceil_div(tiles * splits, shape.multiprocessors)
        return waves * (shape.keys / splits + (256 if splits == 1 else 768))

    return min(range(1, min(shape.keys // _FEWEST_KEYS, MOST_SPLITS) + 1), key=cost, default=1)


def combined(
    problem: Problem, outputs: Outputs, variant: Variant, splits: int, attend: Callable[[Outputs], None]
) -> None:
    """Has `attend` write each split's results side by side, and combines them into `outputs`."""
    batches, rows, groups, heads, value_dim = outputs.out.shape
    parts = outputs.out.new_empty(batches, groups, heads, rows, splits * value_dim, dtype=torch.float32)
    lses, residuals = (parts.new_empty(batches, groups, heads, rows, MOST_SPLITS) for _ in range(2))
    attend(Outputs(params.by_rows(parts), lses, residuals))
    all_rows = batches * groups * heads * rows
    fields = {
        "outputs": parts.data_ptr(),
        "lses": lses.data_ptr(),
        "residuals": residuals.data_ptr(),
        "out": params.strided(outputs.out),
        "lse": params.address(outputs.lse),
        "rows": params.divisor(rows),
        "heads": params.divisor(groups * heads),
        "heads_per_group": params.divisor(heads),
        "splits": splits,
        "all_rows": all_rows,
    }
    blocks = ceil_div(all_rows * (value_dim // 4), _COMBINING_THREADS)
    packed = variant.struct("CombineParams").pack(fields)
    launch.launch(variant, "attn_combine", problem, blocks, _COMBINING_THREADS, 0, packed)
