"""Records what each warp of one block is doing, cycle by cycle. `benchmarks.timeline` draws it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from attn.backends.cuda.variants import Variant
from attn.core.prepared import CACHE

ACTIVITIES = ("wait", "load", "multiply", "softmax", "gradient", "store")  # as in csrc/sm90/timeline.cuh
_WARPS, _MARKS_PER_WARP, _ACTIVITY_BITS = 16, 2048, 3

AnyVariant = TypeVar("AnyVariant", bound=Variant)

marks: Tensor | None = None


class Span(NamedTuple):
    warp: int
    activity: str
    start: int  # in cycles from the first mark
    end: int


def instrumented(variant: AnyVariant) -> AnyVariant:
    return variant if marks is None else dataclasses.replace(variant, timeline=_MARKS_PER_WARP)


@contextlib.contextmanager
def recording() -> Iterator[list[Span]]:
    """Fills the list, on leaving, with the spans of the one pass that ran inside."""
    global marks
    spans: list[Span] = []
    marks = torch.zeros(_WARPS, _MARKS_PER_WARP, dtype=torch.int32, device="cuda")
    CACHE.clear()  # whose launches have no marks
    try:
        yield spans
        spans += spans_of(marks.tolist())
    finally:
        marks = None
        CACHE.clear()


def spans_of(marks_by_warp: list[list[int]]) -> list[Span]:
    wrap = 1 << (32 - _ACTIVITY_BITS)
    firsts = [row[0] >> _ACTIVITY_BITS for row in marks_by_warp if row[0]]
    # The clock wraps, so the earliest mark is the one from which no other is far ahead.
    origin = min(firsts, key=lambda clock: max((other - clock) % wrap for other in firsts), default=0)
    spans = []
    for warp, row in enumerate(marks_by_warp):
        events = [(((mark >> _ACTIVITY_BITS) - origin) % wrap, mark % (1 << _ACTIVITY_BITS)) for mark in row if mark]
        spans += [Span(warp, ACTIVITIES[kind], at, to) for (at, kind), (to, _) in itertools.pairwise(events)]
    return spans
