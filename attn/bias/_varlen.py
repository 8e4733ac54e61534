"""What the masks over packed queries have in common. These are functions, since the classes' parents are fixed."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from attn.bias import _checks as checks
from attn.bias._checks import MaskError
from attn.bias._moving import Device
from attn.bias._seqinfo import _SeqLenInfo, _SpacedSeqInfo
from attn.core.mask import UNBOUNDED, MaskSpec
from attn.core.torch_private import is_exporting

Band = tuple[int, int, bool]  # The first fields of a MaskSpec: left, right, bottom_right.
FULL: Band = (UNBOUNDED, UNBOUNDED, True)
CAUSAL_FROM_TOP_LEFT: Band = (UNBOUNDED, 0, False)
CAUSAL_FROM_BOTTOM_RIGHT: Band = (UNBOUNDED, 0, True)


class Varlen(Protocol):
    @property
    def q_seqinfo(self) -> _SeqLenInfo: ...

    @property
    def k_seqinfo(self) -> _SeqLenInfo: ...

    def _band(self) -> Band: ...


class _WindowError(MaskError, TypeError):
    """A wrong set of keywords, which xformers reports as a TypeError for some classes and a ValueError for others."""


def window_fields(cls: Any, window: dict[str, int]) -> dict[str, Any]:
    """The constructor's arguments for the window keywords given to `from_seqlens`, which must be all that it has."""
    fields = {name.lstrip("_"): name for name in cls.__dataclass_fields__ if "window" in name}
    if set(window) != set(fields):
        raise _WindowError(f"{cls.__name__} takes {' and '.join(fields) or 'no window'}, got {window or 'none'}")
    return {fields[name]: value for name, value in window.items()}


def queries(q_seqlen: Sequence[int], device: Device | None) -> _SeqLenInfo:
    return _SeqLenInfo.from_seqlens(checks.lengths("q_seqlen", q_seqlen), device=device)


def check_fields(mask: Varlen, key_type: type[_SeqLenInfo]) -> None:
    q, k = mask.q_seqinfo, mask.k_seqinfo
    for name, info, expected in (("q_seqinfo", q, _SeqLenInfo), ("k_seqinfo", k, key_type)):
        if not isinstance(info, expected) or info._TABLES != expected._TABLES:
            raise MaskError(f"{name} must be a {expected.__name__}, got {type(info).__name__}; see from_seqlens")
    if len(q.seqstart) != len(k.seqstart):
        raise MaskError(f"q_seqlen has {len(q.seqstart) - 1} sequences, but kv_seqlen has {len(k.seqstart) - 1}")
    mask._band()


def query_starts(mask: Varlen, batch: int, q_len: int, device: torch.device | None) -> Tensor:
    checks.single_batch(mask, batch)
    mask.q_seqinfo._check_rows("query", q_len)
    return mask.q_seqinfo._table("seqstart", device)


def build_spec(
    mask: Varlen,
    q_starts: Tensor,
    k_starts: Tensor | None,
    k_ends: Tensor | None,
    k_lengths: Tensor | None,
    block_tables: Tensor | None = None,
    page_size: int = 0,
    keys_overlap: bool = False,
    k_cumulative: bool = False,
) -> MaskSpec:
    left, right, bottom_right = mask._band()
    # An exported program would keep the example's bounds for every later input.
    max_q, max_k = (0, 0) if is_exporting() else (mask.q_seqinfo.max_seqlen, mask.k_seqinfo.max_seqlen)
    # Positional, because keywords double the cost.
    return MaskSpec(
        left, right, bottom_right, 0, None, q_starts, k_starts, k_ends, k_lengths, block_tables, page_size,
        keys_overlap, max_q, max_k, k_cumulative,
    )  # fmt: skip


def spaced_spec(
    mask: Varlen, keys: _SpacedSeqInfo, q_starts: Tensor, k_len: int, device: torch.device | None, keys_overlap: bool
) -> MaskSpec:
    """For keys with a start and a length each, in a cache that may have more rows than the mask describes."""
    keys._check_rows("key", k_len, spare_allowed=device is not None)  # `materialize` wants the exact shape.
    sequences = q_starts.numel() - 1
    starts, lengths = keys._table("seqstart", device, sequences + 1), keys._table("seqlen", device, sequences)
    return build_spec(mask, q_starts, starts, None, lengths, None, 0, keys_overlap, not keys_overlap)
