"""Masks for packed queries over a paged cache.

Position t of sequence s is row `block_tables[s, t // page_size] * page_size + t % page_size` of K and V.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from attn.bias import _checks as checks
from attn.bias import _varlen as varlen
from attn.bias._base import AttentionBias, Shape
from attn.bias._checks import MaskError
from attn.bias._moving import Device
from attn.bias._seqinfo import _GappySeqInfo, _PaddedSeqLenInfo, _SeqLenInfo
from attn.core.mask import MaskSpec

_Padded = TypeVar("_Padded", bound="PagedBlockDiagonalPaddedKeysMask")
_Gappy = TypeVar("_Gappy", bound="PagedBlockDiagonalGappyKeysMask")
_Paged: TypeAlias = "PagedBlockDiagonalPaddedKeysMask | PagedBlockDiagonalGappyKeysMask"


def sequence_capacity(block_tables: Tensor, page_size: int) -> int:
    checks.pages(block_tables, page_size, sequences=0, k_len=0, device=None)
    return block_tables.shape[1] * page_size


def check_paged_type(paged_type: type, family: type) -> None:
    if not (isinstance(paged_type, type) and issubclass(paged_type, family)):
        raise MaskError(f"paged_type must be {family.__name__} or a subclass, got {paged_type!r}")


def _check_fields(mask: _Paged, key_type: type[_SeqLenInfo]) -> None:
    varlen.check_fields(mask, key_type)
    keys = mask.k_seqinfo
    checks.pages(mask.block_tables, mask.page_size, len(keys.seqlen), k_len=0, device=None)
    capacity = sequence_capacity(mask.block_tables, mask.page_size)
    if keys._is_current() and any(checks.is_violated(end > capacity) for end in keys.seqlen_py):
        raise MaskError(
            f"kv_seqlen reaches position {max(keys.seqlen_py)}, but block_tables holds {capacity} keys a row"
        )


def _tables(mask: _Paged, batch: int, q_len: int, k_len: int, device: torch.device | None) -> tuple[Tensor, Tensor]:
    """Where each sequence's queries start, and the position at which its keys end."""
    q_starts = varlen.query_starts(mask, batch, q_len, device)
    sequences = q_starts.numel() - 1
    checks.pages(mask.block_tables, mask.page_size, sequences, k_len, device)
    return q_starts, mask.k_seqinfo._table("seqlen", device, sequences)


def _logical_columns(mask: _Paged) -> int:
    return len(mask.k_seqinfo.seqlen) * sequence_capacity(mask.block_tables, mask.page_size)


def _dense_spec(mask: _Paged, shape: Shape, dtype: torch.dtype, device: torch.device | str) -> tuple[MaskSpec, Shape]:
    if shape[-1] != _logical_columns(mask):
        raise MaskError(f"shape must end in sequences * pages * page_size = {_logical_columns(mask)}, got {shape}")
    pages = max(int(mask.block_tables.max()), 0) + 1 if mask.block_tables.numel() else 0
    return mask._spec(1, shape[-2], 0, None), (*shape[:-1], pages * mask.page_size)


def _evaluate(mask: _Paged, shape: Shape, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    dense = mask.materialize((*shape[:-1], _logical_columns(mask)), dtype=dtype, device=device)
    return torch.nn.functional.pad(dense, (0, shape[-1] - dense.shape[-1]), value=-math.inf)


@dataclass(eq=False)
class PagedBlockDiagonalPaddedKeysMask(AttentionBias):
    """The queries of sequence s see its first `kv_seqlen[s]` positions. Sequences may share pages."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _PaddedSeqLenInfo
    block_tables: Tensor
    page_size: int
    _left: int | None = field(default=None, kw_only=True)  # the sides of a window that `make_paged` has kept
    _right: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_fields(self, _PaddedSeqLenInfo)

    @classmethod
    def from_seqlens(
        cls: type[_Padded],
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> _Padded:
        """Makes the mask from each sequence's lengths, and from `block_tables`, [sequences, pages] of page ids."""
        capacity = sequence_capacity(block_tables, page_size)
        device = block_tables.device if device is None else device
        k_seqinfo = _PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, capacity, device=device)
        return cls(varlen.queries(q_seqlen, device), k_seqinfo, block_tables, page_size)

    def _band(self) -> varlen.Band:
        return self._windowed(varlen.FULL)

    def _windowed(self, band: varlen.Band) -> varlen.Band:
        if self._left is None or self._right is None:
            return band
        return self._left, min(self._right, band[1]), True

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        q_starts, lengths = _tables(self, batch, q_len, k_len, device)
        return varlen.build_spec(self, q_starts, None, None, lengths, self.block_tables, int(self.page_size), True)

    _dense_spec = _dense_spec
    _evaluate = _evaluate


@dataclass(eq=False)
class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    """Paged keys, each sequence causal from the bottom right."""

    def _band(self) -> varlen.Band:
        return self._windowed(varlen.CAUSAL_FROM_BOTTOM_RIGHT)


@dataclass(eq=False)
class PagedBlockDiagonalGappyKeysMask(AttentionBias):
    """The queries of sequence s see its positions from `k_seqinfo.seqstart[s]` up to `k_seqinfo.seqlen[s]`."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _GappySeqInfo
    block_tables: Tensor
    page_size: int

    def __post_init__(self) -> None:
        _check_fields(self, _GappySeqInfo)

    @classmethod
    def from_seqlens(
        cls: type[_Gappy],
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> _Gappy:
        """Sequence s has `kv_seqlen[s]` keys from position `kv_seqstarts[s]`."""
        sequence_capacity(block_tables, page_size)
        device = block_tables.device if device is None else device
        k_seqinfo = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, paged=True, device=device)
        return cls(varlen.queries(q_seqlen, device), k_seqinfo, block_tables, page_size)

    def _band(self) -> varlen.Band:
        return varlen.FULL

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        q_starts, ends = _tables(self, batch, q_len, k_len, device)
        starts = self.k_seqinfo._table("seqstart", device, q_starts.numel())
        return varlen.build_spec(self, q_starts, starts, ends, None, self.block_tables, int(self.page_size), True)

    _dense_spec = _dense_spec
    _evaluate = _evaluate


@dataclass(eq=False)
class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    """Paged keys from a start of their own, each sequence causal from the bottom right."""

    def _band(self) -> varlen.Band:
        return varlen.CAUSAL_FROM_BOTTOM_RIGHT
