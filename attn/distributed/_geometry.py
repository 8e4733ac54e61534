"""The mask over the whole sequence as the host knows it, and what it leaves visible in any rectangle of scores."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from attn.bias import BlockDiagonalMask
from attn.bias._base import _CombinedBias, is_user_defined
from attn.core.mask import MAX_LENGTH, MaskSpec
from attn.ops.layout import has_score_terms


class Area(NamedTuple):
    """Queries and keys of one sequence, as positions. Query i is level with key i + diagonal."""

    sequence: int
    queries: range
    keys: range
    diagonal: int


class Geometry(NamedTuple):
    areas: tuple[Area, ...]  # one for each sequence, or one for all if no table tells them apart
    left: int
    right: int
    packed: bool
    positional: bool  # scores depend on where they lie, not only on whether they are hidden

    def visible(self, queries: range, keys: range) -> list[Area]:
        """The smallest area of each sequence that holds all that these queries see of these keys."""
        found = []
        for sequence, own_queries, own_keys, diagonal in self.areas:
            if own_queries.start >= queries.stop or own_queries.stop <= queries.start:
                continue
            low, high = diagonal - self.left, diagonal + self.right
            rows, columns = overlap(queries, own_queries), overlap(keys, own_keys)
            seeing = overlap(rows, range(columns.start - high, columns.stop - low))
            seen = overlap(columns, range(rows.start + low, rows.stop + high))
            if seeing and seen:
                found.append(Area(sequence, seeing, seen, diagonal))
        return found

    def scores_in(self, area: Area) -> int:
        """An estimate, from the middle row."""
        level = area.queries[len(area.queries) // 2] + area.diagonal
        return len(area.queries) * len(overlap(area.keys, range(level - self.left, level + self.right + 1)))


def overlap(span: range, bounds: range) -> range:
    """Lies within `bounds` even when it is empty."""
    start = min(max(span.start, bounds.start), bounds.stop)
    return range(start, max(start, min(span.stop, bounds.stop)))


def hull(spans: Iterable[range]) -> range:
    filled = [span for span in spans if span]
    return range(min(span.start for span in filled), max(span.stop for span in filled)) if filled else range(0)


def geometry_of(attn_bias: Any, mask: MaskSpec, batch: int, queries: int, keys: int) -> Geometry:
    """Waits for the device if it alone knows the tables."""
    count = batch if mask.ragged_keys or mask.offsets is not None else 1
    if mask.q_starts is not None:
        count = mask.q_starts.shape[0] - 1
    q_spans, k_spans = _known_spans(attn_bias) or _read_spans(mask, count, queries, keys)
    areas = []
    for sequence, offset in enumerate(_read(mask.offsets, count, 0)):
        rows, columns = overlap(range(*q_spans[sequence]), range(queries)), range(*k_spans[sequence])
        columns = overlap(columns, range(keys))
        corner = columns.stop - rows.stop if mask.bottom_right else columns.start - rows.start
        areas.append(Area(sequence, rows, columns, corner + mask.offset + max(-MAX_LENGTH, min(offset, MAX_LENGTH))))
    return Geometry(tuple(areas), mask.left, mask.right, mask.packed, has_score_terms(mask))


_Spans = list[tuple[int, int]]


def _known_spans(attn_bias: Any) -> tuple[_Spans, _Spans] | None:
    mask = attn_bias.mask if isinstance(attn_bias, _CombinedBias) else attn_bias
    if not isinstance(mask, BlockDiagonalMask) or is_user_defined(mask):
        return None
    if not (mask.q_seqinfo._is_current() and mask.k_seqinfo._is_current()):
        return None
    return list(mask.q_seqinfo.intervals()), list(mask.k_seqinfo.intervals())


def _read_spans(mask: MaskSpec, count: int, queries: int, keys: int) -> tuple[_Spans, _Spans]:
    q_spans = [(0, queries)] * count if mask.q_starts is None else list(pairwise(mask.q_starts.tolist()))
    starts = [min(max(start, 0), keys) for start in _read(mask.k_starts, count, 0)]
    ends = _read(mask.k_starts[1:] if mask.k_cumulative and mask.k_starts is not None else mask.k_ends, count, keys)
    if mask.k_ends is None and mask.k_lengths is not None:
        ends = [start + length for start, length in zip(starts, _read(mask.k_lengths, count, 0), strict=True)]
    return q_spans, list(zip(starts, ends, strict=True))


def _read(table: Tensor | None, count: int, default: int) -> list[int]:
    return [default] * count if table is None else table[:count].tolist()
