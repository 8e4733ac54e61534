"""Launches the forward kernel."""

import functools

from attn.backends.cuda import block_lists, key_splits, launch, params
from attn.backends.cuda.sm80 import forward_tiles
from attn.backends.cuda.sm80.forward_tiles import MmaForward
from attn.core.arithmetic import ceil_div
from attn.core.bound import later, switch
from attn.core.problem import Outputs, Problem


def forward(problem: Problem, outputs: Outputs, capability: int) -> None:
    features = params.features_of(problem)
    outline = forward_tiles.MmaOutline(
        outputs.out.dtype, problem.sinks is not None, problem.mask.paged, problem.sums_many_keys
    )
    few = min(problem.longest_queries, problem.likely_queries) <= forward_tiles.FEW_QUERIES
    variant = forward_tiles.choose(features, capability, outline, problem.sharing if few else None)
    shape = key_splits.shape_of(problem)
    blocks = shape.multiprocessors * variant.resident_blocks
    shape = shape._replace(heads=shape.heads // variant.heads, multiprocessors=blocks)
    splits = key_splits.count(problem, outputs, features, shape, variant.block_queries)

    def branch(is_split: bool) -> None:
        if not is_split:
            return _launch(problem, variant, 1, outputs)
        split = forward_tiles.with_splits(variant)
        key_splits.combined(problem, outputs, split, splits, functools.partial(_launch, problem, split, splits))

    switch(later(bool, splits - 1), branch)


def _launch(problem: Problem, variant: MmaForward, splits: int, outputs: Outputs) -> None:
    query, key, value, mask = problem[:4]
    batches, rows, groups, heads, head_dim = query.shape
    streamed_bytes = key_splits.shape_of(problem).keys * (2 * (head_dim + value.shape[-1]) * variant.heads)
    block_mask, lists = block_lists.list_blocks(problem, variant, variant.block_queries, variant.block_keys, False)
    counters = launch.tile_counters(problem, variant.features.listed)
    tensors = {"q": query, "k": key, "v": value, "out": outputs.out}
    fields = {
        **{name: params.strided(tensor) for name, tensor in tensors.items()},
        "bias": params.tiled_bias(problem, variant.features),
        "block_mask": block_mask,
        "schedule": params.schedule(problem, counters, variant.heads, streamed_bytes // problem.sharing, lists, splits),
        **params.forward(problem, outputs),
    }
    row_blocks = ceil_div(rows, variant.block_queries) + (problem.sequences if mask.packed else 0)
    tiles = row_blocks * (batches * groups * heads // variant.heads) * splits
    launch.launch_persistent(variant, "attn_forward", problem, tiles, fields)
