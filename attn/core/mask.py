"""`MaskSpec`: the one description that every mask and bias lowers to."""

import math
from collections.abc import Callable, Hashable
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from attn.core import kinds
from attn.core.arithmetic import ceil_div
from attn.core.bound import Bound, most
from attn.core.kinds import ANY_TENSOR, BOUND, KEYED, LENGTH
from attn.core.records import replaceable

# Lengths and offsets up to MAX_LENGTH, with band sides up to UNBOUNDED, keep `i + o + right` inside int32.
MAX_LENGTH = 1 << 28
UNBOUNDED = 1 << 30
RULE_BLOCK = 64  # the rows and columns of a block of `rule_blocks`: one word of bits each way
MIN_SPARSE_BLOCK, MAX_SPARSE_BLOCK = 16, 256
HIDDEN, FULL = 0, 1  # the first two of `rule_bitmaps`


def _side_class(side: int) -> int:
    """The most that it may be."""
    return UNBOUNDED if side >= UNBOUNDED else (1 << max(side, 0).bit_length()) - 1


def _restore_side(found: int, source: Bound) -> Any:
    return UNBOUNDED if found == UNBOUNDED else Bound("{}", source, most=found)


def _starts_class(starts: Tensor, query: Tensor) -> Hashable:
    """With the queries of an average sequence."""
    return kinds.tensor_class(starts, 1, kinds.length_class(ceil_div(query.shape[1], max(starts.shape[0] - 1, 1))))


def _dense_class(dense: Tensor, query: Tensor, key: Tensor, block_tables: Tensor | None, page_size: int) -> Hashable:
    batch, rows, *heads, _ = query.shape
    keys = key.shape[1] if block_tables is None else block_tables.shape[1] * page_size
    return kinds.tensor_class(dense, dense.ndim, kinds.compared(dense.shape, (batch, *heads, rows, keys)))


def _slopes_class(slopes: Tensor, query: Tensor, q_starts: Tensor | None) -> Hashable:
    sequences = query.shape[0] if q_starts is None else q_starts.shape[0] - 1
    return kinds.tensor_class(slopes, slopes.ndim - 1, slopes.shape[0] == sequences)


def _blocks_class(blocks: Tensor, query: Tensor, q_starts: Tensor | None) -> Hashable:
    sequences = query.shape[0] if q_starts is None else q_starts.shape[0] - 1
    heads = query.shape[2:-1]
    fits = kinds.compared(blocks.shape[:-2], (sequences, *heads)), blocks.shape[0] == sequences
    return kinds.tensor_class(blocks, blocks.ndim, (fits, blocks.shape[1] == math.prod(heads)))


def _indices_class(indices: Tensor, query: Tensor) -> Hashable:
    lists = indices.shape[2] if indices.ndim == 4 else 1
    return kinds.tensor_class(indices, indices.ndim, (indices.shape[:2] == query.shape[:2], lists))


_Side = Annotated[int, kinds.Kind(_side_class, _restore_side)]
_Table = Annotated[Tensor | None, ANY_TENSOR]
_Dense = Annotated[Tensor | None, kinds.tensor(_dense_class, "query", "key", "block_tables", "page_size")]
_Blocks = Annotated[Tensor | None, kinds.tensor(_blocks_class, "query", "q_starts")]


