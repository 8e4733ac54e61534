"""The tables that kernels read, lent out for one step at a time.

Padded steps view tables that are allocated once, so a CUDA graph can keep their addresses. Others have their own.
When a step ends, the host notes it, and its lengths and slots are spoilt for the programs that see only tensors.
"""

import copy
import threading
from array import array
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.bias import AttentionBias, SequenceMask
from attn.bias._steps import StepFacts, attach, note_window
from attn.cache._pages import Pages
from attn.cache._step import Step
from attn.core.arithmetic import ceil_div
from attn.core.mask import MAX_LENGTH
from attn.core.torch_private import foreach_copy_

ENDED = MAX_LENGTH + 1  # as a slot it is past any cache, and as a length past any table
GIVEN_BACK = -1  # attention refuses this page id, except behind every query's window


class Batch(NamedTuple):
    """The first three have an entry for each sequence."""

    pages: list[Pages]
    lengths: list[int]
    queries: list[int]
    pad_sequences: int | None


class Lists(NamedTuple):
    """A step's tables of one dimension."""

    q_starts: Tensor
    lengths: Tensor
    slots: Tensor
    positions: Tensor


class PageTable:
    """It remembers its rows, since a step of decoding changes few of them."""

    def __init__(self, rows: int, columns: int, page_size: int, device: torch.device) -> None:
        self.tensor, self.page_size = _zeros(device, rows, columns), page_size
        self.rows: dict[int, tuple[Pages, int]] = {}  # the pages, and the entries before them that are GIVEN_BACK
        self._columns = array("i", range(columns))

    def changes(self, batch: Batch) -> tuple[dict[int, tuple[Pages, int]], "array[int]"]:
        """The new `rows`, and the rows, columns and pages to write, end to end. It forgets the rows that change."""
        known, changed = self.rows, {}
        rows, columns, ids = array("i"), array("i"), array("i")
        for row, pages in enumerate(batch.pages):
            if row in known and known[row][0] is pages:
                continue
            end = ceil_div(batch.lengths[row], self.page_size)  # later entries are never read
            first = end - len(pages)
            start = min(first, known.pop(row)[1]) if row in known else 0
            rows += array("i", [row]) * (end - start)
            columns += self._columns[start:end]
            ids += array("i", [GIVEN_BACK]) * (first - start) + pages
            changed[row] = pages, first
        return changed, rows + columns + ids


