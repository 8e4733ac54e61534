"""Masks for sequences whose queries and keys are both packed end to end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from attn.bias import _checks as checks
from attn.bias import _varlen as varlen
from attn.bias._base import AttentionBias, check_derivable
from attn.bias._checks import MaskError
from attn.bias._moving import Device
from attn.bias._seqinfo import _SeqLenInfo
from attn.core.mask import UNBOUNDED, MaskSpec

_Mask = TypeVar("_Mask", bound="BlockDiagonalMask")


@dataclass(eq=False)
class BlockDiagonalMask(AttentionBias):
    """Sequences packed into a batch of 1. Each query sees all the keys of its own sequence."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo
    _batch_sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        varlen.check_fields(self, _SeqLenInfo)

    @classmethod
    def from_seqlens(
        cls: type[_Mask],
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int] | None = None,
        *,
        device: Device | None = None,
        **window: int,
    ) -> _Mask:
        """Makes the mask from each sequence's number of queries, and of keys if that differs.

        The two local classes also need `window_size`. With no `device`, the lengths go to the current GPU if there is
        one, and the mask also serves inputs on other devices.
        """
        q_seqinfo = k_seqinfo = varlen.queries(q_seqlen, device)
        if kv_seqlen is not None:
            k_seqinfo = _SeqLenInfo.from_seqlens(checks.lengths("kv_seqlen", kv_seqlen), device=device)
        return cls(q_seqinfo, k_seqinfo, **varlen.window_fields(cls, window))

    @classmethod
    def from_tensor_list(cls: type[_Mask], tensors: Sequence[Tensor], **window: int) -> tuple[_Mask, Tensor]:
        """Packs [batch, length, ...] tensors into one [1, total, ...]. `split` undoes it."""
        packed, seqlens = _pack("tensors", tensors)
        mask = cls.from_seqlens(seqlens, None, device=packed.device, **window)
        mask._batch_sizes = [tensor.shape[0] for tensor in tensors]
        return mask, packed

    @classmethod
    def from_tensor_lists_qkv(
        cls: type[_Mask],
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
        **window: int,
    ) -> tuple[_Mask, Tensor, Tensor, Tensor | None]:
        """`from_tensor_list` for queries and keys of different lengths."""
        query, q_seqlen = _pack("tensors_q", tensors_q)
        key, kv_seqlen = _pack("tensors_k", tensors_k)
        _check_alike("batch sizes", "tensors_q", tensors_q, tensors_k, dims=1)
        value = None
        if tensors_v is not None:
            value, _ = _pack("tensors_v", tensors_v)
            _check_alike("batch sizes and lengths", "tensors_v", tensors_v, tensors_k, dims=2)
        mask = cls.from_seqlens(q_seqlen, kv_seqlen, device=query.device, **window)
        mask._batch_sizes = [tensor.shape[0] for tensor in tensors_q]
        return mask, query, key, value

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        """`split` for a tensor with a row for each query."""
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        """`split` for a tensor with a row for each key."""
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Cuts [1, total, ...] back into its sequences, or into the batches given to `from_tensor_list`."""
        if not self._has_equal_lengths():
            raise MaskError("queries and keys have different lengths; use split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        """The same sequences, each causal from the top left. It refuses to drop a window or to move a diagonal."""
        self._check_keeps_window("make_causal")
        self._check_keeps_diagonal("make_causal")
        return BlockDiagonalCausalMask(*self._layout())

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        """The same sequences, each causal from the bottom right. It refuses to drop a window."""
        self._check_keeps_window("make_causal_from_bottomright")
        return BlockDiagonalCausalFromBottomRightMask(*self._layout())

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        """The same sequences, where each query sees `window_size` keys that end on the top-left diagonal."""
        self._check_keeps_diagonal("make_local_attention")
        return BlockDiagonalCausalLocalAttentionMask(*self._layout(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        """The same sequences, where each query sees `window_size` keys that end on the bottom-right diagonal."""
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._layout(), window_size)

    def _layout(self) -> tuple[_SeqLenInfo, _SeqLenInfo, Sequence[int] | None]:
        check_derivable(self)
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes

    def _has_equal_lengths(self) -> bool:
        queries, keys = self.q_seqinfo, self.k_seqinfo
        return queries is keys or queries._values("seqstart") == keys._values("seqstart")

    def _check_keeps_window(self, method: str) -> None:
        if self._band()[0] < UNBOUNDED:
            raise MaskError(f"{method} would drop this mask's window: call it on the mask that has none")

    def _check_keeps_diagonal(self, method: str) -> None:
        if self._band()[1:] == (0, True) and not self._has_equal_lengths():
            raise MaskError(f"{method} would move this mask's diagonal to the top left: use {method}_from_bottomright")

    def _lengths(self) -> Iterator[tuple[int, int]]:
        """Each sequence's queries and keys, unless only the device knows them."""
        known = self.q_seqinfo._is_current() and self.k_seqinfo._is_current()
        spans = zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=False) if known else ()
        return ((q_end - q_start, k_end - k_start) for (q_start, q_end), (k_start, k_end) in spans)

    def _band(self) -> varlen.Band:
        return varlen.FULL

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        q_starts = varlen.query_starts(self, batch, q_len, device)
        keys = self.k_seqinfo
        keys._check_rows("key", k_len)
        k_starts = q_starts if keys is self.q_seqinfo else keys._table("seqstart", device, q_starts.numel())
        return varlen.build_spec(self, q_starts, k_starts, None, None, k_cumulative=True)


@dataclass(eq=False)
class BlockDiagonalCausalMask(BlockDiagonalMask):
    """Packed sequences, each causal from the top left."""

    def _band(self) -> varlen.Band:
        return varlen.CAUSAL_FROM_TOP_LEFT


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    """Packed sequences, each causal from the top left, seeing `_window_size` keys that end on the diagonal."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for nq, nk in self._lengths():
            if checks.is_violated(nq - self._window_size >= nk):
                raise MaskError(f"window_size {self._window_size} leaves the last of {nq} queries none of {nk} keys")

    def _band(self) -> varlen.Band:
        return checks.causal_reach(self._window_size), 0, False


@dataclass(eq=False)
class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    """Packed sequences, each causal from the bottom right. None may have fewer keys than queries."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for nq, nk in self._lengths():
            if checks.is_violated(nk < nq):
                raise MaskError(f"kv_seqlen must be at least q_seqlen, got a sequence of {nk} keys and {nq} queries")

    def _band(self) -> varlen.Band:
        return varlen.CAUSAL_FROM_BOTTOM_RIGHT


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    """Packed sequences, each causal from the bottom right, seeing `_window_size` keys that end on the diagonal."""

    _window_size: int = 0

    def _band(self) -> varlen.Band:
        return checks.causal_reach(self._window_size), 0, True


def _pack(name: str, tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    shapes = [list(tensor.shape) for tensor in tensors]
    if not shapes or any(len(shape) < 2 or shape[2:] != shapes[0][2:] for shape in shapes):
        raise MaskError(f"{name} must be one or more [batch, length, ...] tensors that end alike, got {shapes}")
    seqlens = [shape[1] for shape in shapes for _ in range(shape[0])]
    return torch.cat([tensor.flatten(0, 1) for tensor in tensors])[None], seqlens


def _check_alike(what: str, name: str, tensors: Sequence[Tensor], keys: Sequence[Tensor], dims: int) -> None:
    given, expected = ([list(tensor.shape[:dims]) for tensor in group] for group in (tensors, keys))
    if given != expected:
        raise MaskError(f"{name} and tensors_k must have the same {what}, got {given} and {expected}")
