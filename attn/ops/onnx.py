"""Attention in operations that ONNX has. Like torch's own SDPA when it is exported, it forms all the scores."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from attn.core.mask import MaskSpec
from attn.core.problem import Outputs
from attn.core.torch_private import is_exporting
from attn.ops.call import Call
from attn.ops.layout import as_bghmn, as_bmghk


def is_exporting_to_onnx() -> bool:
    if not torch.compiler.is_dynamo_compiling():
        return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    if not is_exporting():
        return False
    # After any error, a refusal too, the exporter tries again with Dynamo.
    from attn.ops.dynamo import is_in_onnx_export

    return is_in_onnx_export()


def forward(call: Call, out: Tensor | None) -> Outputs:
    _refuse_what_onnx_lacks(call, out)
    query, key, value = (as_bmghk(tensor).movedim(1, 3) for tensor in call[:3])
    if (sharing := int(query.shape[2]) // int(key.shape[2])) > 1:
        key, value = (
            tensor[:, :, :, None].expand(-1, -1, -1, sharing, -1, -1).flatten(2, 3) for tensor in (key, value)
        )
    scale = query.shape[-1] ** -0.5 if call.scale is None else call.scale
    scores = query.to(call.lse_dtype) * scale @ key.to(call.lse_dtype).transpose(3, 4)
    if call.softcap is not None:
        scores = (scores / call.softcap).tanh() * call.softcap
    scores = _masked(scores, call.mask, int(call.query.ndim))

    # One more column holds the sink. In a row that sees nothing it takes all the weight.
    sinks = scores.new_full((), -math.inf) if call.sinks is None else call.sinks.reshape(*scores.shape[1:3], 1, 1)
    top = torch.maximum(scores.amax(-1, keepdim=True), sinks.to(scores.dtype))
    empty = top == -math.inf
    logits = torch.cat([scores, torch.where(empty, 0, sinks).to(scores.dtype)], -1)
    weights = torch.nn.functional.dropout(logits.softmax(-1)[..., :-1], call.p, training=call.p > 0)
    result = (weights.to(value.dtype) @ value).movedim(3, 1).reshape(call.out_shape).to(call.out_dtype)
    if not call.needs_lse:
        return Outputs(result)
    lse = top + (logits - top.masked_fill(empty, 0)).exp().sum(-1, keepdim=True).log()
    return Outputs(result, lse.reshape(call.lse_shape))


def _refuse_what_onnx_lacks(call: Call, out: Tensor | None) -> None:
    for name, present in {
        "out=": out is not None,
        "precision=": call.precision is not None,
        "a QuantizedKV": call.key_scale is not None or call.value_scale is not None,
        "a score_mod": call.score_mod is not None,
        "a paged mask": call.mask.paged,
        "a FunctionMask or a BlockSparseMask": call.mask.by_blocks,
        "a TopKMask": call.mask.indices is not None,
    }.items():
        if present:
            raise NotImplementedError(f"attention with {name} cannot be exported to ONNX")


def _masked(scores: Tensor, mask: MaskSpec, rank: int) -> Tensor:
    """Follows `MaskSpec`. Scores are [batch, group, head, row, column]."""
    for bias in (mask.bias, mask.second_bias):
        if bias is not None:
            scores = scores + as_bghmn(bias, rank).to(scores.dtype)
    if mask.keep is not None:
        scores = torch.where(as_bghmn(mask.keep, rank), scores, -math.inf)
    if not (mask.banded or mask.places_rows or mask.slopes is not None):
        return scores

    batch, groups, heads, rows, columns = scores.shape
    queries: Any = rows
    row, column = (torch.arange(size, device=scores.device) for size in (rows, columns))
    sequence, i = torch.arange(batch, device=scores.device).view(-1, 1, 1, 1, 1), row[:, None]
    if (starts := mask.q_starts) is not None:
        sequence = (i >= starts[1:-1]).sum(-1, keepdim=True)
        i, queries = i - starts[sequence], starts[sequence + 1] - starts[sequence]

    def own(table: Tensor | None, default: Any) -> Any:
        return default if table is None else table[sequence]

    start = own(mask.k_starts, 0)
    end = own(mask.k_starts[1:] if mask.k_cumulative and mask.k_starts is not None else mask.k_ends, columns)
    keys, j = own(mask.k_lengths, end - start), column - start
    ahead = j - (i + (keys - queries if mask.bottom_right else 0) + mask.offset + own(mask.offsets, 0))
    if mask.slopes is not None:
        slopes = mask.slopes.to(scores.dtype).reshape(-1, groups * heads)
        head = torch.arange(groups * heads, device=scores.device).view(groups, heads, 1, 1)
        scores = scores - slopes[sequence % slopes.shape[0], head] * ahead.abs().to(scores.dtype)
    seen = (ahead >= -mask.left) & (ahead <= mask.right) & (j >= 0) & (j < keys) & (i < queries)
    return torch.where(seen, scores, -math.inf)