class Tables:
    """Those of the layers that have one window."""

    def __init__(
        self, window: int | None, page_size: int, max_batch: int, max_length: int, max_tokens: int, device: torch.device
    ) -> None:
        self.window, self.page_size, self.device = window, page_size, device
        self.current: Lists | None = None
        self._facts: StepFacts | None = None
        self._lent: tuple[Tensor, ...] = ()  # the tables that carry them
        self._padded = [_zeros(device, size) for size in (max_batch + 1, max_batch, max_tokens, max_tokens)]
        self._padded_windows: dict[tuple[int, ...], Tensor] = {}
        self._pages = PageTable(max_batch, ceil_div(max_length, page_size), page_size, device)
        self._pages_by_thread = {threading.get_ident(): self._pages}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tables":
        """A step that is copied together with its cache is the new cache's, and ends when that says."""
        memo[id(self)] = twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        if self._facts is not None:
            twin._facts = self._facts.copy()
            attach(twin._facts, *twin._lent)
        return twin

    def step(self, batch: Batch, tokens: int) -> Step:
        """The queries are the sequences' last tokens, and are padded to `tokens`."""
        size, slots, positions = self.page_size, [], []
        for pages, length, count in zip(batch.pages, batch.lengths, batch.queries, strict=True):
            if count == 1:
                slots.append(pages[-1] * size + (length - 1) % size)
                positions.append(length - 1)
            else:
                first, new = ceil_div(length, size) - len(pages), range(length - count, length)
                slots += [pages[position // size - first] * size + position % size for position in new]
                positions += new
        padding = tokens - len(slots)
        mask, lists = self._begin(batch, slots + [-1] * padding, positions + [0] * padding, tokens, causal=True)
        return Step(mask=mask, slots=lists.slots, positions=lists.positions)

    def prefix_mask(self, batch: Batch) -> SequenceMask:
        # A padded prefix mask has no tokens of its own to pad, so it leaves any rows to the caller's padding.
        most_rows = sum(batch.queries) if batch.pad_sequences is None else MAX_LENGTH
        return self._begin(batch, [], [], most_rows, causal=False)[0]

    def tree_mask(self, batch: Batch, depths: Tensor) -> AttentionBias:
        """A prefix mask for a tree of drafts in each sequence.

        A draft's window starts by its depth and not by its row, so no band describes it, and it takes a tensor.
        To keep that as narrow as the window, keys are counted from the first page that the root sees.
        """
        if (window := self.window) is None:
            return self.prefix_mask(batch)
        size = self.page_size
        lengths = [length - max(length - window, 0) // size * size for length in batch.lengths]
        pages = [held[len(held) - ceil_div(n, size) :] for held, n in zip(batch.pages, lengths, strict=True)]
        mask = self.prefix_mask(batch._replace(pages=pages, lengths=lengths))
        assert mask.key_lengths is not None
        columns = min(ceil_div(window, size) + 1, self._pages.tensor.shape[1]) * size
        firsts = (mask.key_lengths[:, None] + (depths - window)).view(-1, 1)
        with torch.inference_mode(False):
            visible = torch.arange(columns, device=self.device) >= firsts
        if batch.pad_sequences is not None:
            visible = self._padded_windows.setdefault(visible.shape, visible).copy_(visible)
        return mask & visible

    def end(self) -> None:
        if self.current is None or self._facts is None:
            return
        self._facts["ended"] = True
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        for table in (self.current.lengths, self.current.slots):
            table.fill_(ENDED)
            if stream is not None:  # it is about to be freed, perhaps to another stream
                table.record_stream(stream)
        self.current = None

    def _begin(
        self, batch: Batch, slots: list[int], positions: list[int], most_rows: int, causal: bool
    ) -> tuple[SequenceMask, Lists]:
        """The step before must have ended. All that is new goes to the device in one upload."""
        padded, q_starts = batch.pad_sequences is not None, list(accumulate(batch.queries, initial=0))
        sequences = batch.pad_sequences or len(batch.lengths)
        idle, page_table = sequences - len(batch.lengths), self._page_table(padded)
        changed, entries = page_table.changes(batch)
        values = array("i", q_starts + q_starts[-1:] * idle + batch.lengths + [0] * idle + slots + positions)
        sizes = [sequences + 1, sequences, len(slots), len(positions)]
        with torch.inference_mode(False):  # or they could be changed only in inference mode
            sent = upload(values + entries, self.device)
            *parts, rows, columns, pages = sent.split_with_sizes(sizes + [len(entries) // 3] * 3)
            if padded:
                lists = Lists(*[whole[:size] for whole, size in zip(self._padded, sizes, strict=True)])
            else:  # Views of `sent` would differ in alignment, and so compile different kernels.
                lists = Lists(*map(sent.new_empty, sizes))
        table = page_table.tensor[:sequences]
        note_window(self.window, table)
        facts = StepFacts(ended=False, q_starts=q_starts, most_rows=most_rows)
        lent = lists.q_starts, lists.slots, table
        attach(facts, *lent)
        self._facts, self._lent, self.current = facts, lent, lists
        foreach_copy_(list(lists), parts)
        if entries:
            table.index_put_((rows, columns), pages)
        page_table.rows.update(changed)
        # Padding is for a graph, whose plan must last while the keys grow. Otherwise a rounded bound lets plans repeat.
        mask = SequenceMask(
            cu_seqlens_q=lists.q_starts,
            key_lengths=lists.lengths,
            block_tables=table,
            page_size=self.page_size,
            causal=causal,
            window_left=self.window if causal else None,
            max_seqlen_q=max(batch.queries, default=0),
            max_seqlen_k=None if padded else 1 << (max(batch.lengths, default=0) - 1).bit_length(),
        )
        if padded:  # one compiled graph serves every step of these sizes, so only they may tell a batch of decodes
            mask._few_queries = int(most_rows <= sequences)
        return mask, lists

    def _page_table(self, padded: bool) -> PageTable:
        """A GPU's stream orders a step's end with its attention. On a CPU, another thread may still be reading."""
        if padded or self.device.type != "cpu":
            return self._pages
        if (thread := threading.get_ident()) not in self._pages_by_thread:
            rows, columns = self._pages.tensor.shape
            self._pages_by_thread[thread] = PageTable(rows, columns, self.page_size, self.device)
        return self._pages_by_thread[thread]


def upload(values: Iterable[int], device: torch.device) -> Tensor:
    """The values as int32 on the device, without waiting for it."""
    if not (entries := array("i", values)):
        return _zeros(device, 0)
    host = torch.frombuffer(entries, dtype=torch.int32)
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


def _zeros(device: torch.device, *shape: int) -> Tensor:
    with torch.inference_mode(False):  # or it could be changed only in inference mode
        return torch.zeros(shape, dtype=torch.int32, device=device)
