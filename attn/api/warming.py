"""`warm_up`: compiles, before a server takes requests, every kernel that its steps can meet."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn.bias import SequenceMask
from attn.bias._checks import integer
from attn.core.arithmetic import ceil_div
from attn.core.kinds import EXACT_UP_TO
from attn.core.target import target_of

_PER_SEQUENCE = ("cu_seqlens_k", "key_starts", "key_lengths", "key_ends", "offset")


class _Batch(NamedTuple):
    """The first sequence has the most queries, and the others equally many."""

    sequences: int
    most_queries: int
    other_queries: int
    most_keys: int | None
    pages: int | None = None  # of the table, if not all

    @property
    def tokens(self) -> int:
        return self.most_queries + (self.sequences - 1) * self.other_queries


def warm_up(step: Callable[[int, SequenceMask], object], mask: SequenceMask, max_tokens: int) -> None:
    """Calls `step(tokens, mask)` with packed batches of every size that could select another kernel.

    Args:
        step: Makes a layer's calls as the server does, on so many rows of queries, under the mask that it is given.
            That mask's key lengths are 0, so no cache is read.
        mask: That of the largest batch. Its tables have an entry for each sequence that a batch can hold, and their
            values are not read. Give it `max_seqlen_q` and `max_seqlen_k` if the server's masks have them.
        max_tokens: The most rows of queries in a batch.
    """
    if not isinstance(mask, SequenceMask) or not isinstance(mask.cu_seqlens_q, Tensor) or mask.cu_seqlens_q.numel() < 2:
        raise ValueError("mask must be a SequenceMask whose cu_seqlens_q has room for the most sequences in a batch")
    batches = _batches(mask, mask.cu_seqlens_q.numel() - 1, integer("max_tokens", max_tokens, 1))
    compiles = target_of(mask.cu_seqlens_q.device).is_gpu
    with torch.no_grad():
        for batch in itertools.islice(batches, None if compiles else 1):
            step(batch.tokens, _mask_of(batch, mask))


def _batches(mask: SequenceMask, most_sequences: int, most_tokens: int) -> Iterator[_Batch]:
    """Queries choose tiles, so each class of them is met. Sequences and keys choose only between few and many."""
    most_queries = min(mask.max_seqlen_q or most_tokens, most_tokens)
    counts = {*range(1, min(EXACT_UP_TO, most_queries)), *_powers(2, most_queries)}
    for queries, sequences in itertools.product(sorted(counts), sorted({2, *_powers(4, most_sequences)})):
        sequences = min(sequences, most_sequences, most_tokens - queries + 1)
        others = {1, min(queries, (most_tokens - queries) // (sequences - 1))} if sequences > 1 else {1}
        keys = {max(queries, each) for each in _powers(32, mask.max_seqlen_k)} if mask.max_seqlen_k else [None]
        yield from itertools.starmap(_Batch, itertools.product([sequences], [queries], others, keys))
    # Quantized keys are copied for a long chunk whose keys are not split, and whose table is narrow enough.
    yield _Batch(1, most_queries, 1, most_queries)
    if mask.page_size:
        yield _Batch(1, most_queries, 1, most_queries, ceil_div(most_queries, mask.page_size))


def _powers(base: int, most: int) -> set[int]:
    return {min(base**exponent, most) for exponent in range(most.bit_length() + 1)}


def _mask_of(batch: _Batch, largest: SequenceMask) -> SequenceMask:
    assert largest.cu_seqlens_q is not None
    spare = largest.cu_seqlens_q.numel() - 1 - batch.sequences
    starts = [0, *range(batch.most_queries, batch.tokens + 1, batch.other_queries)]
    changes = {
        name: table.new_zeros(max(table.numel() - spare, 1))
        for name in _PER_SEQUENCE
        if isinstance(table := getattr(largest, name), Tensor)
    }
    return dataclasses.replace(
        largest,
        cu_seqlens_q=largest.cu_seqlens_q.new_tensor(starts),
        block_tables=None if largest.block_tables is None else largest.block_tables[: batch.sequences, : batch.pages],
        max_seqlen_q=largest.max_seqlen_q and batch.most_queries,
        max_seqlen_k=batch.most_keys,
        **changes,  # type: ignore[arg-type]
    )
