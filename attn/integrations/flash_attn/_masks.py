"""FlashAttention's windows and tables as attn's masks. Nothing here reads a tensor's values on the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn.bias import ALiBi, AttentionBias, LowerTriangularFromBottomRightMask, SequenceMask
from attn.bias._checks import pages as check_pages
from attn.bias._checks import table
from attn.core.mask import UNBOUNDED, MaskSpec
from attn.integrations.flash_attn._checks import can_read, refuse_where_known

Window = Sequence[int]
Longest = int | Tensor | None

_CAUSAL = LowerTriangularFromBottomRightMask()


def _sides(causal: bool, window_size: Window) -> tuple[int | None, int | None]:
    try:
        left, right = window_size
        return None if left < 0 else left, None if causal or right < 0 else right
    except (TypeError, ValueError):
        raise ValueError(f"window_size must be two ints, -1 for no limit, not {window_size!r}") from None


def is_banded(causal: bool, window_size: Window) -> bool:
    return dense_mask(causal, window_size) is not None


def dense_mask(causal: bool, window_size: Window) -> AttentionBias | None:
    left, right = _sides(causal, window_size)
    if left is None and right is None:
        return _CAUSAL if causal else None
    return SequenceMask(causal=bool(causal), window_left=left, window_right=right)


def sequence_mask(
    causal: bool,
    window_size: Window,
    k: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: Longest = None,
    max_seqlen_k: Longest = None,
    pages: Tensor | None = None,
    first: Tensor | None = None,
    end: Tensor | None = None,
) -> SequenceMask:
    """A sequence's keys run from its position `first` up to `end`: in `pages`, in packed rows, or in a batch."""
    if cu_seqlens_k is not None and pages is not None:
        end = cu_seqlens_k.diff() if end is None else end
        cu_seqlens_k = None
    elif cu_seqlens_k is not None and first is not None:
        starts = cu_seqlens_k[:-1]
        first, end = starts + first, cu_seqlens_k[1:] if end is None else starts + end
        outside = outside_own_rows(first, end, starts, cu_seqlens_k[1:], cu_seqlens_q)
        end = end.masked_fill(outside, -1)
        cu_seqlens_k = None
    left, right = _sides(causal, window_size)
    return SequenceMask(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        key_starts=first,
        key_lengths=end if first is None else None,
        key_ends=None if first is None else end,
        block_tables=pages,
        page_size=None if pages is None else k.shape[1],
        causal=bool(causal),
        window_left=left,
        window_right=right,
        max_seqlen_q=_hint(max_seqlen_q),
        max_seqlen_k=_hint(max_seqlen_k),
    )


def outside_own_rows(first: Tensor, end: Tensor, low: Any, high: Any, cu_seqlens_q: Tensor | None) -> Tensor:
    """Checks ranges of keys before they are restated, after which a neighbour's rows look like a sequence's own."""
    outside = (first < low) | (end < first) | (end > high)
    if cu_seqlens_q is not None:
        outside = outside & (cu_seqlens_q.diff() != 0)  # one with no query is padding
    return refuse_where_known(outside, "the lengths and left padding of the keys do not fit its own rows of k")


class _Packed(AttentionBias):
    """A `SequenceMask` with nothing else to say. A varlen call makes a new mask, and would spend longest on that."""

    def __init__(self, causal: bool, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_q: int, max_k: int) -> None:
        self.cu_seqlens_q, self.cu_seqlens_k = cu_seqlens_q, cu_seqlens_k
        self.right, self.max_q, self.max_k = 0 if causal else UNBOUNDED, max_q, max_k

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        q_starts, k_starts = table("cu_seqlens_q", self.cu_seqlens_q, device), self.cu_seqlens_k
        if k_starts is not q_starts:
            table("cu_seqlens_k", k_starts, device, q_starts.numel())
        return MaskSpec(
            UNBOUNDED, self.right, True, 0, None, q_starts, k_starts, None, None, None, 0, False, self.max_q,
            self.max_k, True,
        )  # fmt: skip


def packed_mask(
    causal: bool, window_size: Window, k: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: Longest, max_k: Longest
) -> AttentionBias:
    """`sequence_mask` for packed rows, all of which are used."""
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and _sides(causal, window_size) == (None, None):
        max_q, max_k = _hint(max_q) or 0, _hint(max_k) or 0
        if type(max_q) is type(max_k) is int and min(max_q, max_k) >= 0 and type(cu_q) is Tensor and cu_q.numel():
            return _Packed(causal, cu_q, cu_k, max_q, max_k)
    return sequence_mask(causal, window_size, k, cu_q, cu_k, max_q, max_k)


class _Cached(AttentionBias):
    """The same for a decoding step, whose lengths have been checked."""

    def __init__(self, causal: bool, lengths: Tensor, pages: Tensor | None, page_size: int) -> None:
        self.right, self.lengths, self.pages, self.page_size = 0 if causal else UNBOUNDED, lengths, pages, page_size

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        paged = self.pages is not None
        if self.pages is not None:
            check_pages(self.pages, self.page_size, batch, k_len, device)
        size = self.page_size if paged else 0
        return MaskSpec(UNBOUNDED, self.right, True, 0, None, None, None, None, self.lengths, self.pages, size, paged)


def cached_mask(
    causal: bool, window_size: Window, k: Tensor, pages: Tensor | None, first: Tensor | None, end: Tensor | None
) -> AttentionBias:
    """`sequence_mask` for a batch on a cache."""
    plain = first is None and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    if plain and end is not None and _sides(causal, window_size) == (None, None) and (page_size := k.shape[1]):
        return _Cached(causal, end, pages, page_size)
    return sequence_mask(causal, window_size, k, pages=pages, first=first, end=end)


def _hint(longest: Any) -> int | None:
    """It changes no result, so it is not worth a wait for the GPU or a break in a compiled graph."""
    if type(longest) is int or not isinstance(longest, Tensor):
        return longest
    return int(longest) if can_read(longest) else None


def with_slopes(mask: AttentionBias | None, slopes: Tensor | None) -> AttentionBias | None:
    if slopes is None:
        return mask
    alibi = ALiBi(slopes.detach() if getattr(slopes, "requires_grad", False) else slopes)
    return alibi if mask is None else mask + alibi


def locate_rows(x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's sequence and its index there, broadcasting to [B, M], or if packed to [T].

    Rows after the last sequence have index -1.
    """
    if cu_seqlens is None:
        return torch.arange(x.shape[0], device=x.device)[:, None], torch.arange(x.shape[1], device=x.device)
    rows = torch.arange(x.shape[0], device=x.device)
    sequence = torch.searchsorted(cu_seqlens[1:-1], rows, right=True)
    return sequence, torch.where(rows < cu_seqlens[-1], rows - cu_seqlens[sequence], -1)
