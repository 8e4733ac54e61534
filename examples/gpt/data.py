"""Packs documents into batches with no padding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """Rows of equal length, each filled with sequences: documents, or the parts of them that fit."""

    tokens: Tensor  # [rows, context]
    targets: Tensor  # the byte that follows each token
    positions: Tensor  # of each token in its sequence
    lengths: list[int]  # of the sequences, row after row


class Corpus:
    def __init__(self, documents: Sequence[bytes], context: int) -> None:
        text = bytearray().join(documents)
        if len(text) <= context:
            raise ValueError(f"the text has {len(text):,} bytes, and training needs at least {context + 1:,}")
        self.context = context
        self.tokens = torch.frombuffer(text, dtype=torch.uint8)
        self.opens_document = torch.zeros(len(text), dtype=torch.bool)
        self.opens_document[torch.tensor([0, *map(len, documents[:-1])]).cumsum(0)] = True

    def batches(self, rows: int, device: str, seed: int = 0) -> Iterator[Batch]:
        """Endless batches of rows from random places. The same seed gives the same batches."""
        generator = torch.Generator().manual_seed(seed)
        columns = torch.arange(self.context)
        while True:
            index = torch.randint(len(self.tokens) - self.context, (rows, 1), generator=generator) + columns
            opens_sequence = self.opens_document[index] | (columns == 0)
            positions = columns - (columns * opens_sequence).cummax(1).values
            lengths = (opens_sequence.flatten().cumsum(0) - 1).bincount().tolist()
            tensors = self.tokens[index].long(), self.tokens[index + 1].long(), positions
            yield Batch(*(tensor.to(device) for tensor in tensors), lengths)
