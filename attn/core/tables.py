"""A mask's tables as the host reads them, where that waits for nothing or the caller waits anyway.

This is the rule by which kernels, which cannot raise, make rows NaN.
"""

from itertools import pairwise

import torch
from torch import Tensor

from attn.core.mask import MAX_LENGTH, MaskSpec

Span = tuple[int, int]  # a first index and a length


def query_spans(mask: MaskSpec, count: int, rows: int) -> list[Span]:
    """Of each of `count` sequences, among `rows` rows of queries."""
    if mask.q_starts is None:
        return [(0, rows)] * count
    starts = _ascending("cu_seqlens_q", mask.q_starts, count)
    if starts[0] != 0:
        raise ValueError(f"attn_bias's cu_seqlens_q must start with 0, not {starts[0]}")
    if starts[-1] > rows:
        raise ValueError(f"attn_bias's cu_seqlens_q covers {starts[-1]} rows of query, but query has {rows}")
    return [(start, end - start) for start, end in pairwise(starts)]


def key_spans(mask: MaskSpec, queries: list[Span], capacity: int) -> list[Span]:
    """Of each sequence, among `capacity` columns. One with no query is padding, whose entries may be anything."""
    count = len(queries)
    if mask.k_cumulative and mask.k_starts is not None:
        *starts, _ = edges = _ascending("cu_seqlens_k", mask.k_starts, count)
        ends = edges[1:]
    else:
        starts, ends = _read(mask.k_starts, count, 0), _read(mask.k_ends, count, capacity)
    limits = [max(0, min(end, capacity)) for end in ends] if mask.k_cumulative else [capacity] * count
    if mask.k_lengths is not None:
        ends = [start + length for start, length in zip(starts, _read(mask.k_lengths, count, 0), strict=True)]

    spans = []
    for sequence, (start, end, limit) in enumerate(zip(starts, ends, limits, strict=True)):
        if 0 <= start <= end <= limit:
            spans.append((start, end - start))
        elif queries[sequence][1] == 0:
            spans.append((0, 0))
        else:
            fault = _room(mask, limit, capacity) if 0 <= start <= end else "they may neither be negative nor descend"
            raise ValueError(f"attn_bias gives sequence {sequence} the keys from {start} to {end}, but {fault}")
    return spans


def diagonals(mask: MaskSpec, queries: list[Span], keys: list[Span]) -> list[int]:
    """Each sequence's offset: its query i is level with its key i + offset."""
    own = (max(-MAX_LENGTH, min(offset, MAX_LENGTH)) for offset in _read(mask.offsets, len(queries), 0))
    sequences = zip(queries, keys, own, strict=True)
    return [(nk - nq) * mask.bottom_right + mask.offset + offset for (_, nq), (_, nk), offset in sequences]


def read_tables(mask: MaskSpec, count: int, rows: int, capacity: int, pages: int) -> list[tuple[Span, Span, int]]:
    """Each sequence's queries, keys and offset. Raises ValueError unless the tables describe the tensors."""
    queries = query_spans(mask, count, rows)
    keys = key_spans(mask, queries, capacity)
    sequences = list(zip(queries, keys, diagonals(mask, queries, keys), strict=True))
    for sequence, ((_, nq), (_, nk), _) in enumerate(sequences):
        if nq:
            check_covered(mask, nq, nk, f"sequence {sequence}")
    if mask.block_tables is not None and count:
        seen = [_seen_pages(mask, *sequence) for sequence in sequences]
        _check_pages(mask.block_tables[:count, : max(end for _, end in seen)], seen, pages)
    return sequences


def check_covered(mask: MaskSpec, queries: int, keys: int, holder: str) -> None:
    for what, count, covered in (("queries", queries, mask.covered_queries), ("keys", keys, mask.covered_keys)):
        if count > covered:
            raise ValueError(
                f"attn_bias's FunctionMask or BlockSparseMask covers {covered} {what}, but {holder} has {count}"
            )


def seen_keys(mask: MaskSpec, queries: int, keys: int, offset: int) -> range:
    """Those of a sequence that lie in the band of one of its queries."""
    first = min(max(offset - mask.left, 0), keys)
    return range(first, max(min(queries + offset + mask.right, keys), first))


def _seen_pages(mask: MaskSpec, queries: Span, keys: Span, offset: int) -> tuple[int, int]:
    """The entries of a sequence's page table that hold a key which one of its queries sees."""
    seen = seen_keys(mask, queries[1], keys[1], offset)
    if queries[1] == 0 or not seen:
        return 0, 0
    return (keys[0] + seen[0]) // mask.page_size, (keys[0] + seen[-1]) // mask.page_size + 1


def _check_pages(ids: Tensor, seen: list[tuple[int, int]], pages: int) -> None:
    ids = ids.cpu()
    first, end = torch.tensor(seen, device="cpu")[:, :, None].unbind(1)
    entries = torch.arange(ids.shape[1], device="cpu")
    for sequence, entry in (((ids < 0) | (ids >= pages)) & (first <= entries) & (entries < end)).nonzero().tolist():
        raise ValueError(
            f"attn_bias's block_tables[{sequence}, {entry}] is {int(ids[sequence, entry])}, and holds keys that "
            f"sequence {sequence} sees, but the cache has pages 0 to {pages - 1}"
        )


def _room(mask: MaskSpec, limit: int, capacity: int) -> str:
    if limit < capacity:
        return f"its own rows end at {limit}"
    if mask.block_tables is None:
        return f"key has {capacity} rows"
    if capacity < mask.block_tables.shape[1] * mask.page_size:
        return f"its tensor bias has {capacity} columns"
    return f"block_tables holds {capacity} keys a row"


def _ascending(name: str, table: Tensor, count: int) -> list[int]:
    entries = _read(table, count + 1, 0)
    for index, (entry, later) in enumerate(pairwise(entries)):
        if later < entry:
            raise ValueError(
                f"attn_bias's {name} must be a running total, padded by repeating its last entry, "
                f"but entries {index} and {index + 1} are {entry} and {later}"
            )
    return entries


def _read(table: Tensor | None, count: int, default: int) -> list[int]:
    return [default] * count if table is None else table[:count].tolist()
