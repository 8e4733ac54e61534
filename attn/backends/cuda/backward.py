"""Launches the backward kernel, between the pass that prepares its rows and the one that finishes dQ."""

import struct
from functools import partial

import torch
from torch import Tensor

from attn.backends.base import Replay
from attn.backends.cuda import backward_tiles, timeline
from attn.backends.cuda import launch as launching
from attn.backends.cuda import params as records
from attn.backends.cuda.backward_tiles import Backward
from attn.backends.cuda.variants import GROUP_ROWS, function_of
from attn.core.arithmetic import ceil_div
from attn.core.memo import Memo
from attn.core.problem import Gradients, Outputs, Problem, Upstream
from attn.jit import driver

_ROW_THREADS = 128
_WORTH_SUMMING_IN_MEMORY = 16384  # query rows for each key, from which that costs under 5%

_launches: Memo[list[driver.Launch]] = Memo()


def backward(problem: Problem, saved: Outputs, upstream: Upstream, gradients: Gradients) -> Replay | None:
    query, mask, dout = problem.query, problem.mask, upstream.dout
    if not records.fits_tma(dout):
        upstream = upstream._replace(dout=dout.clone(memory_format=torch.contiguous_format))
    head_step = _head_step(problem)
    written = gradients
    if mask.keys_overlap or head_step < query.shape[3] // problem.key.shape[3] or problem.sums_many_queries(head_step):
        dk, dv = (torch.zeros_like(gradient, dtype=torch.float32) for gradient in (gradients.dk, gradients.dv))
        written = gradients._replace(dk=dk, dv=dv)
    elif mask.ragged_keys:  # no tile visits the rows outside every sequence
        torch._foreach_zero_([gradients.dk, gradients.dv])
    variant = backward_tiles.choose(records.features_of(problem), saved.out.dtype, written is not gradients)
    dq_sums = query.new_empty(gradients.delta.numel() * variant.summed_columns, dtype=torch.float32)

    stream = driver.current_stream(query.get_device())
    counters, owner = launching.tile_counters(problem, stream)
    key = counters, launching.signature(problem, *saved, *upstream, *written, dq_sums, timeline.marks)
    launches = _launches.get(key) or _launches.remember(
        key, _prepare(timeline.instrumented(variant), problem, saved, upstream, written, dq_sums, head_step, counters)
    )
    for launch in launches:
        launch(stream)
    if written is not gradients:
        gradients.dk.copy_(written.dk)
        gradients.dv.copy_(written.dv)
    only_launches = upstream.dout is dout and written is gradients and not mask.ragged_keys
    if not only_launches or owner is not None or timeline.marks is not None:
        return None
    start = partial(launching.replay, launches, query.get_device(), stream, counters != 0)
    return partial(_replay, start, dq_sums.numel(), query.device, dq_sums.data_ptr())


def _replay(start: Replay, sums: int, device: torch.device, address: int) -> bool:
    """The launches hold the address of dQ's sums, so they serve only if the allocator hands it out again."""
    dq_sums = torch.empty(sums, dtype=torch.float32, device=device)
    return dq_sums.data_ptr() == address and start()


def _head_step(problem: Problem) -> int:
    """How many query heads one tile sums over. With fewer than share its keys, dK and dV are summed in memory."""
    batches, keys, groups, kv_heads, _ = problem.key.shape
    mask, sharing = problem.mask, problem.query.shape[3] // kv_heads
    if sharing == 1:
        return 1
    tiles = batches * groups * kv_heads * ceil_div(keys, 2 * GROUP_ROWS)
    # Under a band the longest tile is twice the average, so it takes twice as many to even the blocks out.
    wanted = launching.multiprocessors(problem) * (1.6 if mask.banded else 0.8)
    # Tiles are also out of step there, and the queries of many heads overflow L2.
    seen = min(ceil_div(problem.query.shape[1] * batches, problem.sequences), mask.left + mask.right + 1)
    most = records.HEADS_IN_STEP if mask.banded and sharing * seen >= _WORTH_SUMMING_IN_MEMORY else sharing
    steps = (step for step in range(most, 0, -1) if sharing % step == 0 and tiles * sharing // step >= wanted)
    return next(steps, 1)


def _prepare(
    variant: Backward,
    problem: Problem,
    saved: Outputs,
    upstream: Upstream,
    gradients: Gradients,
    dq_sums: Tensor,
    head_step: int,
    counters: int,
) -> list[driver.Launch]:
    query, key, value = problem[:3]
    driver.enter_context(query.get_device())
    batches, rows, groups, heads, head_dim = query.shape
    sums = struct.pack("Qi4x", dq_sums.data_ptr(), rows)
    streamed_bytes = head_step * ceil_div(rows * batches, problem.sequences) * (6 * head_dim + 2 * value.shape[-1])
    params = [
        records.operand(query, variant.block_queries),
        records.operand(key, variant.block_keys),
        records.operand(value, variant.block_keys),
        records.operand(upstream.dout, variant.block_queries),
        records.bias_operand(problem, variant.features, variant.block_queries),
        records.mask(problem),
        records.schedule(problem, counters, head_step, streamed_bytes),
        records.scoring(problem),
        records.strided(gradients.dk),
        records.strided(gradients.dv),
        sums,
        records.pointers(saved.lse, saved.lse_residual, gradients.delta, timeline.marks),
    ]
    tiles = problem.sequences * groups * heads // head_step * ceil_div(key.shape[1], variant.tile_keys)
    row_params = [
        *map(records.strided, (saved.out, upstream.dout, gradients.dq)),
        sums,
        records.pointers(upstream.dlse, gradients.delta),
        *map(records.divisor, (ceil_div(rows, GROUP_ROWS), groups * heads, heads)),
        struct.pack("f", problem.scale),
    ]
    return [
        _row_pass(variant, "attn_backward_start", query, b"".join(row_params)),
        launching.persistent_launch(variant, "attn_backward", problem, tiles, b"".join(params)),
        _row_pass(variant, "attn_backward_finish", query, b"".join(row_params)),
    ]


def _row_pass(variant: Backward, name: str, query: Tensor, params: bytes) -> driver.Launch:
    batches, rows, groups, heads, _ = query.shape
    device, blocks = query.get_device(), batches * groups * heads * ceil_div(rows, GROUP_ROWS)
    return driver.Launch(function_of(variant, device, name, 0), device, blocks, _ROW_THREADS, 0, params)
