"""`attention_weights`: the probabilities that attention never stores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn.api.arguments import KV, Bias, make_call
from attn.api.scale import with_number_for_scale
from attn.api.scored import run_scored, takes_score_mod
from attn.core import checks
from attn.core.symbolic import as_node, has_proxy
from attn.ops import Call, routes
from attn.ops.checks import check_call
from attn.scores.tracing import ScoreFunction


def attention_weights(
    query: Tensor,
    key: KV,
    attn_bias: Bias = None,
    scale: float | None = None,
    *,
    rows: slice | Sequence[int] | Tensor | None = None,
    sum_rows: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    score_mod: ScoreFunction | None = None,
) -> Tensor:
    """softmax(scale * query @ key.T + bias), in memory linear in the lengths beyond that of the result.

    The arguments that it shares with `memory_efficient_attention` mean the same. The result is differentiable.

    Args:
        rows: Which rows of `query`: a slice, or indices in any order. All of them if None.
        sum_rows: Return each key's sum over those rows, and not the rows themselves.
        output_dtype: If None, the query's; for sums, at least float32.

    Returns:
        [B, (G,) (H,) rows, Mk], indexed like a tensor bias. A hidden key gets 0, and so does all of a row that sees
        none. With `sum_rows`, [B, (G,) (H,) Mk], whose first and last dimensions are the first two of `key`, so
        a paged cache gets a sum for each slot. With `sinks`, a row sums to less than 1.
    """
    if has_proxy(query, key):
        return as_node(attention_weights, locals())
    query, scale = with_number_for_scale(query, scale)
    call = make_call(query, key, key, attn_bias, 0, scale, None, output_dtype, softcap, sinks, False)
    call = call._replace(value=call.key.detach())  # which is never read
    chosen = _indices(rows, query)
    function = _sums if sum_rows else _weights
    if sum_rows and output_dtype is None:
        call = call._replace(out_dtype=call.lse_dtype)
    return (function(call, chosen) if score_mod is None else run_scored(function, score_mod, call, chosen))[0]


@takes_score_mod
def _weights(call: Call, rows: Tensor) -> tuple[Tensor]:
    check_call(call)
    return (routes.evaluate("weights", call, rows),)


@takes_score_mod
def _sums(call: Call, rows: Tensor) -> tuple[Tensor]:
    check_call(call)
    sums = routes.evaluate("sums", call, rows)
    return ((sums.flatten(-2) if call.query.ndim > 3 else sums[..., 0]).movedim(1, -1).contiguous(),)


def _indices(rows: slice | Sequence[int] | Tensor | None, query: Tensor) -> Tensor:
    if rows is None or isinstance(rows, slice):
        return torch.arange(query.shape[1], device=query.device)[slice(None) if rows is None else rows]
    if isinstance(rows, list | tuple | range) and all(type(row) is int for row in rows):
        return torch.tensor(list(rows), dtype=torch.int64, device=query.device)
    if not isinstance(rows, Tensor) or rows.ndim != 1 or rows.dtype not in (torch.int32, torch.int64):
        given = f"{rows.dtype} {list(rows.shape)}" if isinstance(rows, Tensor) else repr(rows)
        raise ValueError(f"rows must be a slice, a list of ints, or a 1-D tensor of int32 or int64, not {given}")
    checks.check_dense("rows", rows)
    return rows.to(query.device, torch.int64)
