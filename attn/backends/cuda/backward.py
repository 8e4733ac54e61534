"""Launches the backward kernel, and the passes over rows that come before and after it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn.backends.base import Refusal
from attn.backends.cuda import backward_tiles, block_lists, launch, params, timeline
from attn.backends.cuda.backward_tiles import Backward, Workload
from attn.backends.cuda.variants import GROUP_ROWS, WARP_ROWS
from attn.core.arithmetic import ceil_div
from attn.core.bound import later, most, run, smallest, switch
from attn.core.mask import MAX_LENGTH
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem
from attn.core.torch_private import foreach_zero_

_ROW_THREADS = 128
_LARGEST_SUMMED_BIAS = 9 << 25


class Division(NamedTuple):
    """How the work on one run of keys is divided among tiles."""

    head_step: int  # the query heads that one tile sums over
    query_splits: int
    shared_keys: bool  # several tiles add to the same rows of dK and dV


def refusals(problem: Problem, gradients: Gradients, deterministic: bool) -> Iterator[Refusal]:
    mask, dbias = problem.mask, gradients.dbias
    learned = [each for each in gradients.dcaptured if each is not None]
    if deterministic and (learned or dbias is not None or mask.keys_overlap or params.features_of(problem).listed):
        yield Refusal("is not deterministic where it skips blocks, shares keys, or sums for a bias or score_mod")
    if learned and problem.query.shape[-1] + problem.value.shape[-1] > 256:
        yield Refusal("gives captured tensors their gradients at head dimensions up to 128")
    if any(math.prod(map(most, each.shape)) > 1 << 31 for each in learned):
        yield Refusal("numbers a captured tensor's elements in 32 bits, and this one may have more")
    if dbias is None or mask.bias is None:
        return
    if 1 in dbias.shape[3:] or params.is_by_key(mask.bias) or mask.packed or problem.softcap is not None:
        yield Refusal("gives the gradient only of a bias with rows and columns, unpacked and with no softcap")
    elif math.prod(_bias_sums_shape(tuple(map(most, dbias.shape)))) > _LARGEST_SUMMED_BIAS:
        yield Refusal("sums a bias's gradient in float32, and this one is too large for that")


def backward(
    problem: Problem, saved: Outputs, output_gradients: OutputGradients, gradients: Gradients, deterministic: bool
) -> None:
    batches, keys, groups, kv_heads, _ = problem.key.shape
    mask, features = problem.mask, params.features_of(problem)
    tile_keys = backward_tiles.choose(features, saved.out.dtype, False).tile_keys
    tiles = batches * groups * kv_heads * ceil_div(keys, tile_keys)
    seen = smallest(_mean_queries(problem), mask.left + mask.right + 1)
    shape = Workload(tiles, seen, problem.sharing, mask.banded, launch.multiprocessors(problem))
    head_step, splits = 1, 1
    if problem.sharing > 1 and not block_lists.varies_by_head(problem):  # a tile has one list
        head_step = later(backward_tiles.head_step, shape)
    if most(seen) >= backward_tiles.FEWEST_SPLIT_QUERIES and not (mask.banded or mask.packed or features.listed):
        splits = later(backward_tiles.query_splits, shape, head_step)

    def divided(choice: tuple[int, bool]) -> None:
        step, is_split = choice
        shared_keys = is_split or mask.keys_overlap or step < problem.sharing or problem.sums_many_queries(step)
        division = Division(step, splits if is_split else 1, shared_keys)
        _with_sums(problem, saved, output_gradients, gradients, division, deterministic)

    switch((head_step, later(bool, splits - 1)), divided)


def _mean_queries(problem: Problem) -> int:
    rows = problem.query.shape[1]
    return ceil_div(rows, problem.sequences) if problem.mask.packed else rows


def _with_sums(
    problem: Problem,
    saved: Outputs,
    output_gradients: OutputGradients,
    gradients: Gradients,
    division: Division,
    deterministic: bool,
) -> None:
    """Gives the kernels a dO that TMA can read, and zeroes what they sum into."""
    if not params.fits_tma(output_gradients.dout):
        dout = output_gradients.dout.new_empty(*output_gradients.dout.shape)
        run(Tensor.copy_, dout, output_gradients.dout)
        output_gradients = output_gradients._replace(dout=dout)
    zeroed, sums = [each for each in gradients.dcaptured if each is not None], gradients
    if division.shared_keys:
        dk, dv = (each.new_empty(*each.shape, dtype=torch.float32) for each in (gradients.dk, gradients.dv))
        sums = gradients._replace(dk=dk, dv=dv)
    if division.shared_keys or problem.mask.ragged_keys:  # no tile visits the rows outside every sequence
        zeroed += [sums.dk, sums.dv]
    if zeroed:
        run(foreach_zero_, tuple(zeroed))
    _launch(problem, saved, output_gradients, sums, division, deterministic)
    if division.shared_keys:
        run(Tensor.copy_, gradients.dk, sums.dk)
        run(Tensor.copy_, gradients.dv, sums.dv)


def _launch(
    problem: Problem,
    saved: Outputs,
    output_gradients: OutputGradients,
    gradients: Gradients,
    division: Division,
    deterministic: bool,
) -> None:
    query, key, value = problem[:3]
    batches, rows, groups, heads, head_dim = query.shape
    features, dbias, (head_step, splits, shared_keys) = params.features_of(problem), gradients.dbias, division
    # Taking turns costs more than the passes that it spares, unless there is only one tile to take them.
    ordered = deterministic or (most(problem.key_capacity) <= 2 * GROUP_ROWS and not features.listed)
    variant = backward_tiles.choose(features, saved.out.dtype, shared_keys, dbias is not None, ordered)
    variant = timeline.instrumented(variant)
    block_mask, lists = block_lists.list_blocks(problem, variant.tile_keys, variant.block_queries, by_keys=True)
    bias_sums = None if dbias is None else dbias.new_zeros(*_bias_sums_shape(dbias.shape), dtype=torch.float32)
    dq_sums, dq_semaphores = _query_scratch(problem, variant)
    row_blocks = ceil_div(rows, GROUP_ROWS)
    row_fields = {
        "out": params.strided(saved.out),
        "dout": params.strided(output_gradients.dout),
        "dq": params.strided(gradients.dq),
        "sums": dq_sums,
        "dlse": params.address(output_gradients.dlse),
        "delta": params.address(gradients.delta),
        "row_blocks": params.divisor(row_blocks),
        "heads": params.divisor(groups * heads),
        "heads_per_group": params.divisor(heads),
        "scale": problem.scale,
        "has_empty_rows": _may_have_empty_rows(problem),
        "semaphores": dq_semaphores,
    }
    streamed_bytes = _mean_queries(problem) * (head_step * (6 * head_dim + 2 * value.shape[-1]))
    takes_turns = ordered and (most(problem.key_capacity) > variant.tile_keys or (deterministic and shared_keys))
    counters = launch.tile_counters(problem, always=features.listed or takes_turns)
    schedule = params.schedule(problem, counters, head_step, streamed_bytes, lists, splits)
    if takes_turns:
        seen = smallest(_mean_queries(problem), problem.mask.left + problem.mask.right + 1)
        lengths = _mean_queries(problem), seen, head_step, variant.block_queries, launch.multiprocessors(problem)
        schedule["section"] = later(backward_tiles.heads_abreast, problem.mask.banded, *lengths)
    fields = {
        "q": params.operand(query, variant.block_queries),
        "k": params.operand(key, variant.block_keys),
        "v": params.operand(value, variant.block_keys),
        "dout": params.operand(output_gradients.dout, variant.block_queries),
        "bias": params.bias_operand(problem, features, variant.block_queries),
        "mask": params.mask(problem),
        "block_mask": block_mask,
        "schedule": schedule,
        "scoring": params.scoring(problem, gradients.dcaptured),
        "dq": params.strided(gradients.dq),
        "dk": params.strided(gradients.dk),
        "dv": params.strided(gradients.dv),
        "dq_sums": dq_sums,
        "dq_semaphores": dq_semaphores,
        "dkv_semaphores": _key_semaphores(problem) if deterministic and shared_keys else None,
        "split_queries": MAX_LENGTH if splits == 1 else ceil_div(rows, splits * 2 * GROUP_ROWS) * 2 * GROUP_ROWS,
        "dbias": None if bias_sums is None else _bias_sums(bias_sums),
        "lse": params.address(saved.lse),
        "lse_residual": params.address(saved.lse_residual),
        "delta": params.address(gradients.delta),
        "timeline": params.address(timeline.marks),
    }
    row_params = variant.struct("RowParams").pack(row_fields)
    row_pass = problem, row_blocks * (batches * groups * heads), _ROW_THREADS, 0, row_params
    tiles = problem.sequences * (groups * heads // head_step) * ceil_div(key.shape[1], variant.tile_keys) * splits
    launch.launch(variant, "attn_backward_start", *row_pass)
    launch.launch_persistent(variant, "attn_backward", problem, tiles, fields)
    if not ordered:
        launch.launch(variant, "attn_backward_finish", *row_pass)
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
    all_heads, per_head = batches * groups * heads, _semaphores_per_head(problem, rows) if variant.ordered else 0
    is_summed = not variant.ordered or most(problem.key_capacity) > variant.tile_keys
    sums_bytes = all_heads * rows * (4 * variant.summed_columns if is_summed else 0)
    start = problem.query.new_empty((sums_bytes + 8 * all_heads * per_head) // problem.query.itemsize).data_ptr()
    return {"data": start, "rows": rows}, {"data": start + sums_bytes, "per_head": per_head}


def _key_semaphores(problem: Problem) -> params.Fields:
    batches, keys, groups, kv_heads, _ = problem.key.shape
    per_head = _semaphores_per_head(problem, keys)
    zeros = problem.key.new_zeros(batches * groups * kv_heads * per_head, dtype=torch.int64)
    return {"data": zeros.data_ptr(), "per_head": per_head}


def _bias_sums_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """In strips of 16 queries, with room for a last block that starts at the last strip."""
    *heads, queries, keys = shape
    return *heads, ceil_div(queries, 16) + 3, keys, 16


def _bias_sums(sums: Tensor) -> params.Fields:
    return {"heads": params.strided(sums.permute(0, 4, 1, 2, 3, 5)), "keys": sums.shape[4]}


def _finish_bias(problem: Problem, variant: Backward, sums: Tensor, dbias: Tensor) -> None:
    jobs = math.prod(sums.shape[:5])
    sizes = {"jobs": jobs, "queries": dbias.shape[3], "keys": dbias.shape[4], "strips": sums.shape[3]}
    packed = variant.struct("BiasParams").pack({"sums": sums.data_ptr(), "dbias": dbias.data_ptr(), **sizes})
    launch.launch(variant, "attn_backward_bias", problem, ceil_div(jobs, _ROW_THREADS), _ROW_THREADS, 0, packed)