@replaceable
class MaskSpec(NamedTuple):
    """Which keys each query sees, and what is added to their scores.

    A call holds n sequences. Without `q_starts`, sequence s is batch element s, with all its query rows.
    With it the batch is 1 and sequence s owns rows `q_starts[s]` to `q_starts[s + 1]`; a row that no
    sequence owns sees no key.

    The keys of s are the columns from `start` to `end`:

        start = k_starts[s], or 0
        end   = start + k_lengths[s], or k_ends[s], or with `k_cumulative` k_starts[s + 1], or the key capacity

    Unpaged, column c is row c of K and V. Paged, it is row `c % page_size` of page
    `block_tables[s, c // page_size]`.

    With nq queries and nk keys, each counted from 0 inside the sequence, query i sees key j when

        i + o - left <= j <= i + o + right,   o = (nk - nq if bottom_right else 0) + offset + offsets[s]

    Tables are int32 tensors on the call's device, contiguous in their last dimension, with at least n
    entries. Their values may change between launches, so nothing derived from them is kept.
    `attn.core.tables` says which values describe the tensors. `offsets` are clamped to +-MAX_LENGTH.
    """

    left: _Side = UNBOUNDED
    right: _Side = UNBOUNDED
    bottom_right: Annotated[bool, KEYED] = True
    offset: Annotated[int, BOUND] = 0
    offsets: _Table = None

    # Exactly n + 1 entries, ascending.
    q_starts: Annotated[Tensor | None, kinds.tensor(_starts_class, "query")] = None
    k_starts: _Table = None
    k_ends: _Table = None
    k_lengths: _Table = None
    block_tables: _Table = None  # [n, pages of a sequence]
    page_size: Annotated[int, KEYED] = 0
    # Two sequences may share rows of K and V, so dK and dV must accumulate.
    keys_overlap: Annotated[bool, KEYED] = False
    # The host's bounds on nq and nk, or 0 if it has none. They steer plans; no result depends on them.
    max_q: Annotated[int, LENGTH] = 0
    max_k: Annotated[int, LENGTH] = 0
    # `k_starts` has n + 1 ascending entries, and no sequence's keys may pass the start of the next.
    k_cumulative: Annotated[bool, KEYED] = False

    # These three are indexed [batch, group, head, query row, column]. In a Problem they have five dimensions,
    # each full or 1; from `attn.bias` they come as the user gave them.
    bias: _Dense = None  # any float dtype, added to the scores
    second_bias: _Dense = None  # beside a `bias` with which its sum would be larger than either
    keep: _Dense = None  # bool, True keeps the key
    # Subtracts slope * |i + o - j|. In a Problem: float32 [n, groups * heads], any strides.
    slopes: Annotated[Tensor | None, kinds.tensor(_slopes_class, "query", "q_starts")] = None

    # Two masks by blocks, indexed by sequence and by `i` and `j` inside it. A key is seen if all the masks allow it.
    # int32 [n or 1, groups * heads or 1, query blocks, key blocks], last stride 1: places in `rule_bitmaps`. A block at
    # the edge is FULL if it is so inside the covered lengths.
    rule_blocks: _Blocks = None
    # Contiguous int64 [entries, 2, RULE_BLOCK]. Bit c of [e, 0, r], and bit r of [e, 1, c]: row r sees column c.
    rule_bitmaps: Annotated[Tensor | None, kinds.tensor(lambda bitmaps: kinds.tensor_class(bitmaps, 1))] = None
    # bool, any strides, read at each launch. In a Problem [n, groups, heads, query blocks, key blocks], each full or 1.
    sparse_blocks: _Blocks = None
    sparse_rows: Annotated[int, KEYED] = 0  # of a block, from 16 to 256
    sparse_columns: Annotated[int, KEYED] = 0
    # The lengths that these two describe. A longer sequence is a bad table.
    covered_queries: Annotated[int, BOUND] = MAX_LENGTH
    covered_keys: Annotated[int, BOUND] = MAX_LENGTH

    # The `j` that each query row lists: it sees no other, and one twice if it is listed twice. int32 or int64, any
    # strides. In a Problem [batch, query row, 1, lists, k], where equal runs of the query heads share a list.
    indices: Annotated[Tensor | None, kinds.tensor(_indices_class, "query")] = None

    @property
    def by_blocks(self) -> bool:
        return self.rule_blocks is not None or self.sparse_blocks is not None

    @property
    def banded(self) -> bool:
        return most(self.left) < UNBOUNDED or most(self.right) < UNBOUNDED

    @property
    def most_in_band(self) -> int:
        return most(self.left) + most(self.right) + 1

    @property
    def cached(self) -> bool:
        """Whether keys lie in pages, or have lengths of their own."""
        return self.paged or self.k_lengths is not None

    @property
    def dense_terms(self) -> list[Tensor]:
        return [term for term in (self.bias, self.second_bias, self.keep) if term is not None]

    def map_dense(self, change: Callable[[Tensor], Tensor]) -> "MaskSpec":
        bias, second, keep = [
            None if term is None else change(term) for term in (self.bias, self.second_bias, self.keep)
        ]
        return self._replace(bias=bias, second_bias=second, keep=keep)

    def with_biases_swapped(self) -> "MaskSpec":
        """A pass gives the first bias its gradient. Two that both learn are rare enough to take a pass each."""
        return self._replace(bias=self.second_bias, second_bias=self.bias)

    @property
    def places_rows(self) -> bool:
        """Whether it has tables that could disagree with the tensors."""
        return self.packed or self.paged or self.ragged_keys

    @property
    def packed(self) -> bool:
        return self.q_starts is not None

    @property
    def paged(self) -> bool:
        return self.block_tables is not None

    @property
    def ragged_keys(self) -> bool:
        """Whether tables on the device say where a sequence's keys lie."""
        return self.k_starts is not None or self.k_ends is not None or self.k_lengths is not None
