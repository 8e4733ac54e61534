"""Masks for packed queries over a cache that gives every sequence the same number of rows."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from attn.bias import _checks as checks
from attn.bias import _varlen as varlen
from attn.bias._base import AttentionBias, check_derivable
from attn.bias._moving import Device
from attn.bias._paged import PagedBlockDiagonalPaddedKeysMask, check_paged_type, sequence_capacity
from attn.bias._seqinfo import _PaddedSeqLenInfo, _SeqLenInfo
from attn.core.mask import MaskSpec

_Mask = TypeVar("_Mask", bound="BlockDiagonalPaddedKeysMask")
_Paged = TypeVar("_Paged", bound=PagedBlockDiagonalPaddedKeysMask)


@dataclass(eq=False)
class BlockDiagonalPaddedKeysMask(AttentionBias):
    """The queries of sequence s see `kv_seqlen[s]` keys from row `s * kv_padding`."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _PaddedSeqLenInfo

    def __post_init__(self) -> None:
        varlen.check_fields(self, _PaddedSeqLenInfo)

    @classmethod
    def from_seqlens(
        cls: type[_Mask],
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Device | None = None,
        **window: int,
    ) -> _Mask:
        """Makes the mask from each sequence's numbers of queries and keys, and the rows that each has in the cache.

        The two local classes also need their window, as keywords. `causal_diagonal` is ignored, as in xformers.
        """
        k_seqinfo = _PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, kv_padding, device=device)
        return cls(varlen.queries(q_seqlen, device), k_seqinfo, **varlen.window_fields(cls, window))

    def make_local_attention(self, window_left: int, window_right: int) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        """The same sequences, where each query sees so many keys before and after the bottom-right diagonal."""
        check_derivable(self)
        return BlockDiagonalLocalAttentionPaddedKeysMask(self.q_seqinfo, self.k_seqinfo, window_left, window_right)

    def make_paged(self, block_tables: Tensor, page_size: int, paged_type: type[_Paged]) -> _Paged:
        """The same length tensors over a paged cache, with the rule of `paged_type` inside this mask's window."""
        check_derivable(self)
        check_paged_type(paged_type, PagedBlockDiagonalPaddedKeysMask)
        k_seqinfo = copy.copy(self.k_seqinfo)
        k_seqinfo.padding = sequence_capacity(block_tables, page_size)
        paged = paged_type(self.q_seqinfo, k_seqinfo, block_tables, page_size)
        if isinstance(
            self, BlockDiagonalCausalLocalAttentionPaddedKeysMask | BlockDiagonalLocalAttentionPaddedKeysMask
        ):
            paged._left, paged._right, _ = self._band()
        return paged

    def _band(self) -> varlen.Band:
        return varlen.FULL

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        q_starts = varlen.query_starts(self, batch, q_len, device)
        return varlen.spaced_spec(self, self.k_seqinfo, q_starts, k_len, device, keys_overlap=False)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """Padded keys, each sequence causal from the bottom right. `causal_diagonal` is ignored, as in xformers."""

    causal_diagonal: Any = None

    def _band(self) -> varlen.Band:
        return varlen.CAUSAL_FROM_BOTTOM_RIGHT


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """Padded keys, causal from the bottom right, seeing `_window_size` keys that end on the diagonal."""

    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls: type[_Mask],
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_size: int,
        *,
        device: Device | None = None,
    ) -> _Mask:
        """`from_seqlens`, with the window as a positional argument."""
        return cls.from_seqlens(q_seqlen, kv_padding, kv_seqlen, device=device, window_size=window_size)

    def _band(self) -> varlen.Band:
        return checks.causal_reach(self._window_size), 0, True


@dataclass(eq=False)
class BlockDiagonalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """Padded keys, seeing the bottom-right diagonal, `window_left` keys before it and `window_right` after it."""

    window_left: int
    window_right: int

    @classmethod
    def from_seqlens_local(
        cls: type[_Mask],
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_left: int,
        window_right: int,
        *,
        device: Device | None = None,
    ) -> _Mask:
        """`from_seqlens`, with the window as positional arguments."""
        return cls.from_seqlens(
            q_seqlen, kv_padding, kv_seqlen, device=device, window_left=window_left, window_right=window_right
        )

    def _band(self) -> varlen.Band:
        return (*checks.window(self.window_left, self.window_right), True)
