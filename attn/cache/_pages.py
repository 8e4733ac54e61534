"""Which pages each sequence holds. This is bookkeeping on the host: no tensor is touched."""

from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from attn.cache import _checks as checks
from attn.core.arithmetic import ceil_div


class OutOfPages(RuntimeError):
    """A reservation needs more pages than are free. The cache is as it was."""

    def __init__(self, needed: int, free: int) -> None:
        super().__init__(needed, free)
        self.needed, self.free = needed, free

    def __str__(self) -> str:
        return f"the new tokens need {self.needed} pages and {self.free} are free: free a sequence, or reserve fewer"


class Copy(NamedTuple):
    source: int
    target: int


@dataclass
class Holding:
    length: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # an array goes into a table at memcpy's speed


class PagePool:
    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.free = list(reversed(range(pages)))
        self.holders = [0] * pages
        self.sequences: dict[int, Holding] = {}
        self._next_id = 0  # Ids are never reused, so a stale one is an error and not another request's tokens.

    def __getitem__(self, sequence: int) -> Holding:
        if type(sequence) is not int or sequence not in self.sequences:
            raise ValueError(f"sequence {sequence!r} is not in the cache: it was freed, or never allocated")
        return self.sequences[sequence]

    def add(self, holding: Holding) -> int:
        for page in holding.pages:
            self.holders[page] += 1
        sequence, self._next_id = self._next_id, self._next_id + 1
        self.sequences[sequence] = holding
        return sequence

    def fork(self, sequence: int, length: int | None) -> int:
        parent = self[sequence]
        length = parent.length if length is None else checks.integer("length", length, 0, parent.length)
        return self.add(Holding(length, parent.pages[: self.pages_for(length)]))

    def truncate(self, sequence: int, length: int) -> None:
        holding = self[sequence]
        holding.length = checks.integer("length", length, 0, holding.length)
        while len(holding.pages) > self.pages_for(holding.length):
            self._release(holding.pages.pop())

    def remove(self, sequence: int) -> None:
        self.truncate(sequence, 0)
        del self.sequences[sequence]

    def grow(self, counts: Mapping[int, int]) -> list[Copy]:
        """Lengthens every sequence or none. Returns the shared pages that must be copied before they are written."""
        copying = self._must_copy(counts)
        needed = len(copying) + sum(
            self.pages_for(self[sequence].length + count) - len(self[sequence].pages)
            for sequence, count in counts.items()
        )
        if needed > len(self.free):
            raise OutOfPages(needed, len(self.free))

        copies = []
        for holding in copying:
            copies.append(Copy(holding.pages[-1], self._take()))
            self._release(holding.pages[-1])
            holding.pages[-1] = copies[-1].target
        for sequence, count in counts.items():
            holding = self[sequence]
            holding.length += count
            while len(holding.pages) < self.pages_for(holding.length):
                holding.pages.append(self._take())
        return copies

    def pages_for(self, length: int) -> int:
        return ceil_div(length, self.page_size)

    def slots(self, holding: Holding, first: int) -> list[int]:
        """Of the tokens from position `first` on."""
        size, pages = self.page_size, holding.pages
        return [pages[position // size] * size + position % size for position in range(first, holding.length)]

    def _must_copy(self, counts: Mapping[int, int]) -> list[Holding]:
        """Those that write into a page that another holds. When all its holders write, the last one keeps it."""
        copying, departed = [], Counter[int]()
        for sequence, count in counts.items():
            holding = self[sequence]
            if count and holding.length % self.page_size:
                page = holding.pages[-1]
                if self.holders[page] - departed[page] > 1:
                    departed[page] += 1
                    copying.append(holding)
        return copying

    def _take(self) -> int:
        page = self.free.pop()
        self.holders[page] = 1
        return page

    def _release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page] == 0:
            self.free.append(page)
