"""`Pattern`: a band over a batch that may be padded or packed, in tables of linear size."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attn.bias import AttentionBias, SequenceMask
from attn.bias._bitmaps import can_wait
from attn.core.records import replaceable
from attn.integrations.transformers._documents import Documents, cu_seqlens_from, in_cache, or_whole_rows


@replaceable
class Pattern(NamedTuple):
    batch: int
    queries: int
    keys: int
    left: int | None = None
    right: int | None = None
    offset: int | Tensor = 0  # of the diagonal from a row's first slot; a tensor is int32 [B]

    padding: Tensor | None = None  # bool [B, Mk], True on real tokens
    starts: Tensor | None = None  # of each row's real tokens
    ends: Tensor | None = None
    holes: bool = True  # whether padding may lie between real tokens
    documents: Documents | None = None
    sparse: AttentionBias | None = None  # a FunctionMask or a TopKMask, which holds the band and the padding too

    # What `settled` reads to choose a faster mask. A compiled graph cannot branch on them, so it leaves them here.
    extents: Tensor | None = None  # [3, B]: `starts`, `ends`, and the number of real tokens
    tally: Tensor | None = None  # how many documents are not spare

    def padded(self, padding: Tensor, keep_form: bool) -> "Pattern":
        if self.batch == 1 and not keep_form and _is_readable(padding) and padding.all():
            return self  # a single row seldom has any, and this is the quickest way to tell
        real = padding.int()
        starts = real.argmax(1).int()
        ends = (real * torch.arange(1, self.keys + 1, dtype=torch.int32, device=real.device)).amax(1)
        extents = _for_host(torch.stack([starts, ends, real.sum(1, dtype=torch.int32)]))
        pattern = self._replace(padding=padding, starts=starts, ends=ends, extents=extents)
        return pattern if torch.compiler.is_compiling() else pattern.settled(keep_form)

    def packed(self, opens: Tensor) -> "Pattern":
        """`opens`, [B, Mq], is True on each document's first token."""
        count = _for_host(opens.sum().reshape(1))
        if count is not None and not torch.compiler.is_compiling() and int(count) == self.batch:
            return self
        starts = cu_seqlens_from(opens)
        pattern = self._replace(documents=self._located(starts, starts), tally=count)
        return pattern if torch.compiler.is_compiling() else pattern.settled()

    def packed_by_positions(self, position_ids: Tensor) -> "Pattern":
        """As in FlashAttention's path, a document opens at each lowest position, unless the row has padding."""
        opens = position_ids == position_ids.min()
        if self.padding is not None:
            opens = opens & (self.padding.sum() >= self._used())
        return self.packed(opens | (torch.arange(self.queries, device=opens.device) == 0))

    def packed_by_lengths(self, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, trusted: bool) -> "Pattern":
        """Lengths that are not `trusted` may be meant for other tensors, and count only if they fit these."""
        follow = None
        if not trusted:
            follow = cu_seqlens_q[-1] == self.batch * self.queries
            if self.right != 0:
                follow = follow & (cu_seqlens_k[-1] == self.batch * self.keys)
        elif self.padding is not None:
            # Lengths that stop short of a real token count an unpadded batch, which the padding already describes.
            left_out = self.batch * self.queries - cu_seqlens_q[-1]
            last = self.keys if self.ends is None else self.ends[-1]
            follow = left_out <= self._used() - last
        if follow is not None:
            cu_seqlens_q = or_whole_rows(cu_seqlens_q, follow, self.batch, self.queries)
            cu_seqlens_k = or_whole_rows(cu_seqlens_k, follow, self.batch, self.queries if self._cached else self.keys)
        return self._replace(documents=self._located(cu_seqlens_q, cu_seqlens_k), tally=None)

    @property
    def _cached(self) -> bool:
        return self.right == 0 and self.queries != self.keys

    def _used(self) -> int | Tensor:
        """How many of a row's slots hold a token, real or padding."""
        if not self._cached:
            return self.keys
        return (self.offset[0] if isinstance(self.offset, Tensor) else self.offset) + self.queries

    def _located(self, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> Documents:
        if not self._cached:
            return Documents(cu_seqlens_q, cu_seqlens_k)
        return in_cache(cu_seqlens_q, cu_seqlens_k, (self.batch, self.queries, self.keys), self._used())

    def settled(self, keep_form: bool = False) -> "Pattern":
        """The same pattern without the tables that turn out to hide nothing, or with them if it must `keep_form`."""
        pattern = self
        if self.extents is not None:
            starts, ends, real = self.extents.tolist()
            pattern = pattern._replace(holes=sum(ends) - sum(starts) != sum(real), extents=None)
            if not keep_form and min(real) == self.keys:
                pattern = pattern._replace(padding=None, starts=None, ends=None)
            elif not keep_form and min(ends) == self.keys:
                pattern = pattern._replace(ends=None)
        if self.tally is not None and self.documents is not None:
            count = int(self.tally)
            documents = None if count == self.batch else self.documents.first(count)
            pattern = pattern._replace(documents=documents, tally=None)
        return pattern

    def to(self, device: torch.device) -> "Pattern":
        moved = {name: field.to(device) for name, field in self._asdict().items() if isinstance(field, Tensor)}
        pattern = self._replace(**moved)._replace(extents=self.extents, tally=self.tally)  # type: ignore[arg-type]
        if self.sparse is not None:
            pattern = pattern._replace(sparse=self.sparse.to(device))
        if self.documents is None:
            return pattern
        cu_seqlens_q, starts, ends = self.documents
        ends = None if ends is None else ends.to(device)
        return pattern._replace(documents=Documents(cu_seqlens_q.to(device), starts.to(device), ends))

    def from_first_slots(self) -> "Pattern":
        """The same pattern with keys counted from a row's first slot, as the model's sparse masks count them."""
        return self._replace(starts=None, ends=None, holes=True)

    def by_row(self) -> AttentionBias:
        """The mask with each row of the batch as one sequence."""
        if self.documents is not None:
            mask = self._replace(documents=None).from_first_slots().by_row()
            return self.documents.apart(mask, self.batch, self.queries, self.keys)
        offset: int | Tensor | None = self.offset
        # The bottom-right diagonal needs no table, and no number that changes with each step of decoding.
        aligned = self.ends is None and not isinstance(offset, Tensor) and offset == self.keys - self.queries
        if aligned or (self.left is None and self.right is None):
            offset = None
        elif self.starts is not None:
            offset = self.offset - self.starts
        mask = SequenceMask(
            key_starts=self.starts, key_ends=self.ends, window_left=self.left, window_right=self.right, offset=offset
        )
        return mask.__and__(self.padding[:, None, None, :]) if self.padding is not None and self.holes else mask

    def fastest(self) -> AttentionBias | None:
        """The mask for a batch that is laid end to end if it has `documents`."""
        if self.documents is None:
            unmasked = self.padding is None and self.left is None and not isinstance(self.offset, Tensor)
            if unmasked and (self.right is None or self.offset + self.right >= self.keys - 1):
                return None
            return self.by_row()
        cu_seqlens_q, starts, ends = self.documents
        mask = SequenceMask(
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=starts if ends is None else None,
            key_starts=None if ends is None else starts[:-1],
            key_ends=ends,
            window_left=self.left,
            window_right=self.right,
        )
        return mask if self.padding is None else mask & self.padding.reshape(1, 1, 1, -1)


def end_to_end(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1)[None]


def _for_host(tensor: Tensor) -> Tensor | None:
    """None where the host may not wait for the device."""
    is_deferred = torch.compiler.is_dynamo_compiling() and not tensor.is_meta
    return tensor.cpu() if is_deferred or _is_readable(tensor) else None


def _is_readable(tensor: Tensor) -> bool:
    """transformers knows of more accelerators, but not of `make_fx`, transforms or the meta device."""
    return not is_tracing(tensor) and can_wait(tensor.device)
