"""The forward pass with `precision=`."""

import torch
from torch import Tensor

from attn.backends.cuda import fp8_tiles, launch, params
from attn.backends.cuda.quantize import quantize_keys, quantize_queries
from attn.backends.cuda.variants import WARP_ROWS
from attn.core.arithmetic import ceil_div
from attn.core.blockscaled import KeyBlocks, QueryRows, empty_query_rows
from attn.core.problem import Outputs, Problem

__all__ = ["attend", "quantize_keys", "quantize_queries"]


def attend(problem: Problem, rows: QueryRows | None, blocks: KeyBlocks, outputs: Outputs) -> None:
    batches, queries, groups, heads, head_dim = problem.query.shape
    keys, value_dim, packed = problem.key.shape[1], problem.value.shape[4], problem.mask.packed
    if rows is None and max(head_dim, value_dim) > fp8_tiles.WIDEST_RAW:
        quantize_queries(problem, blocks, rows := empty_query_rows(problem.query, blocks.keys.dtype))
    integer_scores, sinks = blocks.keys.dtype is torch.int8, problem.sinks is not None
    variant = fp8_tiles.choose(params.features_of(problem), integer_scores, outputs.out.dtype, sinks, rows is None)
    streamed_bytes = (ceil_div(keys, problem.sequences) if packed else keys) * (head_dim + value_dim) // problem.sharing
    fields = {
        "q": params.operand(problem.query if rows is None else params.by_rows(rows.codes), variant.block_queries),
        "out": params.operand(outputs.out, WARP_ROWS if variant.staging_columns else 0),
        "k": _blocks(blocks.keys, blocks.scales, 0),
        "v": _blocks(blocks.values, blocks.scales, 1),
        "row_terms": rows and params.strided(params.by_rows(rows.terms)),
        "mask": params.mask(problem),
        "schedule": params.schedule(problem, launch.tile_counters(problem), 1, streamed_bytes),
        "scoring": params.scoring(problem),
        "centres": blocks.centres.data_ptr(),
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
