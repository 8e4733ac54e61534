"""`Bundle`: sequences and heads that share one geometry, so that a batched product serves them all."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn.core.problem import Problem
from attn.core.scatter import add_at

Index = slice | Tensor


class Band(NamedTuple):
    """One sequence's visibility: query i sees key j when `lowest <= j - i <= highest`."""

    queries: int
    keys: int
    offset: int
    lowest: int
    highest: int

    @property
    def rows(self) -> range:
        """The queries that see a key."""
        if self.keys == 0 or self.lowest > self.highest:
            return range(0)
        return range(max(0, -self.highest), min(self.queries, self.keys - self.lowest))

    def keys_of(self, rows: range) -> range:
        """The keys that any of `rows` sees."""
        return range(max(0, rows.start + self.lowest), min(self.keys, rows.stop + self.highest))


class Bundle(NamedTuple):
    """Moves blocks between the caller's tensors and the layout [sequence, group, head, token, feature].

    Neighbouring sequences that start at the same row and column are reached by slices, which copy nothing.
    Others are gathered: `sequences`, `batch`, `first_row` and `first_column` are then tensors of shape [S, 1].
    """

    problem: Problem
    band: Band
    sequences: Index
    batch: Index
    first_row: int | Tensor
    first_column: int | Tensor
    groups: slice
    kv_heads: slice
    rows_per_tile: int
    keys_per_tile: int

    @property
    def heads(self) -> slice:
        sharing = self.problem.query.shape[3] // self.problem.key.shape[3]
        return slice(self.kv_heads.start * sharing, self.kv_heads.stop * sharing)

    @property
    def keys(self) -> range:
        return self.band.keys_of(self.band.rows)

    def row_blocks(self) -> list[range]:
        return split(self.band.rows, self.rows_per_tile)

    def row_index(self, rows: range) -> Index:
        return _index(self.first_row, rows)

    def column_index(self, keys: range) -> Index:
        return _index(self.first_column, keys)

    def numbers(self, index: Index) -> Tensor:
        """What `index` selects along its dimension, as a tensor."""
        if isinstance(index, Tensor):
            return index
        return torch.arange(index.start, index.stop, device=self.problem.query.device)

    def positions(self, span: range) -> Tensor:
        return self.numbers(slice(span.start, span.stop))

    def read_rows(self, tensor: Tensor, rows: range) -> Tensor:
        return tensor[self.batch, self.row_index(rows), self.groups, self.heads].movedim(1, 3)

    def write_rows(self, tensor: Tensor, rows: range, block: Tensor) -> None:
        tensor[self.batch, self.row_index(rows), self.groups, self.heads] = block.movedim(3, 1).to(tensor.dtype)

    def read_keys(self, tensor: Tensor, keys: range) -> Tensor:
        return tensor[:, :, self.groups, self.kv_heads][self._key_index(keys)].movedim(1, 3)

    def add_to_keys(self, tensor: Tensor, block: Tensor, keys: range | None = None) -> None:
        index = self._key_index(self.keys if keys is None else keys)
        _accumulate(tensor[:, :, self.groups, self.kv_heads], index, block.movedim(3, 1))

    def read_tile(self, dense: Tensor, rows: range, keys: range) -> Tensor:
        """A tile of a bias, which stays broadcast where the bias is."""
        view, index = self._tile_index(dense, rows, keys)
        return view[index].permute(0, 3, 4, 1, 2)

    def add_to_tile(self, dense: Tensor, rows: range, keys: range, tile: Tensor) -> None:
        view, index = self._tile_index(dense, rows, keys)
        _accumulate(view, index, tile.permute(0, 3, 4, 1, 2).sum_to_size(view[index].shape))

    def read_heads(self, per_head: Tensor) -> Tensor:
        """[..., G * H] as [..., group, head, 1, 1]."""
        return per_head.unflatten(-1, self.problem.query.shape[2:4])[..., self.groups, self.heads, None, None]

    def _key_index(self, keys: range) -> tuple[Index, Index]:
        mask, columns = self.problem.mask, self.column_index(keys)
        if mask.block_tables is None:
            return self.batch, columns
        columns = self.numbers(columns)
        pages = mask.block_tables[self.numbers(self.sequences).view(-1, 1), columns // mask.page_size]
        return pages.long(), columns % mask.page_size

    def _tile_index(self, dense: Tensor, rows: range, keys: range) -> tuple[Tensor, tuple[Index, ...]]:
        """`dense` as [batch, row, column, group, head], cut to these heads, and a tile's place in it."""
        view = dense.permute(0, 3, 4, 1, 2)
        view = view[..., self.groups, :] if view.shape[3] > 1 else view
        view = view[..., self.heads] if view.shape[4] > 1 else view
        row, column = self.row_index(rows), self.column_index(keys)
        index: tuple[Index, ...] = (self.batch, row, column)
        only: Index = slice(0, 1)
        if isinstance(self.batch, Tensor):
            index = (self.batch[:, :, None], self.numbers(row)[:, :, None], self.numbers(column)[:, None, :])
            only = self.batch.new_zeros(1, 1, 1)
        return view, tuple(only if size == 1 else part for size, part in zip(view.shape, index, strict=False))


def split(span: range, step: int) -> list[range]:
    return [span[first : first + step] for first in range(0, len(span), step)]


def _index(first: int | Tensor, span: range) -> Index:
    if isinstance(first, Tensor):
        return first + torch.arange(span.start, span.stop, device=first.device)
    return slice(first + span.start, first + span.stop)


def _accumulate(tensor: Tensor, index: tuple[Index, ...], block: Tensor) -> None:
    gathers = tuple(part for part in index if isinstance(part, Tensor))
    if gathers:
        add_at(tensor, gathers, block.to(tensor.dtype))
    else:
        tensor[index].add_(block)
