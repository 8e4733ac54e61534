"""`SequenceMask`: any layout and band, described by tensors that the caller owns."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attn.bias import _checks as checks
from attn.bias import _steps as steps
from attn.bias._base import AttentionBias, Shape
from attn.bias._checks import MaskError
from attn.core.kinds import EXACT_UP_TO
from attn.core.mask import MAX_LENGTH, UNBOUNDED, MaskSpec
from attn.core.torch_private import is_exporting


@dataclass(eq=False, kw_only=True)
class SequenceMask(AttentionBias):
    """A mask from int32 tensors on the device. They are read at each call: never copied, never waited for.

    With no argument, each of the n batch elements is one sequence and sees all its keys.

    Args:
        cu_seqlens_q: [n + 1]. Packs the queries of n sequences into a batch of 1. If nothing else says where the keys
            are, they are packed the same way.
        cu_seqlens_k: [n + 1]. Packs the keys, when their lengths differ from the queries'.
        key_starts: [n]. Each sequence's first key: a row of K, or with `block_tables` a position. Default 0.
        key_lengths: [n]. The number of keys from there. Default: all the rest.
        key_ends: [n]. Where the keys end, in place of `key_lengths`.
        block_tables: [n, pages]. The pages, of `page_size` keys each, that hold each sequence.
        causal: Hides the keys after the diagonal.
        window_left, window_right: How many keys a query sees before and after the diagonal. Default: all.
        offset: Puts the diagonal of query i at key `i + offset`, both counted inside the sequence. An int, or an
            int32 or int64 tensor with one value or n. By default the last query is on the last key.
        max_seqlen_q, max_seqlen_k: Bounds on a sequence's lengths. They help to plan the launch and change no result.
            Compiled code that is given the mask reads only whether `max_seqlen_q` is at most 1, 2, 4, 8 or 16, so
            larger bounds never recompile it.
    """

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    key_starts: Tensor | None = None
    key_lengths: Tensor | None = None
    key_ends: Tensor | None = None
    block_tables: Tensor | None = None
    page_size: int | None = None
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    offset: int | Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None

    # What compiled code reads of `max_seqlen_q`, to tell a batch of decodes: a power of two up to 16, or else 0.
    _few_queries = 0

    def __post_init__(self) -> None:
        self._check_combination()
        self._band()
        if not torch.compiler.is_compiling() and type(most := self.max_seqlen_q) is int:
            self._few_queries = 1 << (most - 1).bit_length() if 0 < most <= EXACT_UP_TO else 0
        elif isinstance(self.max_seqlen_q, int):  # a constant of the graph, or one of its inputs
            self._few_queries = self.max_seqlen_q

    def __deepcopy__(self, memo: dict[int, Any]) -> "SequenceMask":
        """A copy of a step's mask names the same pages, so it ends with that step."""
        if (facts := steps.facts_of(self.block_tables)) is not None:
            memo[id(facts)] = facts
        memo[id(self)] = twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _check_combination(self) -> None:
        if self.key_lengths is not None and self.key_ends is not None:
            raise MaskError("give key_lengths or key_ends, not both")
        if (self.block_tables is None) != (self.page_size is None):
            raise MaskError(f"block_tables and page_size go together, got page_size={self.page_size}")
        placed = self.key_starts is not None or self.block_tables is not None
        if self.cu_seqlens_k is not None:
            if self.cu_seqlens_q is None:
                raise MaskError("cu_seqlens_k needs cu_seqlens_q; in a batched layout give key_lengths")
            if placed or self.key_ends is not None:
                raise MaskError(
                    "cu_seqlens_k already places the keys: drop it, or key_starts, key_ends and block_tables"
                )
        elif self.cu_seqlens_q is not None and not placed and not (self.key_lengths is None and self.key_ends is None):
            raise MaskError("with cu_seqlens_q, say where the keys start: cu_seqlens_k, key_starts or block_tables")

    def _band(self) -> tuple[int, int]:
        left, right = self.window_left, self.window_right
        if not isinstance(self.causal, bool):
            raise MaskError(f"causal must be a bool, got {self.causal!r}")
        if self.causal:
            if right is not None and right != 0:
                raise MaskError(f"causal=True sees no key after the diagonal, got window_right={right}")
            right = 0
        if left is None and right is None:
            return UNBOUNDED, UNBOUNDED
        return checks.window(UNBOUNDED if left is None else left, UNBOUNDED if right is None else right)

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        self._check_combination()
        q_starts, sequences = self.cu_seqlens_q, batch
        if q_starts is not None:
            checks.single_batch(self, batch)
            sequences = checks.table("cu_seqlens_q", q_starts, device).numel() - 1
            if sequences < 0:
                raise MaskError("cu_seqlens_q must have one entry more than there are sequences, got none")

        starts, ends, lengths = self.key_starts, self.key_ends, self.key_lengths
        for name, table in (("key_starts", starts), ("key_ends", ends), ("key_lengths", lengths)):
            if table is not None:
                checks.table(name, table, device, sequences)
        page_size = 0
        if self.block_tables is not None:
            page_size = checks.integer("page_size", self.page_size, 1)
            checks.pages(self.block_tables, page_size, sequences, k_len, device)
            steps.check_not_ended("attn_bias", self.block_tables)
            steps.check_rows(q_starts, q_len)
        # Only batch elements and ranges laid end to end are certain to be apart.
        overlap = self.block_tables is not None or (q_starts is not None and starts is not None)
        cumulative = False
        if q_starts is not None and not overlap:
            starts, cumulative = self._packed_keys(q_starts, q_len, k_len, device), True

        left, right = self._band()
        offset, offsets = self._offsets(sequences, device)
        max_q, max_k = self._bounds()
        return MaskSpec(
            left, right, self.offset is None, offset, offsets, q_starts, starts, ends, lengths, self.block_tables,
            page_size, overlap, max_q, max_k, cumulative,
        )  # fmt: skip

    def _packed_keys(self, q_starts: Tensor, q_len: int, k_len: int, device: torch.device | None) -> Tensor:
        if self.cu_seqlens_k is not None:
            return checks.table("cu_seqlens_k", self.cu_seqlens_k, device, q_starts.numel())
        if q_len != k_len:
            raise MaskError(f"query has {q_len} rows and key has {k_len}, so cu_seqlens_k is needed")
        return q_starts

    def _offsets(self, sequences: int, device: torch.device | None) -> tuple[int, Tensor | None]:
        offset = self.offset
        if offset is None:
            return 0, None
        if not isinstance(offset, Tensor):
            return checks.integer("offset", offset, -MAX_LENGTH, MAX_LENGTH), None
        # A static cache keeps its position as one int64. Converting it at each call sees changes in place too.
        if offset.dtype == torch.int64:
            offset = offset.clamp(-MAX_LENGTH, MAX_LENGTH).int()
        if offset.ndim == 0 or (offset.ndim == 1 and offset.numel() == 1):
            offset = offset.expand(sequences).contiguous()
        return 0, checks.table("offset", offset, device, sequences)

    def _bounds(self) -> tuple[int, int]:
        """A graph that read them might be tied to their values. A stored program serves all lengths."""
        if is_exporting() or torch.jit.is_tracing():
            return 0, 0
        if torch.compiler.is_compiling():
            return checks.integer("max_seqlen_q", self._few_queries, 0), 0
        max_q, max_k = self.max_seqlen_q, self.max_seqlen_k
        return (
            0 if max_q is None else checks.integer("max_seqlen_q", max_q, 0),
            0 if max_k is None else checks.integer("max_seqlen_k", max_k, 0),
        )

    def _dense_spec(self, shape: Shape, dtype: torch.dtype, device: torch.device | str) -> tuple[MaskSpec, Shape]:
        batch = shape[0] if len(shape) > 2 and self.cu_seqlens_q is None else 1
        return self._spec(batch, shape[-2], shape[-1], None), shape
