"""Launches the forward kernel."""

import struct
from functools import partial

from attn.backends.base import Replay
from attn.backends.cuda_tiled import driver, forward_tiles, launching, records, timeline
from attn.backends.cuda_tiled.variants import GROUP_ROWS, WARP_ROWS
from attn.core.arithmetic import ceil_div
from attn.core.memo import Memo
from attn.core.problem import Outputs, Problem

WIDEST_VALUE = 256  # that a warpgroup's registers hold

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
    """Wider values go a slice at a time, each with the scores computed anew."""
    driver.enter_context(problem.query.get_device())
    width = problem.value.shape[-1]
    step = width if width <= WIDEST_VALUE else ceil_div(width, 16) * 8
    slices = zip(problem.value.split(step, -1), outputs.out.split(step, -1), strict=True)
    return [_launch(problem._replace(value=value), outputs._replace(out=out), counters) for value, out in slices]


def _launch(problem: Problem, outputs: Outputs, counters: int) -> driver.Launch:
    query, key, value, mask = problem[:4]
    batches, rows, groups, heads, head_dim = query.shape
    queries = ceil_div(rows * batches, problem.sequences)
    keys = mask.max_k or (queries if mask.packed and not mask.paged else problem.key_capacity)
    all_heads = problem.sequences * groups * heads
    shape = forward_tiles.Shape(queries, keys, all_heads, mask.banded, launching.multiprocessors(problem))
    features = records.features_of(problem)
    variant = timeline.instrumented(
        forward_tiles.choose(features, shape, outputs.out.dtype, problem.sinks is not None, mask.page_size)
    )

    kv_rows = variant.page_run or variant.block_keys
    streamed_bytes = 2 * keys * (head_dim + value.shape[-1]) * key.shape[3] // heads
    params = [
        records.operand(query, GROUP_ROWS),
        records.operand(key, kv_rows),
        records.operand(value, kv_rows),
        records.operand(outputs.out, WARP_ROWS if variant.staging_columns else 0),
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
