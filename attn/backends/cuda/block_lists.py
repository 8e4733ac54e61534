"""Masks by blocks: the passes that turn one into a list of blocks for each tile, and what the kernels are told."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn.backends.base import Refusal
from attn.backends.cuda import launch, params
from attn.backends.cuda.variants import WARP_ROWS, Features, Variant
from attn.core.arithmetic import ceil_div
from attn.core.bound import most, smallest
from attn.core.bound_tensor import broadcast_strides
from attn.core.mask import RULE_BLOCK
from attn.core.problem import Problem

_WARPS = 4
_MOST_BLOCKS = 1 << 15  # that a list's items can number
_MOST_ITEMS = 1 << 31


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lister(Variant):
    FILE = "common/block_lists.cu"

    by_keys: bool  # the rows are keys, as in the backward pass
    rows: int  # of a tile
    columns: int  # of a block

    @property
    def threads(self) -> int:
        return 32 * _WARPS

    @property
    def shared_bytes(self) -> int:
        return 0


def refusals(problem: Problem, rows: int, columns: int) -> Iterator[Refusal]:
    """For tiles and blocks as small as these."""
    mask = problem.mask
    if not mask.by_blocks:
        return
    if mask.sparse_rows % WARP_ROWS or mask.sparse_columns % WARP_ROWS:
        yield Refusal(f"takes sparse blocks whose sides are multiples of {WARP_ROWS}")
    if any(0 in each.shape for each in _tensors_of(problem)):
        yield Refusal("takes no mask of no blocks")
    queries, keys = map(most, _lengths(problem))
    lists = math.prod(map(most, _varying(problem, _tensors_of(problem))))
    longest = _MOST_BLOCKS * columns
    items = max((a // rows + 2) * (b // columns + 2) for a, b in ((queries, keys), (keys, queries)))
    if max(queries, keys) > longest or lists * items > _MOST_ITEMS:
        yield Refusal(f"lists the blocks of up to {longest} rows, in 32-bit places, and this mask may have more")


def varies_by_head(problem: Problem) -> bool:
    tensors = [problem.mask.keep] if params.lists_keep(problem) else []
    return _varying(problem, [*tensors, *_tensors_of(problem)])[1:] != (1, 1)


def list_blocks(
    problem: Problem, reader: Variant, rows: int, columns: int, by_keys: bool
) -> tuple[params.Fields | None, ...]:
    """Launches the passes, and gives the `BlockMask` and its `BlockLists`."""
    features, mask = params.features_of(problem), problem.mask
    if not features.listed:
        return None, None
    listed = Features(rule=features.rule, sparse_grain=features.sparse_grain)
    variant = Lister(features=listed, capability=reader.capability, by_keys=by_keys, rows=rows, columns=columns)
    rule, sparse = _rule_by_groups(problem), mask.sparse_blocks
    if params.lists_keep(problem):
        rule, bitmaps = _keep_as_rule(problem, variant)
        first_bitmap, bitmap_stride = bitmaps.data_ptr(), RULE_BLOCK
    else:
        first_bitmap, bitmap_stride = params.address(mask.rule_bitmaps) + by_keys * 8 * RULE_BLOCK, 2 * RULE_BLOCK

    order = -1 if by_keys else 1
    all_rows, all_columns = _lengths(problem)[::order]
    sparse_rows, sparse_columns = (mask.sparse_rows or 1, mask.sparse_columns or 1)[::order]
    rule_view, sparse_view = (each and each.permute(0, 1, 2, *(3, 4)[::order]) for each in (rule, sparse))
    block_mask = {
        "rule": params.dense(rule_view),
        "sparse": params.dense(sparse_view),
        "bitmaps": first_bitmap,
        "bitmap_stride": bitmap_stride,
        "rows": all_rows,
        "columns": all_columns,
        "sparse_rows": params.divisor(sparse_rows),
        "sparse_columns": params.divisor(sparse_columns),
    }
    sequences, groups, heads = sizes = _varying(problem, [each for each in (rule, sparse) if each is not None])
    row_tiles, length = ceil_div(all_rows, rows), ceil_div(all_columns, columns) + 1
    jobs = _jobs(sizes, row_tiles)
    lists = {
        "items": problem.query.new_empty(jobs["count"] * length, dtype=torch.int32).data_ptr(),
        "sequence_stride": 0 if sequences == 1 else groups * heads * row_tiles * length,
        "head_stride": 0 if groups * heads == 1 else row_tiles * length,
        "row_tiles": row_tiles,
        "length": length,
    }
    _launch(variant, "attn_list_blocks", "Params", problem, {"mask": block_mask, "lists": lists, "jobs": jobs})
    return block_mask, lists


def _lengths(problem: Problem) -> tuple[int, int]:
    """The most queries and keys that a sequence can have."""
    mask, lengths = problem.mask, [problem.query.shape[1], problem.key_capacity]
    sparse_sides = mask.sparse_rows, mask.sparse_columns
    for blocks, sides in ((mask.rule_blocks, (RULE_BLOCK, RULE_BLOCK)), (mask.sparse_blocks, sparse_sides)):
        for dim, side in enumerate(sides):
            if blocks is not None and blocks.shape[dim - 2] != 1:
                lengths[dim] = smallest(lengths[dim], blocks.shape[dim - 2] * side)
    if mask.by_blocks:
        return smallest(lengths[0], mask.covered_queries), smallest(lengths[1], mask.covered_keys)
    return lengths[0], lengths[1]


def _tensors_of(problem: Problem) -> list[Tensor]:
    return [each for each in (_rule_by_groups(problem), problem.mask.sparse_blocks) if each is not None]


def _rule_by_groups(problem: Problem) -> Tensor | None:
    """With five dimensions, as the sparse blocks have."""
    if (blocks := problem.mask.rule_blocks) is None:
        return None
    (sequences, _, *sizes), (by_sequence, by_head, *strides) = blocks.shape, broadcast_strides(blocks)
    groups, heads = problem.query.shape[2:4]
    return blocks.as_strided((sequences, groups, heads, *sizes), (by_sequence, by_head * heads, by_head, *strides))


def _varying(problem: Problem, tensors: list[Any]) -> tuple[int, int, int]:
    """The sequences, groups and heads that have lists of their own."""
    by_sequence, *by_head = (any(broadcast_strides(each)[dim] for each in tensors) for dim in range(3))
    groups, heads = problem.query.shape[2:4] if any(by_head) else (1, 1)
    return problem.sequences if by_sequence else 1, groups, heads


def _keep_as_rule(problem: Problem, variant: Lister) -> tuple[Tensor, Tensor]:
    keep = problem.mask.keep
    assert keep is not None
    sizes, queries = _varying(problem, [keep]), 1 if params.is_by_key(keep) else problem.query.shape[1]
    squares = [ceil_div(length, RULE_BLOCK) for length in (queries, problem.key_capacity)]
    jobs = _jobs(sizes, math.prod(squares))
    blocks = keep.new_empty(*sizes, *squares, dtype=torch.int32)
    bitmaps = keep.new_empty(jobs["count"] + 2, RULE_BLOCK, dtype=torch.int64)
    fields = {
        "keep": params.dense(keep),
        "queries": queries,
        "keys": problem.key_capacity,
        "blocks": blocks.data_ptr(),
        "bitmaps": bitmaps.data_ptr(),
        "key_squares": params.divisor(squares[1]),
        "jobs": jobs,
    }
    _launch(variant, "attn_keep_to_bitmaps", "KeepParams", problem, fields)
    return blocks, bitmaps


def _jobs(sizes: tuple[int, int, int], per_head: int) -> params.Fields:
    divisors = {"per_head": per_head, "groups": sizes[1], "heads_per_group": sizes[2]}
    return {name: params.divisor(value) for name, value in divisors.items()} | {"count": math.prod(sizes) * per_head}


def _launch(variant: Lister, name: str, struct: str, problem: Problem, fields: params.Fields) -> None:
    blocks = ceil_div(fields["jobs"]["count"], _WARPS)
    launch.launch(variant, name, problem, blocks, variant.threads, 0, variant.struct(struct).pack(fields))
