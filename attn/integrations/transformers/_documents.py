"""Where packed documents lie, found on the device from what transformers' FlashAttention path reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn.bias import AttentionBias, FunctionMask
from attn.core.torch_private import is_traced_before_dispatch


def needs_dense_rules() -> bool:
    """Whether a rule must become a tensor, since the tracer cannot record how its `FunctionMask` is made."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_traced_before_dispatch()


class Documents(NamedTuple):
    """int32 tables over the rows of a batch laid end to end."""

    cu_seqlens_q: Tensor  # [n + 1]
    key_starts: Tensor  # [n + 1]
    key_ends: Tensor | None = None  # [n]; None if each document ends where the next starts

    def first(self, count: int) -> "Documents":
        ends = None if self.key_ends is None else self.key_ends[:count]
        return Documents(self.cu_seqlens_q[: count + 1], self.key_starts[: count + 1], ends)

    def apart(self, mask: AttentionBias, batch: int, queries: int, keys: int) -> AttentionBias:
        """`mask`, for a batch that stays in rows, with each query kept to its document."""
        device = self.cu_seqlens_q.device
        rows = torch.arange(batch * queries, dtype=torch.int32, device=device).view(batch, queries)
        ends = self.key_starts[1:] if self.key_ends is None else self.key_ends
        document = torch.searchsorted(self.cu_seqlens_q[1:-1], rows, right=True)
        row_starts = keys * torch.arange(batch, device=device)[:, None]
        first, end = self.key_starts[document] - row_starts, ends[document] - row_starts
        if needs_dense_rules():
            columns = torch.arange(keys, device=device)
            # By name: inside `LazyMask.__torch_function__` the compiler cannot trace the operator.
            return mask.__and__((first[:, None, :, None] <= columns) & (columns < end[:, None, :, None]))
        return mask + FunctionMask(
            lambda b, h, i, j: (first[b, i] <= j) & (j < end[b, i]), queries, keys, batch=batch, device=device
        )


def cu_seqlens_from(opens: Tensor) -> Tensor:
    """`opens` is True on each document's first token. The table has room for as many documents as tokens."""
    opens = opens.flatten()
    tokens = opens.shape[0]
    rows = torch.arange(tokens, dtype=torch.int32, device=opens.device)
    slots = torch.where(opens, opens.cumsum(0) - 1, tokens + 1)  # other tokens go to a slot that is cut off
    return rows.new_full((tokens + 2,), tokens).scatter(0, slots, rows)[:-1]


def or_whole_rows(cu_seqlens: Tensor, follow: Tensor, batch: int, length: int) -> Tensor:
    """`cu_seqlens` if `follow`, and otherwise one document to a row. Empty documents give the two one size."""
    given = torch.cat([cu_seqlens, cu_seqlens[-1:].expand(batch - 1)])
    rows = torch.arange(given.shape[0], dtype=torch.int32, device=given.device).clamp(max=batch)
    return torch.where(follow, given, rows * length)


def in_cache(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, shape: tuple[int, int, int], used: int | Tensor) -> Documents:
    """Finds the documents in a cache whose rows have `used` of their slots filled.

    The caller may count more keys than a sliding cache holds, or only the new ones. So each row is lined up at its
    last key, and its first document takes whatever lies before.
    """
    batch, queries, keys = shape
    counted = ((cu_seqlens_k[-1] + batch * queries - cu_seqlens_q[-1]) // batch).clamp(min=1)

    def slot(index: Tensor, row: Tensor) -> Tensor:
        column = index - row * counted
        return (row * keys + torch.where(column > 0, column + used - counted, 0).clamp(min=0)).int()

    if batch == 1:
        return Documents(cu_seqlens_q, slot(cu_seqlens_k, torch.zeros_like(cu_seqlens_k)))
    starts = slot(cu_seqlens_k, cu_seqlens_k // counted)
    ends = slot(cu_seqlens_k[1:], (cu_seqlens_k[1:] - 1) // counted)
    return Documents(cu_seqlens_q, starts, torch.maximum(starts[:-1], ends))
