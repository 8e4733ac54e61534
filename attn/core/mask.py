"""`MaskSpec`: the one description that every mask and bias lowers to."""

from typing import NamedTuple

from torch import Tensor

# Lengths and offsets up to MAX_LENGTH, with band sides up to UNBOUNDED, keep `i + o + right` inside int32.
MAX_LENGTH = 1 << 28
UNBOUNDED = 1 << 30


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

    left: int = UNBOUNDED
    right: int = UNBOUNDED
    bottom_right: bool = True
    offset: int = 0
    offsets: Tensor | None = None

    q_starts: Tensor | None = None  # exactly n + 1 entries, ascending
    k_starts: Tensor | None = None
    k_ends: Tensor | None = None
    k_lengths: Tensor | None = None
    block_tables: Tensor | None = None  # [n, pages of a sequence]
    page_size: int = 0
    # Two sequences may share rows of K and V, so dK and dV must accumulate.
    keys_overlap: bool = False
    # The host's bounds on nq and nk, or 0 if it has none. They steer plans; no result depends on them.
    max_q: int = 0
    max_k: int = 0
    # `k_starts` has n + 1 ascending entries, and no sequence's keys may pass the start of the next.
    k_cumulative: bool = False

    # These three are indexed [batch, group, head, query row, column]. In a Problem they have five dimensions,
    # each full or 1; from `attn.bias` they come as the user gave them.
    bias: Tensor | None = None  # any float dtype, added to the scores
    second_bias: Tensor | None = None  # beside a `bias` with which its sum would be larger than either
    keep: Tensor | None = None  # bool, True keeps the key
    # Subtracts slope * |i + o - j|. In a Problem: float32 [n, groups * heads], any strides.
    slopes: Tensor | None = None

    @property
    def banded(self) -> bool:
        return self.left < UNBOUNDED or self.right < UNBOUNDED

    @property
    def dense_terms(self) -> list[Tensor]:
        return [term for term in (self.bias, self.second_bias, self.keep) if term is not None]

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
