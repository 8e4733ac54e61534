"""The tables that kernels read. They are allocated once, so a CUDA graph can keep their addresses."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from attn.bias import SequenceMask
from attn.cache._pages import PagePool
from attn.core.storage import Unstorable


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(Unstorable):
    """One forward pass over new tokens. Its tensors are views of the cache's tables, which the next step rewrites."""

    mask: SequenceMask  # causal, over queries packed in the order of the reservation
    slots: Tensor  # [tokens], -1 for padding
    positions: Tensor  # [tokens], 0 for padding

    _WHY_UNSTORABLE = (
        "it is a view of its cache's tables, and lasts only until the next reserve(). "
        "To save an exported program that takes one, first set program.example_inputs = None"
    )


torch.export.register_dataclass(Step, serialized_type_name="attn.cache.Step")


class Tables:
    def __init__(self, pool: PagePool, max_batch: int, max_length: int, max_tokens: int, device: torch.device) -> None:
        def table(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self.pool, self.device = pool, device
        self.q_starts, self.lengths = table(max_batch + 1), table(max_batch)
        self.pages = table(max_batch, pool.pages_for(max_length))
        self.slots, self.positions = table(max_tokens), table(max_tokens)
        # A step is known by its view of the slots. Padded steps of the same sizes stand for each other, so share one.
        self.current_slots: Tensor | None = None
        self._padded_slots: dict[tuple[int | None, int], Tensor] = {}

    def step(self, counts: Mapping[int, int], sequences: int | None, tokens: int, reusable: bool) -> Step:
        """For the last `counts` tokens of each sequence, padded to `sequences` and `tokens`."""
        slots, positions = array("i"), array("i")
        for sequence, count in counts.items():
            holding = self.pool[sequence]
            slots.extend(self.pool.slots(holding, holding.length - count))
            positions.extend(range(holding.length - count, holding.length))
        self._fill(self.slots[:tokens], slots, -1)
        self._fill(self.positions[:tokens], positions, 0)
        mask, view = self.mask(counts, sequences, causal=True), self.slots[:tokens]
        self.current_slots = self._padded_slots.setdefault((sequences, tokens), view) if reusable else view
        return Step(mask=mask, slots=self.current_slots, positions=self.positions[:tokens])

    def mask(self, queries: Mapping[int, int], sequences: int | None, causal: bool) -> SequenceMask:
        holdings = [self.pool[sequence] for sequence in queries]
        self.current_slots = None
        # Padding is for a graph, whose plan must last while the keys grow. Otherwise a rounded bound lets plans repeat.
        most_keys = None
        if sequences is None:
            sequences = len(holdings)
            most_keys = 1 << (max((holding.length for holding in holdings), default=0) - 1).bit_length()
        starts, lengths = self.q_starts[: sequences + 1], self.lengths[:sequences]
        self._fill(starts, accumulate(queries.values(), initial=0), sum(queries.values()))
        self._fill(lengths, (holding.length for holding in holdings), 0)
        # Entries past a sequence's length are never used, so only the corner that holds pages is sent.
        width = max((len(holding.pages) for holding in holdings), default=0)
        rows = array("i")
        for holding in holdings:
            rows += holding.pages + array("i", [0]) * (width - len(holding.pages))
        self._fill(self.pages[: len(holdings), :width], rows, 0)
        return SequenceMask(
            cu_seqlens_q=starts,
            key_lengths=lengths,
            block_tables=self.pages[:sequences],
            page_size=self.pool.page_size,
            causal=causal,
            max_seqlen_q=max(queries.values(), default=0),
            max_seqlen_k=most_keys,
        )

    def upload(self, values: Iterable[int]) -> Tensor:
        """One or more values on the device, without waiting for it."""
        host = torch.frombuffer(array("i", values), dtype=torch.int32)
        return (
            host.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else host.to(self.device)
        )

    def _fill(self, table: Tensor, values: Iterable[int], padding: int) -> None:
        if table.numel():
            entries = array("i", values)
            entries += array("i", [padding]) * (table.numel() - len(entries))
            table.copy_(self.upload(entries).view(table.shape))
