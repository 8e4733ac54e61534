"""Launches the backward kernel, between the pass that prepares its rows and the one that finishes dQ."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attn.backends.base import Refusal
from attn.backends.cuda import backward_tiles, block_lists, launch, params, timeline
from attn.backends.cuda.variants import GROUP_ROWS
from attn.core.arithmetic import ceil_div
from attn.core.bound import later, most, run, smallest, switch
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem
from attn.core.torch_private import foreach_zero_

_ROW_THREADS = 128
_LARGEST_SUMMED_BIAS = 1 << 28
_WORTH_SUMMING_IN_MEMORY = 16384  # query rows for each key, from which that costs under 5%


def refusals(problem: Problem, gradients: Gradients) -> Iterator[Refusal]:
    learned = [each for each in gradients.dcaptured if each is not None]
    if learned and problem.query.shape[-1] + problem.value.shape[-1] > 256:
        yield Refusal("gives captured tensors their gradients at head dimensions up to 128")
    if any(math.prod(map(most, each.shape)) > 1 << 31 for each in learned):
        yield Refusal("numbers a captured tensor's elements in 32 bits, and this one may have more")
    if (dbias := gradients.dbias) is None:
        return
    if (
        1 in dbias.shape[3:]
        or params.is_by_key(problem.mask.bias)
        or problem.mask.packed
        or problem.softcap is not None
    ):
        yield Refusal("gives the gradient only of a bias with rows and columns, unpacked and with no softcap")
    elif math.prod(map(most, dbias.shape)) > _LARGEST_SUMMED_BIAS:
        yield Refusal("sums a bias's gradient in float32, and this one is too large for that")


def backward(problem: Problem, saved: Outputs, output_gradients: OutputGradients, gradients: Gradients) -> None:
    batches, keys, groups, kv_heads, _ = problem.key.shape
    mask, head_step = problem.mask, 1
    if problem.sharing > 1 and not block_lists.varies_by_head(problem):  # a tile has one list
        tiles = batches * groups * kv_heads * ceil_div(keys, 2 * GROUP_ROWS)
        seen = smallest(_mean_queries(problem), mask.left + mask.right + 1)
        head_step = later(_head_step, problem.sharing, tiles, seen, mask.banded, launch.multiprocessors(problem))
    switch(head_step, functools.partial(_with_sums, problem, saved, output_gradients, gradients))


def _mean_queries(problem: Problem) -> int:
    rows = problem.query.shape[1]
    return ceil_div(rows, problem.sequences) if problem.mask.packed else rows


def _head_step(sharing: int, tiles: int, seen: int, banded: bool, multiprocessors: int) -> int:
    """How many query heads one tile sums over. With fewer than share its keys, dK and dV are summed in memory."""
    # Under a band the longest tile is twice the average, so it takes twice as many to even the blocks out.
    wanted = multiprocessors * (1.6 if banded else 0.8)
    # Tiles are also out of step there, and the queries of many heads overflow L2.
    most = params.HEADS_IN_STEP if banded and sharing * seen >= _WORTH_SUMMING_IN_MEMORY else sharing
    steps = (step for step in range(most, 0, -1) if sharing % step == 0 and tiles * sharing // step >= wanted)
    return next(steps, 1)


def _with_sums(
    problem: Problem, saved: Outputs, output_gradients: OutputGradients, gradients: Gradients, head_step: int
) -> None:
    """Gives the kernels a dO that TMA can read, and dK and dV to sum into if several tiles add to their rows."""
    if not params.fits_tma(output_gradients.dout):
        dout = output_gradients.dout.new_empty(*output_gradients.dout.shape)
        run(Tensor.copy_, dout, output_gradients.dout)
        output_gradients = output_gradients._replace(dout=dout)
    if problem.mask.keys_overlap or head_step < problem.sharing or problem.sums_many_queries(head_step):
        dk, dv = (each.new_zeros(*each.shape, dtype=torch.float32) for each in (gradients.dk, gradients.dv))
        _launch(problem, saved, output_gradients, gradients._replace(dk=dk, dv=dv), head_step, shared_keys=True)
        run(Tensor.copy_, gradients.dk, dk)
        run(Tensor.copy_, gradients.dv, dv)
        return
    if problem.mask.ragged_keys:  # no tile visits the rows outside every sequence
        run(foreach_zero_, (gradients.dk, gradients.dv))
    _launch(problem, saved, output_gradients, gradients, head_step, shared_keys=False)


def _launch(
    problem: Problem,
    saved: Outputs,
    output_gradients: OutputGradients,
    gradients: Gradients,
    head_step: int,
    shared_keys: bool,
) -> None:
    query, key, value = problem[:3]
    batches, rows, groups, heads, head_dim = query.shape
    features, dbias = params.features_of(problem), gradients.dbias
    variant = timeline.instrumented(backward_tiles.choose(features, saved.out.dtype, shared_keys, dbias is not None))
    block_mask, lists = block_lists.list_blocks(problem, variant.tile_keys, variant.block_queries, by_keys=True)
    bias_sums = None if dbias is None else dbias.new_zeros(*_bias_sums_shape(dbias), dtype=torch.float32)
    if learned := tuple(each for each in gradients.dcaptured if each is not None):
        run(foreach_zero_, learned)
    dq_sums = query.new_empty(math.prod(query.shape[:4]) * variant.summed_columns, dtype=torch.float32)
    sums, row_blocks = {"data": dq_sums.data_ptr(), "rows": rows}, ceil_div(rows, GROUP_ROWS)
    row_fields = {
        "out": params.strided(saved.out),
        "dout": params.strided(output_gradients.dout),
        "dq": params.strided(gradients.dq),
        "sums": sums,
        "dlse": params.address(output_gradients.dlse),
        "delta": params.address(gradients.delta),
        "row_blocks": params.divisor(row_blocks),
        "heads": params.divisor(groups * heads),
        "heads_per_group": params.divisor(heads),
        "scale": problem.scale,
    }
    streamed_bytes = _mean_queries(problem) * (head_step * (6 * head_dim + 2 * value.shape[-1]))
    counters = launch.tile_counters(problem, features.listed)
    fields = {
        "q": params.operand(query, variant.block_queries),
        "k": params.operand(key, variant.block_keys),
        "v": params.operand(value, variant.block_keys),
        "dout": params.operand(output_gradients.dout, variant.block_queries),
        "bias": params.bias_operand(problem, variant.features, variant.block_queries),
        "mask": params.mask(problem),
        "block_mask": block_mask,
        "schedule": params.schedule(problem, counters, head_step, streamed_bytes, lists),
        "scoring": params.scoring(problem, gradients.dcaptured),
        "dbias": bias_sums
        and {"heads": params.strided(params.by_rows(bias_sums)) | {"row_stride": 64}, "keys": bias_sums.shape[4]},
        "dk": params.strided(gradients.dk),
        "dv": params.strided(gradients.dv),
        "dq": sums,
        "lse": params.address(saved.lse),
        "lse_residual": params.address(saved.lse_residual),
        "delta": params.address(gradients.delta),
        "timeline": params.address(timeline.marks),
    }
    row_pass = (
        problem,
        row_blocks * (batches * groups * heads),
        _ROW_THREADS,
        0,
        variant.struct("RowParams").pack(row_fields),
    )
    tiles = problem.sequences * (groups * heads // head_step) * ceil_div(key.shape[1], variant.tile_keys)
    launch.launch(variant, "attn_backward_start", *row_pass)
    launch.launch_persistent(variant, "attn_backward", problem, tiles, fields)
    launch.launch(variant, "attn_backward_finish", *row_pass)
    if dbias is not None and bias_sums is not None:
        jobs = math.prod(bias_sums.shape[:5])
        sizes = {"jobs": jobs, "queries": dbias.shape[3], "keys": dbias.shape[4], "strips": bias_sums.shape[3]}
        packed = variant.struct("BiasParams").pack({"sums": bias_sums.data_ptr(), "dbias": dbias.data_ptr(), **sizes})
        launch.launch(variant, "attn_backward_bias", problem, ceil_div(jobs, _ROW_THREADS), _ROW_THREADS, 0, packed)


def _bias_sums_shape(dbias: Tensor) -> tuple[int, ...]:
    """In strips of 16 queries, with room for a last block that starts at the last strip."""
    *heads, queries, keys = dbias.shape
    return *heads, ceil_div(queries, 16) + 3, keys, 16
