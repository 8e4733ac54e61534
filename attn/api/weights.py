"""`attention_weights`: the probabilities that attention never stores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn.api.arguments import KV, Bias, make_call
from attn.core import checks
from attn.ops import routes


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
) -> Tensor:
    """softmax(scale * query @ key.T + bias), in memory linear in the lengths beyond that of the result.

    The arguments that it shares with `memory_efficient_attention` mean the same. The result is differentiable.

    Args:
        rows: Which rows of `query`: a slice, or indices in any order. All of them if None.
        sum_rows: Return each key's sum over those rows, and not the rows themselves.
        output_dtype: If None, the query's; for sums, at least float32.

    Returns:
        [B, (G,) (H,) rows, Mk], indexed like a tensor bias. A hidden key gets 0, and so does all of a row that sees
        none. With `sum_rows`, [B, (G,) (H,) Mk], whose first and last dimensions are the first two of `key`.
    """
    call = make_call(query, key, key, attn_bias, 0, scale, None, output_dtype, softcap, sinks, False)
    call = call._replace(value=call.key.detach())  # which is never read
    chosen = _indices(rows, query)
    if not sum_rows:
        return routes.evaluate("weights", call, chosen)
    sums = routes.evaluate("sums", call._replace(out_dtype=output_dtype or call.lse_dtype), chosen)
    return (sums.flatten(-2) if query.ndim > 3 else sums[..., 0]).movedim(1, -1).contiguous()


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
