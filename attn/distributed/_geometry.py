"""The mask over the whole sequence as the host knows it, and what it leaves visible in any rectangle of scores."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from attn.bias import BlockDiagonalMask
from attn.bias._base import _CombinedBias, is_user_defined
from attn.core.mask import MaskSpec
from attn.core.tables import Span, diagonals, key_spans, query_spans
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
    sequences = zip(q_spans, k_spans, diagonals(mask, q_spans, k_spans), strict=True)
    for sequence, ((row, nq), (column, nk), offset) in enumerate(sequences):
        areas.append(Area(sequence, range(row, row + nq), range(column, column + nk), column - row + offset))
    return Geometry(tuple(areas), mask.left, mask.right, mask.packed, has_score_terms(mask))


_Spans = list[Span]


def _known_spans(attn_bias: Any) -> tuple[_Spans, _Spans] | None:
    mask = attn_bias.mask if isinstance(attn_bias, _CombinedBias) else attn_bias
    if not isinstance(mask, BlockDiagonalMask) or is_user_defined(mask):
        return None
    if not (mask.q_seqinfo._is_current() and mask.k_seqinfo._is_current()):
        return None
    q, k = ([(start, end - start) for start, end in info.intervals()] for info in (mask.q_seqinfo, mask.k_seqinfo))
    return q, k


def _read_spans(mask: MaskSpec, count: int, queries: int, keys: int) -> tuple[_Spans, _Spans]:
    """This checks them too. The ring makes its own tables, so no kernel would see what is wrong."""
    q_spans = query_spans(mask, count, queries)
    return q_spans, key_spans(mask, q_spans, keys)
