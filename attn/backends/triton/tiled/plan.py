"""From a problem to the constants that a kernel is compiled for."""

import functools
from typing import NamedTuple

import triton.language as tl

from attn.backends.triton.common.amd import is_plain
from attn.backends.triton.common.launch import Tiles, launch_target, padded
from attn.backends.triton.common.score_mod import gathered_bytes
from attn.backends.triton.tiled.amd_tables import amd_tiles_for
from attn.backends.triton.tiled.tables import Kernel, no_larger_than, precision_for, tiles_for
from attn.core.arithmetic import ceil_div
from attn.core.bound_tensor import broadcast_strides
from attn.core.mask import MAX_LENGTH
from attn.core.problem import Problem
from attn.core.quantized import features_in


class TiledPlan(NamedTuple):
    block_m: tl.constexpr
    block_n: tl.constexpr
    # A program holds this many dimensions of Q and K, and of V and the output.
    block_qk: tl.constexpr
    block_v: tl.constexpr
    # Where that is not all of its result, this many programs share a tile, and each computes the scores.
    parts: tl.constexpr
    block_sum: tl.constexpr
    precision: tl.constexpr
    long_sums: tl.constexpr


def plan_for(kernel: Kernel, problem: Problem) -> tuple[TiledPlan, Tiles]:
    query = problem.query
    head_dim, value_dim = query.shape[-1], features_in(problem.value)
    target = launch_target(query.device)
    width = padded(max(head_dim, value_dim))
    if target.platform == "rocm" and kernel != "tangent":
        tiles = amd_tiles_for(kernel, target, query.itemsize, width, is_plain(problem))
    else:
        tiles = tiles_for(kernel, target, query.itemsize, width, _dense_bytes(kernel, problem))
        tiles = no_larger_than(tiles, kernel, *_useful_sizes(problem))
    if kernel == "dkv":
        long_sums = problem.sums_many_queries(problem.sharing)
    else:  # An invariant sequence's bits must not change with the size of its cache.
        long_sums = kernel != "dbias" and (problem.sums_many_keys or problem.batch_invariant)
    return _plan(kernel, tiles, head_dim, value_dim, precision_for(query.dtype, target, width), long_sums), tiles


def _dense_bytes(kernel: Kernel, problem: Problem) -> int:
    """That are loaded for each score. A score function counts for one at least, since it needs the registers."""
    terms = problem.mask.dense_terms
    if kernel != "tangent":  # which loads a bias's tangent as a tile, even if the bias is one row
        terms = [dense for dense in terms if broadcast_strides(dense)[3] != 0]
    return max(
        sum(dense.itemsize for dense in terms) + gathered_bytes(problem.score_mod), problem.score_mod is not None
    )


def _useful_sizes(problem: Problem) -> tuple[int, int]:
    """The queries and keys past which a tile would mostly hold what is hidden, or absent."""
    mask = problem.mask
    if mask.sparse_blocks is not None:
        return mask.sparse_rows, mask.sparse_columns
    if mask.bias is not None and not problem.batch_invariant and problem.longest_queries == problem.longest_keys == 64:
        return 64, 64  # the windows of a vision model
    return MAX_LENGTH, MAX_LENGTH


@functools.cache
def _plan(kernel: Kernel, tiles: Tiles, head_dim: int, value_dim: int, precision: str, long_sums: bool) -> TiledPlan:
    if kernel == "tangent":  # which shares out its result in the same way
        kernel = "output"
    if kernel != "output" and not tiles.block_sum and tiles.block_out < max(head_dim, value_dim):
        raise ValueError(
            f"the {kernel} kernel would compute its scores from {tiles.block_out} of {max(head_dim, value_dim)} "
            f"dimensions: give {tiles} a block_sum"
        )
    result_dim = {"output": value_dim, "dq": head_dim, "dkv": max(head_dim, value_dim), "dbias": 1}[kernel]
    parts = ceil_div(result_dim, tiles.block_out)
    block_qk = padded(head_dim) if kernel == "output" else min(padded(head_dim), tiles.block_out)
    block_v = min(padded(value_dim), tiles.block_out)
    constants = tiles.block_m, tiles.block_n, block_qk, block_v, parts, tiles.block_sum, precision, long_sums
    return TiledPlan(*map(tl.constexpr, constants))
