"""`Pattern`: a band over a batch that may be padded or packed, in tables of linear size."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attn.bias import AttentionBias, SequenceMask


class Pattern(NamedTuple):
    left: int | None = None
    right: int | None = None
    offset: int | Tensor = 0  # of the diagonal from a row's first real key; a tensor is int32 [B]

    padding: Tensor | None = None  # bool [B, Mk], True on real tokens
    documents: Tensor | None = None  # [B, M]; never together with padding
    # Padded: where each row's real tokens start and end. Packed: where each document starts, with the rows laid end
    # to end. There is room for as many documents as tokens, and the spare ones are empty.
    starts: Tensor | None = None
    ends: Tensor | None = None
    # How many rows have padding between real tokens, or how many documents there are. Knowing it only makes
    # attention faster. While compiling it is a tensor on the CPU, and it is None when the host may not wait.
    tally: int | Tensor | None = None

    def padded(self, padding: Tensor) -> "Pattern":
        keys = padding.shape[1]
        columns = torch.arange(keys, dtype=torch.int32, device=padding.device)
        ends = torch.where(padding, columns + 1, 0).amax(1)
        starts = torch.where(padding, columns, ends[:, None]).amin(1)
        tally = _on_host((padding.sum(1) != ends - starts).sum())
        return Pattern(self.left, self.right, self.offset - starts, padding, None, starts, ends, tally)

    def packed(self, documents: Tensor) -> "Pattern":
        opens = (torch.diff(documents, prepend=documents[:, :1] - 1) != 0).flatten()
        tokens = opens.shape[0]
        rows = torch.arange(tokens, dtype=torch.int32, device=opens.device)
        slots = torch.where(opens, opens.cumsum(0) - 1, tokens + 1)  # other tokens go to a slot that is cut off
        starts = rows.new_full((tokens + 2,), tokens).scatter(0, slots, rows)[:-1]
        return Pattern(self.left, self.right, 0, None, documents, starts, None, _on_host(opens.sum()))

    def to(self, device: torch.device) -> "Pattern":
        moved = {name: field.to(device) for name, field in self._asdict().items() if isinstance(field, Tensor)}
        return self._replace(**moved)._replace(tally=self.tally)  # type: ignore[arg-type]

    def by_row(self) -> AttentionBias:
        """The mask with each row of the batch as one sequence. Documents then need a dense tensor."""
        band = self.left is not None or self.right is not None
        mask = SequenceMask(
            key_starts=None if self.padding is None else self.starts,
            key_ends=self.ends,
            window_left=self.left,
            window_right=self.right,
            offset=self.offset if band else None,
        )
        if self.documents is not None:
            return mask & (self.documents[:, None, :, None] == self.documents[:, None, None, :])
        if self.padding is not None and (isinstance(self.tally, Tensor) or self.tally != 0):
            return mask & self.padding[:, None, None, :]
        return mask

    def arrange(self, *tensors: Tensor) -> tuple[AttentionBias, list[Tensor]]:
        """The fastest mask, and `tensors` ([B, M, H, K]) in the layout that it needs."""
        if self.documents is None or self.starts is None:
            return self.by_row(), list(tensors)
        starts = self.starts
        if isinstance(self.tally, int):
            if self.tally == self.documents.shape[0]:
                return Pattern(self.left, self.right).by_row(), list(tensors)
            starts = starts[: self.tally + 1]
        mask = SequenceMask(cu_seqlens_q=starts, window_left=self.left, window_right=self.right)
        return mask, [tensor.flatten(0, 1)[None] for tensor in tensors]


def _on_host(tally: Tensor) -> int | Tensor | None:
    if torch.compiler.is_compiling():
        return tally.reshape(1).cpu()
    return None if is_tracing(tally) else int(tally)
