"""Launches Hopper's backward kernel."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attn.backends.base import Refusal
from attn.backends.cuda import backward_tiles, block_lists, division, launch, params, row_passes, timeline, turns
from attn.backends.cuda.backward_tiles import Backward
from attn.backends.cuda.division import Division
from attn.backends.cuda.variants import WARP_ROWS
from attn.core.arithmetic import ceil_div
from attn.core.bound import later, most
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem

_BIAS_THREADS = 128


def refusals(problem: Problem, gradients: Gradients, deterministic: bool) -> Iterator[Refusal]:
    learns = any(each is not None for each in gradients.dcaptured)
    unordered = learns or gradients.dbias is not None or problem.mask.keys_overlap
    if deterministic and (unordered or params.features_of(problem).listed):
        yield Refusal("is not deterministic where it skips blocks, shares keys, or sums for a bias or score_mod")
    if learns and problem.query.shape[-1] + problem.value.shape[-1] > 256:
        yield Refusal("gives captured tensors their gradients at head dimensions up to 128")
    yield from division.refusals(problem, gradients)


def backward(
    problem: Problem, saved: Outputs, output_gradients: OutputGradients, gradients: Gradients, deterministic: bool
) -> None:
    tiles = backward_tiles.choose(params.features_of(problem), saved.out.dtype, False)
    launch_tiles = functools.partial(_launch, problem, saved, deterministic, tiles)
    division.divide(problem, output_gradients, gradients, tiles.tile_keys, launch_tiles)


def _launch(
    problem: Problem,
    saved: Outputs,
    deterministic: bool,
    tiles: Backward,
    output_gradients: OutputGradients,
    gradients: Gradients,
    divided: Division,
) -> None:
    query, key, value = problem[:3]
    features, dbias, (head_step, splits, shared_keys) = tiles.features, gradients.dbias, divided
    ordered, rounds = turns.choose(problem, tiles, head_step, deterministic)
    variant = backward_tiles.choose(features, saved.out.dtype, shared_keys, dbias is not None, ordered, rounds)
    variant = timeline.instrumented(variant)
    block_mask, lists = block_lists.list_blocks(problem, variant, variant.tile_keys, variant.block_queries, True)
    bias_sums = None if dbias is None else dbias.new_zeros(*division.bias_sums_shape(dbias.shape), dtype=torch.float32)
    dq_sums, dq_semaphores = _query_scratch(problem, variant)
    streamed_bytes = divided.streamed_bytes(problem)
    takes_turns = ordered and (most(problem.key_capacity) > variant.tile_keys or (deterministic and shared_keys))
    counters = launch.tile_counters(problem, always=features.listed or takes_turns)
    schedule = params.schedule(problem, counters, head_step, streamed_bytes, lists, splits, variant.cluster_size)
    fields = {
        "q": params.operand(query, variant.block_queries),
        "k": params.operand(key, variant.block_keys),
        "v": params.operand(value, variant.block_keys),
        "dout": params.operand(output_gradients.dout, variant.block_queries),
        "bias": params.bias_operand(problem, features, variant.block_queries),
        "block_mask": block_mask,
        "schedule": schedule | turns.order(problem, variant, head_step) if takes_turns else schedule,
        "dq": params.strided(gradients.dq),
        "dk": params.operand(gradients.dk, 0 if shared_keys else variant.block_queries),
        "dv": params.operand(gradients.dv, 0 if shared_keys else variant.block_queries),
        "dq_sums": dq_sums,
        "dq_semaphores": dq_semaphores,
        "dkv_semaphores": _key_semaphores(problem) if deterministic and shared_keys else None,
        "split_queries": divided.split_queries(problem),
        "dbias": None if bias_sums is None else _bias_sums(bias_sums),
        "timeline": params.address(timeline.marks),
        **params.backward(problem, saved, gradients),
    }
    of_rows = {"sums": dq_sums, "semaphores": dq_semaphores, "has_empty_rows": _may_have_empty_rows(problem)}
    row_pass = row_passes.launcher(variant, problem, saved, output_gradients, gradients, **of_rows)
    row_pass("attn_backward_start")
    launch.launch_persistent(variant, "attn_backward", problem, divided.tiles(problem, variant.tile_keys), fields)
    if not rounds:
        row_pass("attn_backward_finish")
    if dbias is not None and bias_sums is not None:
        _finish_bias(problem, variant, bias_sums, dbias)


def _may_have_empty_rows(problem: Problem) -> bool:
    mask = problem.mask
    if mask.places_rows or mask.offsets is not None:
        return True
    lengths = problem.query.shape[1], problem.key_capacity
    return mask.banded and later(_band_misses_a_row, *lengths, mask.left, mask.right, mask.bottom_right, mask.offset)


def _band_misses_a_row(queries: int, keys: int, left: int, right: int, bottom_right: bool, offset: int) -> bool:
    offset += keys - queries if bottom_right else 0
    return offset + right < 0 or queries - 1 + offset - left >= keys or left + right < 0


def _semaphores_per_head(problem: Problem, rows: int) -> int:
    return rows // WARP_ROWS + (problem.sequences + 1 if problem.mask.packed else 1)


def _query_scratch(problem: Problem, variant: Backward) -> tuple[params.Fields, params.Fields]:
    """dQ's sums and their semaphores, in one allocation. One tile of keys leaves nothing to sum."""
    batches, rows, groups, heads, _ = problem.query.shape
    if variant.rounds and most(problem.key_capacity) <= variant.tile_keys:
        return {"rows": rows}, {}
    all_heads, per_head = batches * groups * heads, _semaphores_per_head(problem, rows) if variant.ordered else 0
    sums_bytes = all_heads * rows * (4 * variant.summed_columns)
    start = problem.query.new_empty((sums_bytes + 8 * all_heads * per_head) // problem.query.itemsize).data_ptr()
    return {"data": start, "rows": rows}, {"data": start + sums_bytes, "per_head": per_head}


def _key_semaphores(problem: Problem) -> params.Fields:
    batches, keys, groups, kv_heads, _ = problem.key.shape
    per_head = _semaphores_per_head(problem, keys)
    zeros = problem.key.new_zeros(batches * groups * kv_heads * per_head, dtype=torch.int64)
    return {"data": zeros.data_ptr(), "per_head": per_head}


def _bias_sums(sums: Tensor) -> params.Fields:
    return {"heads": params.strided(sums.permute(0, 4, 1, 2, 3, 5)), "keys": sums.shape[4]}


def _finish_bias(problem: Problem, variant: Backward, sums: Tensor, dbias: Tensor) -> None:
    jobs = math.prod(sums.shape[:5])
    sizes = {"jobs": jobs, "queries": dbias.shape[3], "keys": dbias.shape[4], "strips": sums.shape[3]}
    packed = variant.struct("BiasParams").pack({"sums": sums.data_ptr(), "dbias": dbias.data_ptr(), **sizes})
    launch.launch(variant, "attn_backward_bias", problem, ceil_div(jobs, _BIAS_THREADS), _BIAS_THREADS, 0, packed)
