"""Launches Hopper's forward kernel."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attn.backends.base import Refusal
from attn.backends.cuda import block_lists, forward_tiles, key_copies, key_splits, launch, params, timeline
from attn.backends.cuda.codings import codings
from attn.backends.cuda.forward_tiles import WIDEST, Forward, half_of
from attn.backends.cuda.variants import GROUP_ROWS, WARP_ROWS
from attn.core.arithmetic import ceil_div
from attn.core.bound import later, most, switch
from attn.core.problem import Outputs, Problem

_MANY_HEADS = 4096  # in a whole batch


def gathers(problem: Problem) -> bool:
    """Whether TMA cannot bring K and V, so that warps must."""
    mask = problem.mask
    return problem.quantized or mask.page_size % 16 != 0 or (mask.paged and mask.k_starts is not None)


def gathering_refusals(problem: Problem) -> Iterator[Refusal]:
    widths = problem.key.shape[-1], problem.value.shape[-1]
    if any(each is None or each.format is torch.uint8 for each in codings(problem)):
        yield Refusal("reads only 8-bit codes with no shift, and one scale for a key or for a head")
    elif max(widths) > WIDEST or (problem.quantized and any(width % 16 for width in widths)):
        yield Refusal(f"gathers heads up to {WIDEST} wide, in multiples of 16 if they are codes")


def forward(problem: Problem, outputs: Outputs) -> None:
    """Wide values beside narrow keys go a half at a time, each with the scores computed anew."""
    width = problem.value.shape[-1]
    step = half_of(width) if problem.query.shape[-1] <= WIDEST < width else width
    for first in range(0, width, step):
        value, out = (tensor.narrow(4, first, min(step, width - first)) for tensor in (problem.value, outputs.out))
        part = problem._replace(value=value)
        features, shape = params.features_of(part), key_splits.shape_of(part)
        # A third group would leave the gathering warps too few registers.
        groups = 2 if gathers(part) else forward_tiles.groups_for(features, shape)
        splits = 1
        if features.head_dim <= WIDEST:
            splits = key_splits.count(part, outputs, features, shape, groups * GROUP_ROWS)
        branch = functools.partial(_branch, part, outputs._replace(out=out), splits)
        switch((groups, later(bool, splits - 1), gathers(part) and key_copies.pays(part, shape)), branch)


def _branch(problem: Problem, outputs: Outputs, splits: int, choice: tuple[int, bool, bool]) -> None:
    warpgroups, is_split, may_copy = choice
    outline = outputs.out.dtype, problem.sinks is not None, problem.mask.page_size, problem.sums_many_keys
    gathered = tuple(filter(None, codings(problem))) if gathers(problem) else ()
    few_keys = _has_few_keys(problem)
    variant = forward_tiles.choose(params.features_of(problem), warpgroups, *outline, gathered, few_keys)
    if not is_split:
        variant = dataclasses.replace(variant, copied=may_copy)
        return _launch(problem, timeline.instrumented(variant), 1, outputs)
    variant = forward_tiles.with_splits(variant)
    key_splits.combined(problem, outputs, variant, splits, functools.partial(_launch, problem, variant, splits))


def _has_few_keys(problem: Problem) -> bool:
    """As in window attention. A small batch gains too little to be worth compiling for."""
    heads = math.prod(map(most, (problem.query.shape[0], *problem.query.shape[2:4])))
    is_served = problem.mask.cached or problem.mask.packed or problem.batch_invariant
    return most(problem.key_capacity) <= 64 and heads >= _MANY_HEADS and not is_served


def _launch(problem: Problem, variant: Forward, splits: int, outputs: Outputs) -> None:
    query, key, value, mask = problem[:4]
    batches, rows, groups, heads, head_dim = query.shape
    features = params.features_of(problem)
    if variant.copied:
        key, value = key_copies.copies(problem, variant)
    kv_rows = 0 if variant.gathered else variant.page_run or variant.block_keys
    box_rows = {"q": GROUP_ROWS, "k": kv_rows, "v": kv_rows, "out": WARP_ROWS if variant.staging_columns else 0}
    operands = query, key, value, outputs.out
    ranks = [
        {name: params.operand(tensor, box) for (name, box), tensor in zip(box_rows.items(), own, strict=True)}
        for own in (_halves(*operands) if variant.clustered else [operands])
    ]
    copies = 2 if mask.banded else 1  # tiles that are out of step keep K and V in both halves of L2
    streamed_bytes = key_splits.shape_of(problem).keys * (2 * copies * (head_dim + value.shape[-1])) // problem.sharing
    block_mask, lists = block_lists.list_blocks(problem, variant, variant.block_queries, variant.block_keys, False)
    fields = {
        "ranks": ranks,
        "bias": params.bias_operand(problem, features, variant.block_queries),
        "block_mask": block_mask,
        "schedule": params.schedule(
            problem, launch.tile_counters(problem, features.listed), 1, streamed_bytes, lists, splits
        ),
        **params.forward(problem, outputs),
        "timeline": params.address(timeline.marks),
        "one": 1,
        "k_scales": params.scales(problem.key_coefficients),
        "v_scales": params.scales(problem.value_coefficients),
    }
    row_blocks = ceil_div(rows, variant.block_queries)
    tiles = (row_blocks + problem.sequences if mask.packed else row_blocks) * (batches * groups * heads) * splits
    launch.launch_persistent(variant, "attn_forward", problem, tiles, fields)


def _halves(query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> list[tuple[Tensor, ...]]:
    """TMA makes up a narrower half of Q and K with zeros. The output's halves overlap instead, and agree there."""
    head_dim, value_dim = query.shape[-1], value.shape[-1]
    dims, values = half_of(head_dim), half_of(value_dim)
    return [
        (query.narrow(4, *own), key.narrow(4, *own), value.narrow(4, first, values), out.narrow(4, first, values))
        for own, first in (((0, dims), 0), ((dims, head_dim - dims), value_dim - values))
    ]
