"""One validated attention call, in the layout that backends see, and the tensors that they fill."""

import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from attn.core.bound import Bound, least, most, smallest
from attn.core.dropout import Dropout
from attn.core.kinds import SMALLEST_LATE_SCALE
from attn.core.mask import MAX_LENGTH, MaskSpec
from attn.core.records import replaceable
from attn.core.tables import Span, read_tables
from attn.scores.expression import ScoreMod

# Tensor cores truncate each addition to a sum. Over this many terms that costs as much as one rounding to float16.
# bfloat16 is eight times as coarse.
LONG_SUM = 1 << 15


class Coefficients(NamedTuple):
    """What turns the codes of K or V into numbers. Each is shaped like the codes, with groups for the last size."""

    scale: Tensor
    shift: Tensor | None
    small_strides: bool = True  # that fit 31 bits, in bytes


class Problem(NamedTuple):
    """Views of the caller's tensors, `BoundTensor`s in a trace: any strides, any alignment, no dimension empty.

    Query head (g, h) reads KV head (g, h // (H // Hk)). With a paged mask the first two dimensions of
    `key` and `value` are [pages, page_size].

    score = softcap * tanh(scale * q.k / softcap) + bias - slope * |i + o - j|, then `score_mod`, and then the mask.
    """

    query: Tensor  # [B, Mq, G, H, K]
    key: Tensor  # [B, Mk, G, Hk, K]
    value: Tensor  # [B, Mk, G, Hk, Kv]
    mask: MaskSpec
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # contiguous [G * H] in the LSE's dtype: one more logit in each row's denominator
    dropout: Dropout | None = None
    spare_sms: int = 0  # multiprocessors that a persistent kernel leaves to others
    # With these, `key` or `value` holds codes, as in `attn.core.quantized`. Only a forward pass meets them.
    key_coefficients: Coefficients | None = None
    value_coefficients: Coefficients | None = None
    batch_invariant: bool = False  # a sequence's bits must not depend on the others
    # A mixed batch is shared between two kernels by the queries of each sequence. One may skip those with no more
    # than `spare_queries`, and the other must leave alone those with more than `most_queries`.
    spare_queries: int = 0
    most_queries: int = MAX_LENGTH
    mean_queries: int = MAX_LENGTH  # at most, over a packed batch's sequences
    value_in_key: bool = False  # V starts where K does, with the same strides, as in MLA
    score_mod: ScoreMod | None = None

    @property
    def sequences(self) -> int:
        starts: Any = self.mask.q_starts
        if starts is None:
            return self.query.shape[0]
        entries = starts.shape[0]
        if not isinstance(entries, Bound):
            return entries - 1
        return cast(int, Bound("{} - 1", entries, least=entries.least - 1, most=entries.most - 1))

    @property
    def key_capacity(self) -> int:
        """The number of columns, which no sequence's keys may pass."""
        mask = self.mask
        if mask.block_tables is None:
            return self.key.shape[1]
        widths = [dense.shape[-1] for dense in mask.dense_terms if dense.shape[-1] != 1]
        return smallest(mask.block_tables.shape[1] * mask.page_size, *widths)

    @property
    def sharing(self) -> int:
        """The query heads for each KV head."""
        return self.query.shape[3] // self.key.shape[3]

    @property
    def sharing_a_list(self) -> int:
        """The neighbouring query heads that share both a KV head and a list of `mask.indices`."""
        assert self.mask.indices is not None
        return math.gcd(self.sharing, self.query.shape[2] * self.query.shape[3] // self.mask.indices.shape[3])

    @property
    def quantized(self) -> bool:
        return self.key_coefficients is not None or self.value_coefficients is not None

    @property
    def positive_scale(self) -> bool:
        return least(self.scale) > SMALLEST_LATE_SCALE

    # The rest are bounds that the classes of lengths give. They steer choices.

    @property
    def longest_queries(self) -> int:
        return min(most(self.mask.max_q) or MAX_LENGTH, most(self.query.shape[1]))

    @property
    def likely_queries(self) -> int:
        """In each of the sequences that this kernel takes."""
        if self.most_queries < MAX_LENGTH:
            return 1
        return min(self.longest_queries, MAX_LENGTH if self.mask.max_q else self.mean_queries)

    @property
    def longest_keys(self) -> int:
        return min(most(self.mask.max_k) or MAX_LENGTH, most(self.key_capacity))

    @property
    def long_sum(self) -> int:
        return 8 * LONG_SUM if self.query.dtype is torch.bfloat16 else LONG_SUM

    @property
    def sums_many_keys(self) -> bool:
        """Whether a query may see more than `long_sum` keys. A cache's lengths outgrow any bound that the host has."""
        keys = most(self.key_capacity) if self.mask.cached else self.longest_keys
        return min(keys, self.mask.most_in_band) > self.long_sum

    def sums_many_queries(self, heads: int) -> bool:
        """Whether more than `long_sum` queries of so many heads may see a key."""
        return heads * min(self.longest_queries, self.mask.most_in_band) > self.long_sum

    def read_tables(self) -> list[tuple[Span, Span, int]]:
        """Each sequence's queries, keys and offset. This waits for the device, and raises if the tables are bad."""
        return read_tables(self.mask, self.sequences, self.query.shape[1], self.key_capacity, self.key.shape[0])


@replaceable
class Outputs(NamedTuple):
    """What a forward pass fills, every element of it, and what a backward pass reads.

    A row that sees no key gets 0, and an LSE of -inf or its sink.
    """

    out: Tensor  # [B, Mq, G, H, Kv], any strides; its float dtype may differ from the query's
    lse: Tensor | None = None  # contiguous [B, G, H, Mq], natural log, float32 (float64 for float64 inputs)
    # What rounding took from `lse`: (row maximum - lse) + log(sum), or 0 for an empty row. A probability is
    # exp((score - lse) - lse_residual). Asked for under a tensor bias, where finfo.min swallows log(sum).
    lse_residual: Tensor | None = None


class OutputGradients(NamedTuple):
    """The gradients that reach a backward pass."""

    dout: Tensor  # like `out`, in the query's dtype, any strides
    dlse: Tensor | None = None  # like `lse`


class Gradients(NamedTuple):
    """What a backward pass fills, every element of it: keys that no query sees get 0."""

    dq: Tensor  # each contiguous, with the shape and dtype of its tensor in the Problem
    dk: Tensor
    dv: Tensor
    delta: Tensor  # like `lse`: sum(dout * out) - dlse of each row, from which the sinks' gradient follows
    dbias: Tensor | None = None  # summed over the dimensions in which `mask.bias` is broadcast
    # For each of `score_mod.tensors`, None or a contiguous tensor like it in the LSE's dtype, to zero and sum into.
    dcaptured: tuple[Tensor | None, ...] = ()


class Tangents(NamedTuple):
    """What a tangent pass pushes forward. Each is shaped like its tensor in the Problem, or None for zero."""

    query: Tensor | None  # these three in the query's dtype, with any strides
    key: Tensor | None
    value: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None
    second_bias: Tensor | None
