"""The tables that kernels read, lent out for one step at a time.

Padded steps view tables that are allocated once, so a CUDA graph can keep their addresses. Others have their own.
When a step ends, the host notes it, and its lengths and slots are spoilt for the programs that see only tensors.
"""

import threading
from array import array
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from attn.bias import SequenceMask
from attn.bias._steps import StepFacts, attach
from attn.cache._pages import Holding, PagePool
from attn.core.mask import MAX_LENGTH
from attn.core.storage import Unstorable

ENDED = MAX_LENGTH + 1  # as a slot it is past any cache, and as a length past any table


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(Unstorable):
    """One forward pass over new tokens. It ends at the cache's next `reserve` or `prefix_mask`."""

    mask: SequenceMask  # causal, over queries packed in the order of the reservation
    slots: Tensor  # [tokens], -1 for padding
    positions: Tensor  # [tokens], 0 for padding

    _WHY_UNSTORABLE = (
        "it is a view of its cache's tables, and lasts only until the next reserve(). "
        "To save an exported program that takes one, first set program.example_inputs = None"
    )


torch.export.register_dataclass(Step, serialized_type_name="attn.cache.Step")


class Lists(NamedTuple):
    """A step's tables of one dimension."""

    q_starts: Tensor
    lengths: Tensor
    slots: Tensor
    positions: Tensor


class Tables:
    def __init__(self, pool: PagePool, max_batch: int, max_length: int, max_tokens: int, device: torch.device) -> None:
        self.pool, self.device = pool, device
        self.current: Lists | None = None
        self._facts: StepFacts | None = None
        self._padded = Lists(*map(self._zeros, (max_batch + 1, max_batch, max_tokens, max_tokens)))
        self._pages = self._zeros(max_batch, pool.pages_for(max_length))
        self._pages_by_thread = {threading.get_ident(): self._pages}

    def lists(self, holdings: Mapping[int, Holding], counts: Mapping[int, int], sequences: int, tokens: int) -> Lists:
        """For `counts` queries of each sequence, padded to `sequences`. With `tokens`, they are its last tokens."""
        slots, positions = array("i"), array("i")
        for sequence, holding in holdings.items() if tokens else ():
            new = range(holding.length - counts[sequence], holding.length)
            slots.extend(self.pool.slots(holding, new))
            positions.extend(new)
        return Lists(
            self.upload(accumulate(counts.values(), initial=0), sequences + 1, sum(counts.values())),
            self.upload((holding.length for holding in holdings.values()), sequences, 0),
            self.upload(slots, tokens, -1),
            self.upload(positions, tokens, 0),
        )

    def begin(
        self, lists: Lists, holdings: Mapping[int, Holding], counts: Mapping[int, int], padded: bool, causal: bool
    ) -> Step:
        """Ends the current step, once all that the next needs is allocated."""
        table = self._page_table(padded)[: len(lists.lengths)]
        rows, columns, pages = self._entries(holdings.values())
        self.end()
        table[rows, columns] = pages
        if padded:
            lists = Lists(*(whole[: len(part)].copy_(part) for whole, part in zip(self._padded, lists, strict=True)))
        q_starts = list(accumulate(counts.values(), initial=0))
        # A padded prefix mask has no tokens of its own to pad, so it leaves any rows to the caller's padding.
        most_rows = len(lists.slots) if causal else MAX_LENGTH if padded else q_starts[-1]
        facts = StepFacts(ended=False, q_starts=q_starts, most_rows=most_rows)
        attach(facts, lists.q_starts, lists.slots, table)
        self.current, self._facts = lists, facts
        # Padding is for a graph, whose plan must last while the keys grow. Otherwise a rounded bound lets plans repeat.
        longest = max((holding.length for holding in holdings.values()), default=0)
        mask = SequenceMask(
            cu_seqlens_q=lists.q_starts,
            key_lengths=lists.lengths,
            block_tables=table,
            page_size=self.pool.page_size,
            causal=causal,
            max_seqlen_q=max(counts.values(), default=0),
            max_seqlen_k=None if padded else 1 << (longest - 1).bit_length(),
        )
        return Step(mask=mask, slots=lists.slots, positions=lists.positions)

    def upload(self, values: Iterable[int], size: int = 0, padding: int = 0) -> Tensor:
        """The values on the device, padded to `size`, without waiting for it."""
        entries = array("i", values)
        entries += array("i", [padding]) * (size - len(entries))
        if not entries:
            return self._zeros(0)
        with torch.inference_mode(False):
            host = torch.frombuffer(entries, dtype=torch.int32)
            if self.device.type == "cuda":
                return host.pin_memory().to(self.device, non_blocking=True)
            return host.to(self.device, copy=True)

    def end(self) -> None:
        if self.current is None or self._facts is None:
            return
        self._facts["ended"] = True
        for table in (self.current.lengths, self.current.slots):
            table.fill_(ENDED)
            if table.is_cuda:  # it is about to be freed, perhaps to another stream
                table.record_stream(torch.cuda.current_stream(self.device))
        self.current = None

    def _entries(self, holdings: Collection[Holding]) -> tuple[Tensor, Tensor, Tensor]:
        """Rows, columns and pages. Entries past a sequence's length are never used, so only those held are sent."""
        held = array("i")
        for holding in holdings:
            held += holding.pages
        firsts = self.upload(accumulate((len(holding.pages) for holding in holdings), initial=0))
        entries = torch.arange(len(held), dtype=torch.int32, device=self.device)
        rows = torch.searchsorted(firsts[1:], entries, right=True)
        return rows, entries - firsts[rows], self.upload(held)

    def _page_table(self, padded: bool) -> Tensor:
        """A GPU's stream orders a step's end with its attention. On a CPU, another thread may still be reading."""
        if padded or self.device.type != "cpu":
            return self._pages
        if (thread := threading.get_ident()) not in self._pages_by_thread:
            self._pages_by_thread[thread] = self._zeros(*self._pages.shape)
        return self._pages_by_thread[thread]

    def _zeros(self, *shape: int) -> Tensor:
        with torch.inference_mode(False):  # or it could be changed only in inference mode
            return torch.zeros(shape, dtype=torch.int32, device=self.device)
