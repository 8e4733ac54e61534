"""`FunctionMask` and `BlockSparseMask`: any pattern, whose hidden blocks the kernels skip."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from attn.bias import _bitmaps as bitmaps
from attn.bias import _checks as checks
from attn.bias._base import AttentionBias, is_user_defined
from attn.bias._checks import MaskError
from attn.bias._moving import Destination, Device
from attn.bias._terms import sparse_spec
from attn.core.mask import MAX_LENGTH, MAX_SPARSE_BLOCK, MIN_SPARSE_BLOCK, MaskSpec
from attn.scores.vectorize import call_on_scalars, take


class FunctionMask(AttentionBias):
    """Lets query `i` see key `j` where `mask_mod(b, h, i, j)` is true. Both count from 0 inside sequence `b`.

    The rule is evaluated once, here, and is not kept. Any number of calls and layers can then share the mask.

    Args:
        mask_mod: Any torch code that takes four 0-d int64 tensors, as under `torch.vmap`, and returns a bool.
        queries, keys: The lengths of the longest sequence. Shorter ones use the top left of the mask.
        batch, heads: The number of sequences and of query heads. With 1, all share the pattern of index 0. With None
            too, but then a call that has several is refused if the rule reads `b` or `h`.
        device: Where the rule runs and the mask lies. If None, beside the tensors that the rule indexes, or else on
            the current GPU if there is one; and then it also serves other devices, for a copy at each call.
    """

    _is_mask: ClassVar[bool] = False
    _unsized = ""  # which of "b" and "h" the rule has read although it was not told how many there are

    def __init__(
        self,
        mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
        queries: int,
        keys: int,
        *,
        batch: int | None = None,
        heads: int | None = None,
        device: Device | None = None,
    ) -> None:
        if not callable(mask_mod):
            raise MaskError(f"mask_mod must be a function of (b, h, i, j), got {type(mask_mod).__name__}")
        self.queries = checks.integer("queries", queries, 0, MAX_LENGTH)
        self.keys = checks.integer("keys", keys, 0, MAX_LENGTH)
        if torch.jit.is_tracing():
            raise NotImplementedError("torch.jit.trace cannot record how a FunctionMask is made: use torch.export")
        unsized = [place for place, size in enumerate((batch, heads)) if size is None]
        unread = set(unsized)
        batch = 1 if batch is None else checks.integer("batch", batch, 0)
        heads = 1 if heads is None else checks.integer("heads", heads, 0)
        self._follows_inputs = device is None
        where = torch.empty(0, device=_device_for(mask_mod) if device is None else device).device
        # A mask that is made in inference mode may later be saved for a backward pass.
        with torch.inference_mode(False), torch.no_grad():
            sizes = batch, heads, self.queries, self.keys
            self._blocks, self._bitmaps = bitmaps.evaluated(mask_mod, *sizes, where, unread)
        self._unsized = "".join(["bh"[place] for place in unsized if place not in unread])

    def __repr__(self) -> str:
        batch, heads = self._blocks.shape[:2]
        return f"FunctionMask(queries={self.queries}, keys={self.keys}, batch={batch}, heads={heads})"

    def to(self, device: Destination) -> "FunctionMask":
        twin = super().to(device)
        twin._follows_inputs = self._follows_inputs and isinstance(device, torch.dtype)
        return twin

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        blocks, words = self._tables(device)
        return MaskSpec(rule_blocks=blocks, rule_bitmaps=words, covered_queries=self.queries, covered_keys=self.keys)

    def _tables(self, device: torch.device | None) -> tuple[Tensor, Tensor]:
        if self._follows_inputs and device is not None and device != self._blocks.device:
            return self._blocks.to(device), self._bitmaps.to(device)
        return self._blocks, self._bitmaps

    def _merged_with(self, other: Any) -> "FunctionMask | None":
        if not isinstance(other, FunctionMask) or is_user_defined(self) or is_user_defined(other):
            return None
        device = (other if self._follows_inputs else self)._blocks.device
        own, others = self._tables(device), other._tables(device)
        sizes = zip(self._blocks.shape[:2], other._blocks.shape[:2], strict=True)
        if own[0].device != others[0].device or any(a != b and a != 1 and b != 1 for a, b in sizes):
            raise MaskError(f"cannot combine {self} on {own[0].device} and {other} on {others[0].device}")
        both = FunctionMask.__new__(FunctionMask)
        both.queries, both.keys = min(self.queries, other.queries), min(self.keys, other.keys)
        both._follows_inputs = self._follows_inputs and other._follows_inputs
        both._unsized = self._unsized + other._unsized
        with torch.inference_mode(False):
            both._blocks, both._bitmaps = bitmaps.intersected(own, others)
        return both


def _device_for(rule: Callable[..., Any]) -> Device:
    devices = []

    def noting(tensor: Tensor, index: Any) -> Tensor:
        devices.append(tensor.device)
        return take(torch.ones((), dtype=tensor.dtype, device="cpu").expand(tensor.shape), index)

    try:  # noqa: SIM105 (for Dynamo)
        call_on_scalars(rule, [torch.ones((), dtype=torch.int64, device="cpu")] * 4, noting)
    except (IndexError, RuntimeError):  # the real evaluation says what is wrong, if anything is
        pass
    return devices[0] if devices else "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(eq=False)
class BlockSparseMask(AttentionBias):
    """Lets a block of queries see the blocks of keys where `blocks` is True. Blocks start where their sequence does.

    Args:
        blocks: bool [..., query blocks, key blocks], which broadcasts as a tensor bias does. It is read on the device
            at each call: never copied, never waited for.
        block_size: From 16 to 256, or a pair (queries, keys) of such.
    """

    blocks: Tensor
    block_size: int | tuple[int, int]

    _is_mask: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._spec(0, 0, 0, None)

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        blocks, size = self.blocks, self.block_size
        if not isinstance(blocks, Tensor):
            raise MaskError(f"blocks must be a bool tensor, got {type(blocks).__name__}")
        if blocks.dtype != torch.bool or not 2 <= blocks.ndim <= 5:
            raise MaskError(
                f"blocks must be bool, [..., query blocks, key blocks], got {blocks.dtype} {list(blocks.shape)}"
            )
        pair = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
        rows, columns = [checks.integer("block_size", each, MIN_SPARSE_BLOCK, MAX_SPARSE_BLOCK) for each in pair]
        return sparse_spec(blocks, rows, columns)
