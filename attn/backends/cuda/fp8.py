"""The forward pass with `precision=`: Triton kernels make the operands, and a CUDA kernel attends."""

import torch
from torch import Tensor

from attn.backends.cuda import fp8_tiles, launch, params
from attn.backends.cuda.variants import WARP_ROWS
from attn.core.arithmetic import ceil_div
from attn.core.blockscaled import KeyBlocks, QueryRows
from attn.core.mask import MaskSpec
from attn.core.problem import Outputs, Problem


def quantize_keys(problem: Problem, blocks: KeyBlocks) -> None:
    from attn.backends.triton.quantize import kernels

    kernels.quantize_keys(problem, blocks)


def quantize_queries(query: Tensor, blocks: KeyBlocks, mask: MaskSpec, rows: QueryRows) -> None:
    from attn.backends.triton.quantize import kernels

    kernels.quantize_queries(query, blocks, mask, rows)


def attend(problem: Problem, rows: QueryRows, blocks: KeyBlocks, outputs: Outputs) -> None:
    batches, queries, groups, heads, head_dim = problem.query.shape
    keys, value_dim, packed = problem.key.shape[1], problem.value.shape[4], problem.mask.packed
    integer_scores, sinks = rows.codes.dtype is torch.int8, problem.sinks is not None
    variant = fp8_tiles.choose(params.features_of(problem), integer_scores, outputs.out.dtype, sinks)
    streamed_bytes = (ceil_div(keys, problem.sequences) if packed else keys) * (head_dim + value_dim) // problem.sharing
    fields = {
        "q": params.operand(params.by_rows(rows.codes), variant.block_queries),
        "out": params.operand(outputs.out, WARP_ROWS if variant.staging_columns else 0),
        "k": _blocks(blocks.keys, blocks.scales, 0),
        "v": _blocks(blocks.values, blocks.scales, 1),
        "row_terms": params.strided(params.by_rows(rows.terms)),
        "mask": params.mask(problem),
        "schedule": params.schedule(problem, launch.tile_counters(problem), 1, streamed_bytes),
        "scoring": params.scoring(problem),
        "sinks": params.address(problem.sinks),
        "lse": params.address(outputs.lse),
    }
    row_blocks = ceil_div(queries, variant.block_queries)
    tiles = (row_blocks + problem.sequences if packed else row_blocks) * (batches * groups * heads)
    launch.launch_persistent(variant, "attn_forward_fp8", problem, tiles, fields)


def _blocks(codes: Tensor, scales: Tensor, which: int) -> params.Fields:
    """The slots of K's or V's blocks are laid end to end as rows."""
    *outer, slots, block_rows, width = codes.shape
    rows = codes.as_strided((*outer, slots * block_rows, width), (*codes.stride()[:3], width, 1))
    own_scales = params.strided(params.by_rows(scales.as_strided(scales.shape[1:], scales.stride()[1:])))
    own_scales["data"] += which * scales.stride(0) * scales.itemsize
    return {"codes": params.operand(params.by_rows(rows), block_rows), "scales": own_scales}
