"""Launches the forward kernel."""

import struct
from functools import partial

from torch import Tensor

from attn.backends.base import Replay
from attn.backends.cuda import forward_tiles, timeline
from attn.backends.cuda import launch as launching
from attn.backends.cuda import params as records
from attn.backends.cuda.forward_tiles import WIDEST, half_of
from attn.backends.cuda.variants import GROUP_ROWS, WARP_ROWS
from attn.core.arithmetic import ceil_div
from attn.core.memo import Memo
from attn.core.problem import Outputs, Problem
from attn.jit import driver

_launches: Memo[list[driver.Launch]] = Memo()


def forward(problem: Problem, outputs: Outputs) -> Replay | None:
    device = problem.query.get_device()
    stream = driver.current_stream(device)
    counters, owner = launching.tile_counters(problem, stream)
    key = counters, launching.signature(problem, *outputs, timeline.marks)
    launches = _launches.get(key) or _launches.remember(key, _prepare(problem, outputs, counters))
    for launch in launches:
        launch(stream)
    lasting = owner is None and timeline.marks is None
    return partial(launching.replay, launches, device, stream, counters != 0) if lasting else None


def _prepare(problem: Problem, outputs: Outputs, counters: int) -> list[driver.Launch]:
    """Wide values beside narrow keys go a half at a time, each with the scores computed anew."""
    driver.enter_context(problem.query.get_device())
    width = problem.value.shape[-1]
    step = half_of(width) if problem.query.shape[-1] <= WIDEST < width else width
    slices = zip(problem.value.split(step, -1), outputs.out.split(step, -1), strict=True)
    return [_launch(problem._replace(value=value), outputs._replace(out=out), counters) for value, out in slices]


def _launch(problem: Problem, outputs: Outputs, counters: int) -> driver.Launch:
    query, key, value, mask = problem[:4]
    batches, rows, groups, heads, head_dim = query.shape
    queries = ceil_div(rows * batches, problem.sequences)
    keys = mask.max_k or (queries if mask.packed and not mask.paged else problem.key_capacity)
    all_heads = problem.sequences * groups * heads
    shape = forward_tiles.Shape(
        queries, keys, all_heads, mask.banded, launching.multiprocessors(problem), problem.sums_many_keys
    )
    features = records.features_of(problem)
    variant = timeline.instrumented(
        forward_tiles.choose(features, shape, outputs.out.dtype, problem.sinks is not None, mask.page_size)
    )

    kv_rows = variant.page_run or variant.block_keys
    streamed_bytes = 2 * keys * (head_dim + value.shape[-1]) * key.shape[3] // heads
    operands = query, key, value, outputs.out
    box_rows = GROUP_ROWS, kv_rows, kv_rows, WARP_ROWS if variant.staging_columns else 0
    parts = _halves(*operands) if variant.paired else [operands]
    params = [
        *(records.operand(tensor, rows) for part in parts for tensor, rows in zip(part, box_rows, strict=True)),
        records.bias_operand(problem, features, variant.block_queries),
        records.mask(problem),
        records.schedule(problem, counters, 1, streamed_bytes),
        records.scoring(problem),
        records.pages(problem),
        records.pointers(problem.sinks, outputs.lse, outputs.lse_residual, timeline.marks),
        struct.pack("I", 1),
    ]
    row_blocks = ceil_div(rows, variant.block_queries) + (problem.sequences if mask.packed else 0)
    tiles = row_blocks * batches * groups * heads
    return launching.persistent_launch(variant, "attn_forward", problem, tiles, b"".join(params))


def _halves(query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """TMA makes up a narrower half of Q and K with zeros. The output's halves overlap instead, and agree there."""
    dims, values = half_of(query.shape[-1]), half_of(value.shape[-1])
    return [
        (query[..., :dims], key[..., :dims], value[..., :values], out[..., :values]),
        (query[..., dims:], key[..., dims:], value[..., -values:], out[..., -values:]),
    ]
