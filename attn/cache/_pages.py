"""Which pages each sequence holds. This is bookkeeping on the host: no tensor is touched."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

from attn.cache import _checks as checks
from attn.core.arithmetic import ceil_div

# Never changed, only replaced. The last holds the last token. An array goes into a table at memcpy's speed.
Pages: TypeAlias = "array[int]"


class OutOfPages(RuntimeError):
    """A reservation needs more pages than are free. Nothing has changed.

    `needed` and `free` count the pages of `layer`, which the other layers with its window share.
    """

    def __init__(self, needed: int, free: int, layer: int = 0) -> None:
        super().__init__(needed, free)
        self.needed, self.free, self.layer = needed, free, layer

    def __str__(self) -> str:
        return (
            f"the new tokens need {self.needed} pages and {self.free} are free in layer {self.layer}: "
            "free a sequence, or reserve fewer"
        )


class Copy(NamedTuple):
    source: int
    target: int


class Holding(NamedTuple):
    length: int
    pages: tuple[Pages, ...]  # in each pool


class Change(NamedTuple):
    holdings: dict[int, Holding]
    released: Sequence[Sequence[int]]  # to each pool
    taken: Sequence[int] = ()  # so many from the end of each pool's free list


class PagePlan(NamedTuple):
    """A reservation. Growth may take the pages that the slide frees, so they are erased between the two."""

    slide: Change
    growth: Change
    copies: list[list[Copy]]  # in each pool, of shared pages, to be made before they are written


class Pool:
    """The page ids of the layers that have one window, the first of which is `layer`."""

    def __init__(self, pages: int, window: int | None, layer: int) -> None:
        self.pages, self.window, self.layer = pages, window, layer
        self.recount(())

    def recount(self, held: Iterable[int]) -> None:
        self.holders = [0] * self.pages
        self.share(held)
        self.free = [page for page in reversed(range(self.pages)) if not self.holders[page]]

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] += 1

    def take(self, count: int) -> None:
        for _ in range(count):
            self.holders[self.free.pop()] = 1

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page] == 0:
                self.free.append(page)

    def freed_by(self, released: Sequence[int]) -> list[int]:
        """The pages that `release` would free, in the order in which `take` would then find them."""
        return [page for page, count in Counter(released).items() if count == self.holders[page]] if released else []


class Ledger:
    """Each change takes effect in one assignment to `sequences`, so a failure at any moment leaves all of it or none.

    The pools follow from `sequences`. If a change broke off, they are counted anew.
    """

    def __init__(self, pools: list[Pool], page_size: int, max_rollback: int) -> None:
        self.pools, self.page_size, self.max_rollback = pools, page_size, max_rollback
        self.sequences: dict[int, Holding] = {}
        self._moved: set[int] = set()  # since the last slide; no other sequence has pages to give back
        self._changing = False
        self._next_id = 0  # Ids are never reused, so a stale one is an error and not another request's tokens.

    def __getitem__(self, sequence: int) -> Holding:
        if type(sequence) is not int or sequence not in self.sequences:
            raise ValueError(f"sequence {sequence!r} is not in the cache: it was freed, or never allocated")
        return self.sequences[sequence]

    def free_pages(self) -> list[int]:
        """What the next reservation can take from each pool."""
        self._recount_if_broken_off()
        behind = zip(self.pools, self._slide().released, strict=True)
        return [len(pool.free) + len(pool.freed_by(released)) for pool, released in behind]

    def used_pages(self) -> int:
        self._recount_if_broken_off()
        return sum(pool.pages - len(pool.free) for pool in self.pools)

    def allocate(self) -> int:
        return self._add(Holding(0, (array("i"),) * len(self.pools)))

    def fork(self, sequence: int, length: int | None) -> int:
        return self._add(self[sequence] if length is None else self._prefix(sequence, length))

    def truncate(self, sequence: int, length: int) -> None:
        kept = self._prefix(sequence, length)
        dropped = [pages[len(part) :] for pages, part in zip(self[sequence].pages, kept.pages, strict=True)]
        self._moved.add(sequence)
        self.apply(Change({sequence: kept}, dropped))

    def remove(self, sequence: int) -> None:
        holding = self[sequence]
        self._begin()
        for pool, pages in zip(self.pools, holding.pages, strict=True):
            pool.release(pages)
        del self.sequences[sequence]
        self._moved.discard(sequence)
        self._changing = False

    def plan(self, counts: Mapping[int, int]) -> PagePlan:
        """How to slide the windows and lengthen the sequences, which must exist. It changes nothing."""
        self._recount_if_broken_off()
        slide, size = self._slide(), self.page_size
        holdings, needy = {}, {}
        for sequence, count in counts.items():
            length, pages = before = slide.holdings.get(sequence) or self.sequences[sequence]
            holdings[sequence] = Holding(length + count, pages)
            if count > (room := -length % size) or (count and room and self._shares_last_page(pages)):
                needy[sequence] = before

        copies: list[list[Copy]] = [[] for _ in self.pools]
        taken = []
        for number, (pool, released) in enumerate(zip(self.pools, slide.released, strict=True)):
            copying = self._must_copy(number, needy, released)
            missing = {
                sequence: self.pages_for(holdings[sequence].length) - self.pages_for(length) + (sequence in copying)
                for sequence, (length, _) in needy.items()
            }
            freed = pool.freed_by(released)
            if (needed := sum(missing.values())) > (free := len(freed) + len(pool.free)):
                raise OutOfPages(needed, free, pool.layer)
            taken.append(needed)
            supply = chain(freed, reversed(pool.free))
            for sequence, wanted in missing.items():
                length, pages = holdings[sequence]
                old, new = pages[number], array("i", islice(supply, wanted))
                if sequence in copying:
                    copies[number].append(Copy(old[-1], new[0]))
                    old = old[:-1]
                holdings[sequence] = Holding(length, (*pages[:number], old + new, *pages[number + 1 :]))
        return PagePlan(slide, Change(holdings, [[copy.source for copy in each] for each in copies], taken), copies)

    def slide(self, plan: PagePlan) -> None:
        """The first half of the latest plan. The second is to `apply` its growth."""
        if plan.slide.holdings:
            self.apply(plan.slide)
        self._moved = set(plan.growth.holdings)

    def apply(self, change: Change) -> None:
        self._begin()
        for pool, count in zip(self.pools, change.taken, strict=False):
            pool.take(count)
        for pool, pages in zip(self.pools, change.released, strict=True):
            pool.release(pages)
        self.sequences.update(change.holdings)
        self._changing = False

    def pages_for(self, length: int) -> int:
        return ceil_div(length, self.page_size)

    def first_held(self, length: int, pages: Pages) -> int:
        """The position at which these pages of a sequence begin."""
        return (self.pages_for(length) - len(pages)) * self.page_size

    def _slide(self) -> Change:
        """Gives back what no sequence's next token can see, even after a rollback."""
        holdings: dict[int, Holding] = {}
        released: list[list[int]] = [[] for _ in self.pools]
        for number, pool in enumerate(self.pools):
            if pool.window is None:
                continue
            reach, size = pool.window + self.max_rollback, self.page_size
            for sequence in self._moved & self.sequences.keys():
                length, pages = holdings.get(sequence) or self.sequences[sequence]
                held = pages[number]
                if (behind := (length - reach - self.first_held(length, held)) // size) > 0:
                    released[number] += held[:behind]
                    holdings[sequence] = Holding(length, (*pages[:number], held[behind:], *pages[number + 1 :]))
        return Change(holdings, released)

    def _prefix(self, sequence: int, length: int) -> Holding:
        whole, kept = self[sequence], []
        length = checks.integer("length", length, 0, whole.length)
        for pool, pages in zip(self.pools, whole.pages, strict=True):
            first = self.first_held(whole.length, pages)
            if first and 0 < length < (least := first + (pool.window or 0)):
                raise ValueError(
                    f"length must be 0 or at least {least}, not {length}: in layer {pool.layer}, whose window_left is "
                    f"{pool.window}, sequence {sequence} has given back its first {first} tokens. "
                    "Start again from 0, or build the cache with a larger max_rollback"
                )
            kept.append(pages[: self.pages_for(length - first) if length else 0])
        return Holding(length, tuple(kept))

    def _add(self, holding: Holding) -> int:
        sequence, self._next_id = self._next_id, self._next_id + 1
        self._moved.add(sequence)
        self._begin()
        for pool, pages in zip(self.pools, holding.pages, strict=True):
            pool.share(pages)
        self.sequences[sequence], self._changing = holding, False
        return sequence

    def _shares_last_page(self, pages: tuple[Pages, ...]) -> bool:
        for number, pool in enumerate(self.pools):  # noqa: SIM110 (a generator costs more than the rest of a decode)
            if pool.holders[pages[number][-1]] > 1:
                return True
        return False

    def _must_copy(self, number: int, writers: Mapping[int, Holding], released: Sequence[int]) -> set[int]:
        """Those that write into a page of this pool that another holds.

        When all its holders write, the longest keeps it, so that no new slot is one that holds a token yet.
        """
        holders = self.pools[number].holders
        sharing = [
            (length, sequence, pages[number][-1])
            for sequence, (length, pages) in writers.items()
            if length % self.page_size and holders[pages[number][-1]] > 1
        ]
        copying, departed = set(), Counter(released)
        for _, sequence, page in sorted(sharing):
            if holders[page] - departed[page] > 1:
                departed[page] += 1
                copying.add(sequence)
        return copying

    def _begin(self) -> None:
        self._recount_if_broken_off()
        self._changing = True

    def _recount_if_broken_off(self) -> None:
        if self._changing:
            for number, pool in enumerate(self.pools):
                pool.recount(chain.from_iterable(holding.pages[number] for holding in self.sequences.values()))
            self._changing = False
