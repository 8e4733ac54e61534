"""Launches the backward kernel, between the pass that prepares its rows and the one that finishes dQ."""

import functools
import math

import torch
from torch import Tensor

from attn.backends.cuda import backward_tiles, launch, params, timeline
from attn.backends.cuda.variants import GROUP_ROWS
from attn.core.arithmetic import ceil_div
from attn.core.bound import later, run, smallest, switch
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem
from attn.core.torch_private import foreach_zero_

_ROW_THREADS = 128
_WORTH_SUMMING_IN_MEMORY = 16384  # query rows for each key, from which that costs under 5%


def backward(problem: Problem, saved: Outputs, output_gradients: OutputGradients, gradients: Gradients) -> None:
    batches, keys, groups, kv_heads, _ = problem.key.shape
    mask, head_step = problem.mask, 1
    if problem.sharing > 1:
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
    variant = timeline.instrumented(backward_tiles.choose(params.features_of(problem), saved.out.dtype, shared_keys))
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
    fields = {
        "q": params.operand(query, variant.block_queries),
        "k": params.operand(key, variant.block_keys),
        "v": params.operand(value, variant.block_keys),
        "dout": params.operand(output_gradients.dout, variant.block_queries),
        "bias": params.bias_operand(problem, variant.features, variant.block_queries),
        "mask": params.mask(problem),
        "schedule": params.schedule(problem, launch.tile_counters(problem), head_step, streamed_bytes),
        "scoring": params.scoring(problem),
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
