"""Masks for packed queries over keys that start anywhere in a cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from attn.bias import _checks as checks
from attn.bias import _varlen as varlen
from attn.bias._base import AttentionBias, check_derivable
from attn.bias._checks import MaskError
from attn.bias._moving import Device
from attn.bias._paged import PagedBlockDiagonalGappyKeysMask, check_paged_type
from attn.bias._seqinfo import _GappySeqInfo, _SeqLenInfo
from attn.core.mask import MaskSpec

_Mask = TypeVar("_Mask", bound="BlockDiagonalGappyKeysMask")
_Paged = TypeVar("_Paged", bound=PagedBlockDiagonalGappyKeysMask)


@dataclass(eq=False)
class BlockDiagonalGappyKeysMask(AttentionBias):
    """The queries of sequence s see `kv_seqlen[s]` keys from row `kv_seqstarts[s]`. The ranges may overlap."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _GappySeqInfo

    def __post_init__(self) -> None:
        varlen.check_fields(self, _GappySeqInfo)

    @classmethod
    def from_seqlens(
        cls: type[_Mask],
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        *,
        device: Device | None = None,
    ) -> _Mask:
        """`kv_seqstarts` has one start per sequence and then the number of rows of K."""
        k_seqinfo = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, paged=False, device=device)
        return cls(varlen.queries(q_seqlen, device), k_seqinfo)

    def make_paged(
        self, block_tables: Tensor, page_size: int, notional_padding: int, paged_type: type[_Paged]
    ) -> _Paged:
        """The same keys in a paged cache, where sequence s had the rows from `s * notional_padding`."""
        check_derivable(self)
        check_paged_type(paged_type, PagedBlockDiagonalGappyKeysMask)
        if checks.integer("notional_padding", notional_padding, 0) % checks.integer("page_size", page_size, 1):
            raise MaskError(f"notional_padding must be a multiple of page_size {page_size}, got {notional_padding}")
        keys = self.k_seqinfo
        starts, seqlens = keys._values("seqstart"), keys._values("seqlen")
        starts = [start - s * notional_padding for s, start in enumerate(starts[:-1])]
        checks.lengths("kv_seqstarts[s] - s * notional_padding", starts)
        device = None if keys._follows_inputs else keys.seqstart.device
        k_seqinfo = _GappySeqInfo.from_seqlens_gappy(starts, seqlens, paged=True, device=device)
        return paged_type(self.q_seqinfo, k_seqinfo, block_tables, page_size)

    def _band(self) -> varlen.Band:
        return varlen.FULL

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        q_starts = varlen.query_starts(self, batch, q_len, device)
        return varlen.spaced_spec(self, self.k_seqinfo, q_starts, k_len, device, keys_overlap=True)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    """Gappy keys, each sequence causal from the bottom right."""

    def _band(self) -> varlen.Band:
        return varlen.CAUSAL_FROM_BOTTOM_RIGHT
