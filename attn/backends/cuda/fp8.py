"""The forward pass with `precision=`: Triton kernels make the operands, and a CUDA kernel attends."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attn.backends.base import Refusal
from attn.backends.cuda import fp8_tiles as forward8_tiles
from attn.backends.cuda import launch as launching
from attn.backends.cuda import params as records
from attn.backends.cuda.variants import WARP_ROWS
from attn.backends.triton.common import availability
from attn.core.arithmetic import ceil_div
from attn.core.blockscaled import KeyBlocks, QueryRows
from attn.core.facts import Facts
from attn.core.mask import MaskSpec
from attn.core.memo import Memo
from attn.core.problem import Outputs, Problem
from attn.jit import driver

_launches: Memo[driver.Launch] = Memo()


def refusals(facts: Facts, forced: bool) -> Iterator[Refusal]:
    if facts.target.arch == "sm_90":  # any other machine has been refused already
        yield from availability.machine_refusals(facts.target)


def quantize_keys(key: Tensor, value: Tensor, mask: MaskSpec, blocks: KeyBlocks) -> None:
    from attn.backends.triton.quantize import kernels as quantizer

    quantizer.quantize_keys(key, value, mask, blocks)


def quantize_queries(query: Tensor, blocks: KeyBlocks, mask: MaskSpec, rows: QueryRows) -> None:
    from attn.backends.triton.quantize import kernels as quantizer

    quantizer.quantize_queries(query, blocks, mask, rows)


def attend(problem: Problem, rows: QueryRows, blocks: KeyBlocks, outputs: Outputs) -> None:
    stream = driver.current_stream(problem.query.get_device())
    counters, _owner = launching.tile_counters(problem, stream)
    key = counters, launching.signature(problem, *outputs, *rows, *blocks)
    launch = _launches.get(key) or _launches.remember(key, _prepare(problem, rows, blocks, outputs, counters))
    launch(stream)


def _prepare(problem: Problem, rows: QueryRows, blocks: KeyBlocks, outputs: Outputs, counters: int) -> driver.Launch:
    driver.enter_context(problem.query.get_device())
    batches, queries, groups, heads, head_dim = problem.query.shape
    keys, kv_heads, value_dim = problem.key.shape[1], *problem.value.shape[3:]
    features = records.features_of(problem)
    variant = forward8_tiles.choose(
        features, rows.codes.dtype is torch.int8, outputs.out.dtype, problem.sinks is not None
    )

    def streamed(codes: Tensor, scales: Tensor) -> bytes:
        operand = records.operand(_as_words(codes.flatten(3, 4)), codes.shape[4])
        return operand + records.strided(scales.movedim(3, 1)).ljust(64, b"\0")

    streamed_bytes = ceil_div(keys * batches, problem.sequences) * (head_dim + value_dim) * kv_heads // heads
    params = [
        records.operand(_as_words(rows.codes), variant.block_queries),
        records.operand(outputs.out, WARP_ROWS if variant.staging_columns else 0),
        streamed(blocks.keys, blocks.scales[0]),
        streamed(blocks.values, blocks.scales[1]),
        records.strided(rows.terms.movedim(3, 1)),
        records.mask(problem),
        records.schedule(problem, counters, 1, streamed_bytes),
        records.scoring(problem),
        records.pointers(problem.sinks, outputs.lse),
        bytes(4),  # InPlace
    ]
    row_blocks = ceil_div(queries, variant.block_queries) + problem.mask.packed * problem.sequences
    tiles = row_blocks * batches * groups * heads
    return launching.persistent_launch(variant, "attn_forward8", problem, tiles, b"".join(params))


def _as_words(codes: Tensor) -> Tensor:
    """[B, G, H, rows, codes] as the 16-bit [B, rows, G, H, columns] that tensor maps are made for."""
    return codes.view(torch.int16).movedim(3, 1)
