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
from attn.bias._moving import Device
from attn.bias._terms import sparse_spec
from attn.core.mask import MAX_LENGTH, MAX_SPARSE_BLOCK, MIN_SPARSE_BLOCK, MaskSpec


class FunctionMask(AttentionBias):
    """Lets query `i` see key `j` where `mask_mod(b, h, i, j)` is true. Both count from 0 inside sequence `b`.

    The rule is evaluated once, here, and is not kept. Any number of calls and layers can then share the mask.

    Args:
        mask_mod: Any torch code that takes four 0-d int64 tensors, as under `torch.vmap`, and returns a bool.
        queries, keys: The lengths of the longest sequence. Shorter ones use the top left of the mask.
        batch, heads: The number of sequences and of query heads. If None all share a pattern, and `b` or `h` is 0.
        device: Where the rule runs and the mask lies. By default, torch's default device.
    """

    _is_mask: ClassVar[bool] = False
    _by_blocks: ClassVar[bool] = True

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
        batch = 1 if batch is None else checks.integer("batch", batch, 0)
        heads = 1 if heads is None else checks.integer("heads", heads, 0)
        where = torch.empty(0, device=device).device
        self._blocks, self._bitmaps = bitmaps.evaluated(mask_mod, batch, heads, self.queries, self.keys, where)

    def __repr__(self) -> str:
        batch, heads = self._blocks.shape[:2]
        return f"FunctionMask(queries={self.queries}, keys={self.keys}, batch={batch}, heads={heads})"

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        return MaskSpec(
            rule_blocks=self._blocks, rule_bitmaps=self._bitmaps, covered_queries=self.queries, covered_keys=self.keys
        )

    def _merged_with(self, other: Any) -> "FunctionMask | None":
        if not isinstance(other, FunctionMask) or is_user_defined(self) or is_user_defined(other):
            return None
        sizes = zip(self._blocks.shape[:2], other._blocks.shape[:2], strict=True)
        if self._blocks.device != other._blocks.device or any(a != b and a != 1 and b != 1 for a, b in sizes):
            raise MaskError(f"cannot combine {self} on {self._blocks.device} and {other} on {other._blocks.device}")
        both = FunctionMask.__new__(FunctionMask)
        both.queries, both.keys = min(self.queries, other.queries), min(self.keys, other.keys)
        both._blocks, both._bitmaps = bitmaps.intersected(
            (self._blocks, self._bitmaps), (other._blocks, other._bitmaps)
        )
        return both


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
    _by_blocks: ClassVar[bool] = True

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
