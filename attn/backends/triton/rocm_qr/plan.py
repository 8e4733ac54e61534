"""From a problem to the constants that the kernel is compiled for."""

import functools
from typing import NamedTuple

import triton.language as tl

from attn.backends.triton.common.amd import is_plain
from attn.backends.triton.common.launch import Tiles, launch_target, padded
from attn.backends.triton.rocm_qr.tables import tiles_for
from attn.core.arithmetic import ceil_div
from attn.core.problem import Problem

WIDEST_SLICE = 128


class QrPlan(NamedTuple):
    block_m: tl.constexpr
    block_n: tl.constexpr
    qk_slices: tl.constexpr
    qk_width: tl.constexpr
    v_slices: tl.constexpr
    v_width: tl.constexpr
    # Where one program's slices are not all of V, this many programs share a tile, and each computes the scores.
    parts: tl.constexpr
    amd: tl.constexpr
    long_sums: tl.constexpr
    # Off, each step loads its own K: the control for the test that finds the prefetch in the assembly.
    prefetch: tl.constexpr = tl.constexpr(True)


def plan_for(problem: Problem) -> tuple[QrPlan, Tiles]:
    head_dim, value_dim = problem.query.shape[-1], problem.value.shape[-1]
    target = launch_target(problem.query.device)
    tiles = tiles_for(target, max(head_dim, value_dim), is_plain(problem))
    return _plan(tiles, head_dim, value_dim, target.platform == "rocm", problem.sums_many_keys), tiles


def slicing(dims: int) -> tuple[int, int]:
    """How many slices hold `dims` dimensions, and how wide they are: 96 is 3 x 32, and 512 is 4 x 128."""
    whole = padded(dims)
    if whole >= WIDEST_SLICE and dims <= whole * 3 // 4:
        return 3, whole // 4
    return ceil_div(whole, WIDEST_SLICE), min(whole, WIDEST_SLICE)


@functools.cache
def _plan(tiles: Tiles, head_dim: int, value_dim: int, amd: bool, long_sums: bool) -> QrPlan:
    parts = ceil_div(value_dim, tiles.block_out)
    constants = tiles.block_m, tiles.block_n, *slicing(head_dim), *slicing(ceil_div(value_dim, parts)), parts, amd
    return QrPlan(*map(tl.constexpr, (*constants, long_sums)))
