"""Which pages each sequence holds. This is bookkeeping on the host: no tensor is touched."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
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


class Holding(NamedTuple):
    """Never changed, only replaced."""

    length: int
    pages: "array[int]"  # an array goes into a table at memcpy's speed
    latest: int = 0  # the position at which its latest reservation began


class Growth(NamedTuple):
    """What a reservation will change."""

    holdings: dict[int, Holding]
    copies: list[Copy]  # of shared pages, to be made before they are written
    taken: int  # pages from the end of the free list


class PagePool:
    """Each change takes effect in one assignment to `sequences`, so a failure at any moment leaves all of it or none.

    The free list and the counts of holders follow from `sequences`. If a change broke off, they are counted anew.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.sequences: dict[int, Holding] = {}
        self._free = list(reversed(range(pages)))
        self._holders = [0] * pages
        self._changing = False
        self._next_id = 0  # Ids are never reused, so a stale one is an error and not another request's tokens.

    def __getitem__(self, sequence: int) -> Holding:
        if type(sequence) is not int or sequence not in self.sequences:
            raise ValueError(f"sequence {sequence!r} is not in the cache: it was freed, or never allocated")
        return self.sequences[sequence]

    @property
    def free_pages(self) -> int:
        self._recount_if_broken_off()
        return len(self._free)

    def allocate(self) -> int:
        return self._add(Holding(0, array("i")))

    def fork(self, sequence: int, length: int | None) -> int:
        return self._add(self[sequence] if length is None else self._prefix(sequence, length))

    def truncate(self, sequence: int, length: int) -> None:
        kept = self._prefix(sequence, length)
        self._begin()
        self._release(self[sequence].pages[len(kept.pages) :])
        self.sequences[sequence], self._changing = kept, False

    def remove(self, sequence: int) -> None:
        pages = self[sequence].pages
        self._begin()
        self._release(pages)
        del self.sequences[sequence]
        self._changing = False

    def plan(self, counts: Mapping[int, int]) -> Growth:
        """How to lengthen the sequences. Nothing changes until `grow`."""
        free, before = self.free_pages, {sequence: self[sequence] for sequence in counts}
        copying = self._must_copy({sequence: before[sequence] for sequence, count in counts.items() if count})
        missing = [
            self.pages_for(length + counts[sequence]) - len(pages) + (sequence in copying)
            for sequence, (length, pages, _) in before.items()
        ]
        if (needed := sum(missing)) > free:
            raise OutOfPages(needed, free)

        holdings, copies, supply = {}, [], reversed(self._free)
        for (sequence, (length, pages, latest)), wanted in zip(before.items(), missing, strict=True):
            if wanted:
                new = array("i", islice(supply, wanted))
                if sequence in copying:
                    copies.append(Copy(pages[-1], new[0]))
                    pages = pages[:-1]
                pages = pages + new
            holdings[sequence] = Holding(length + counts[sequence], pages, length if counts[sequence] else latest)
        return Growth(holdings, copies, needed)

    def grow(self, growth: Growth) -> None:
        """Carries out the latest plan."""
        self._begin()
        for _ in range(growth.taken):
            self._holders[self._free.pop()] = 1
        self._release([copy.source for copy in growth.copies])
        self.sequences.update(growth.holdings)
        self._changing = False

    def pages_for(self, length: int) -> int:
        return ceil_div(length, self.page_size)

    def slots(self, holding: Holding, positions: Iterable[int]) -> list[int]:
        size, pages = self.page_size, holding.pages
        return [pages[position // size] * size + position % size for position in positions]

    def _prefix(self, sequence: int, length: int) -> Holding:
        whole = self[sequence]
        length = checks.integer("length", length, 0, whole.length)
        return Holding(length, whole.pages[: self.pages_for(length)], whole.latest)

    def _add(self, holding: Holding) -> int:
        sequence, self._next_id = self._next_id, self._next_id + 1
        self._begin()
        for page in holding.pages:
            self._holders[page] += 1
        self.sequences[sequence], self._changing = holding, False
        return sequence

    def _must_copy(self, writers: Mapping[int, Holding]) -> set[int]:
        """Those that write into a page that another holds.

        When all its holders write, the longest keeps it, so that no new slot is one that holds a token yet.
        """
        sharing = [
            (length, sequence, pages[-1])
            for sequence, (length, pages, _) in writers.items()
            if length % self.page_size and self._holders[pages[-1]] > 1
        ]
        copying, departed = set(), Counter[int]()
        for _, sequence, page in sorted(sharing):
            if self._holders[page] - departed[page] > 1:
                departed[page] += 1
                copying.add(sequence)
        return copying

    def _release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                self._free.append(page)

    def _begin(self) -> None:
        self._recount_if_broken_off()
        self._changing = True

    def _recount_if_broken_off(self) -> None:
        if self._changing:
            held = Counter(chain.from_iterable(holding.pages for holding in self.sequences.values()))
            self._holders = [held[page] for page in range(len(self._holders))]
            self._free = [page for page in reversed(range(len(self._holders))) if page not in held]
            self._changing = False
