"""From a problem to the constants that the kernels are compiled for. No tile has been timed."""

from typing import NamedTuple

import triton.language as tl

from attn.backends.triton.common.amd import family_of, mfma_options
from attn.backends.triton.common.launch import Tiles, dot_precision, launch_target, padded
from attn.core.bound import most
from attn.core.problem import Problem
from attn.core.quantized import features_in
from attn.core.target import Target

KB = 1024
LEAST_TILE, MOST_TILE = 16, 64  # heads or keys
# Features. A thread that loads a wider slice has pieces of more keys, and spills their addresses.
SLICE = tl.constexpr(128)


class TileBudget(NamedTuple):
    results: int  # heads of a tile times the dimensions that it accumulates
    step_bytes: int  # of K and V that a program gathers in a step
    buffers: int  # such steps in shared memory


HOPPER = TileBudget(64 * 512, 36 * KB, 3)  # steps of 64 MLA keys would spill
NVIDIA = TileBudget(16 * 576, 18 * KB, 2)  # for 100 KB of shared memory
SMALL = TileBudget(16 * 576, 18 * KB, 1)  # for 64 KB, and for float32 anywhere


class TopKPlan(NamedTuple):
    heads: tl.constexpr  # that share a KV head and a list. They fill one tile or several.
    block_m: tl.constexpr
    block_n: tl.constexpr
    block_k: tl.constexpr  # features, in slices of SLICE and a last one that is a power of two
    block_v: tl.constexpr
    block_sum: tl.constexpr  # as in `Tiles`
    value_in_key: tl.constexpr  # V is K's first slices, which are loaded once
    precision: tl.constexpr
    long_sums: tl.constexpr
    stages: tl.constexpr


def plan_for(problem: Problem, backward: bool) -> tuple[TopKPlan, Tiles]:
    query, indices = problem.query, problem.mask.indices
    assert indices is not None
    target, heads = launch_target(query.device), problem.sharing_a_list
    budget = SMALL if query.itemsize > 2 else _budget(target)
    key_dim, value_dim = query.shape[-1], features_in(problem.value)
    block_k, block_v = _in_slices(key_dim), _in_slices(value_dim)
    whole_slices = value_dim == key_dim or (value_dim < key_dim and value_dim % SLICE.value == 0)
    value_in_key = problem.value_in_key and whole_slices and not problem.quantized

    held = block_k + (0 if value_in_key else block_v)
    width = max(block_v, block_k if backward else block_k // 2)  # the forward pass holds Q in 16 bits
    block_m = min(padded(heads), _tile(budget.results // width))
    block_n = _tile(budget.step_bytes // (held * query.itemsize))
    fits = block_n * held * query.itemsize <= budget.step_bytes
    block_sum = min(padded(block_k), 128 // query.itemsize) if backward or not fits else 0
    # Triton shares the stages among the loads that wait for each other: the list, the page table, and the keys.
    stages = 1 if block_sum else 1 + (budget.buffers - 1) * (3 if problem.mask.paged else 2)
    long_sums = problem.batch_invariant or most(indices.shape[-1]) > problem.long_sum

    constants = heads, block_m, block_n, block_k, block_v, block_sum, value_in_key
    plan = TopKPlan(*map(tl.constexpr, (*constants, dot_precision(query.dtype, target), long_sums, stages)))
    options = mfma_options() if target.platform == "rocm" and family_of(target).startswith("gfx9") else ()
    return plan, Tiles(block_m, block_n, 8 if block_m * width > 64 * 128 else 4, budget.buffers, options=options)


def _budget(target: Target) -> TileBudget:
    return HOPPER if target.arch == "sm_90" else NVIDIA if target.platform == "cuda" else SMALL


def _in_slices(features: int) -> int:
    whole = (features - 1) // SLICE.value * SLICE.value
    return whole + padded(features - whole)


def _tile(room: int) -> int:
    return 1 << min(max(room, LEAST_TILE), MOST_TILE).bit_length() - 1
