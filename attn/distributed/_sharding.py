"""Which positions of a sequence each rank holds, and the helpers that deal them out and collect them."""

from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn.core import checks
from attn.distributed._agreement import Claims, agree
from attn.distributed._layouts import DEFAULT, Layout, layout_conflict, note_cut
from attn.distributed._link import Group, Link


class Chunk(NamedTuple):
    positions: range  # in the whole sequence
    first_row: int  # in the shard

    @property
    def rows(self) -> range:
        return self.rows_of(self.positions)

    def rows_of(self, positions: range) -> range:
        start = self.first_row + positions.start - self.positions.start
        return range(start, start + len(positions))


class Sharding(NamedTuple):
    """Shards differ by at most one row, and each is two chunks of the sequence.

    Contiguous chunks are neighbours. Zigzag deals first chunks from the front and second chunks from the back,
    so that a causal mask gives every rank the same work.
    """

    length: int
    ranks: int
    layout: Layout

    def size(self, rank: int) -> int:
        return self.length // self.ranks + (rank < self.length % self.ranks)

    def chunks(self, rank: int) -> tuple[Chunk, Chunk]:
        least, longer = self.length // self.ranks, min(rank, self.length % self.ranks)
        before = rank * least + longer
        first, second = self.size(rank) // 2, (self.size(rank) + 1) // 2
        if self.layout == "contiguous":
            start, end = before, before + first + second
        else:
            start = longer * ((least + 1) // 2) + (rank - longer) * (least // 2)
            end = self.length - (before - start)
        return Chunk(range(start, start + first), 0), Chunk(range(end - second, end), first)

    def check_sizes(self, name: str, sizes: dict[int, int]) -> None:
        for rank, size in sizes.items():
            if size != self.size(rank):
                raise ValueError(
                    f"{name} has {size} rows on rank {rank}, where shard_sequence puts {self.size(rank)} "
                    f"of {self.length}"
                )


def cut(tensor: Tensor, span: range, dim: int = 1) -> Tensor:
    return tensor.narrow(dim, span.start, len(span))


def check_choice(name: str, value: Any, choices: Any) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be {' or '.join(map(repr, get_args(choices)))}, not {value!r}")


def check_count(name: str, value: Any) -> None:
    if type(value) is not int or value < 0:
        raise ValueError(f"{name} must be an int of at least 0, not {value!r}")


def shard_sequence(tensor: Tensor, dim: int = 1, *, group: Group = None, layout: Layout = "zigzag") -> Tensor:
    """This rank's part of `tensor`, which holds a whole sequence along `dim`. Nothing is communicated.

    `group` is a process group, or one dimension of a DeviceMesh. Shards differ by at most one row, and lower ranks get
    the longer ones. "zigzag" gives rank r of N the chunks r and 2N - 1 - r of 2N, which balances a causal mask.
    "contiguous" cuts as `torch.tensor_split` does.

    A shard remembers its layout, and reading it in another raises ValueError. For a tensor that is computed from a
    shard, the group's latest cuts of that length count. If you cut one length both ways, name the layout in every call.
    """
    dim = _checked_dim("tensor", tensor, dim)
    link, length = Link(group), tensor.shape[dim]
    pieces = [cut(tensor, chunk.positions, dim) for chunk in _own_chunks(length, link, layout)]
    return note_cut(link, length, layout, torch.cat(pieces, dim))


def shard_positions(
    length: int, *, group: Group = None, layout: Layout = "zigzag", device: torch.device | str | None = None
) -> Tensor:
    """The position of each row of this rank's shard in a sequence of `length`, as int64."""
    check_count("length", length)
    link = Link(group)
    spans = (chunk.positions for chunk in _own_chunks(length, link, layout))
    pieces = [torch.arange(span.start, span.stop, device=device) for span in spans]
    return note_cut(link, length, layout, torch.cat(pieces))


def gather_sequence(shard: Tensor, dim: int = 1, *, group: Group = None, layout: Layout | None = None) -> Tensor:
    """The whole sequence in order, on every rank: the inverse of `shard_sequence`.

    A shard's gradient is its own part of the result's, which is right when all ranks compute the same loss from it.
    """
    link, given, layout = Link(group), layout, DEFAULT if layout is None else layout
    device = link.device_for(shard)

    def prepare() -> tuple[int, Claims]:
        check_choice("layout", layout, Layout)
        axis = _checked_dim("shard", shard, dim)
        same = {"the shape of shard": shape_apart_from(shard, axis), "dtype": shard.dtype, "layout": layout}
        return axis, Claims(same, (shard.shape[axis], 0))

    axis, (sizes, _) = agree(link, device, prepare)
    sharding = Sharding(sum(sizes), link.ranks, layout)
    sharding.check_sizes("shard", dict(enumerate(sizes)))
    conflict = layout_conflict(link, given, {"shard": (shard, sharding.length)})
    agree(link, device, lambda: (None, Claims({}, complaint=conflict)))
    shards = link.all_gather(pad(shard.detach(), (0, 0) * (shard.ndim - axis - 1) + (0, sizes[0] - sizes[link.rank])))
    shards[link.rank] = shard
    pieces = [(chunk, each) for rank, each in enumerate(shards) for chunk in sharding.chunks(rank)]
    pieces.sort(key=lambda piece: piece[0].positions.start)
    return torch.cat([cut(each, chunk.rows, axis) for chunk, each in pieces], axis)


def shape_apart_from(tensor: Tensor, dim: int) -> str:
    return f"[{', '.join('rows' if axis == dim else str(size) for axis, size in enumerate(tensor.shape))}]"


def _own_chunks(length: int, link: Link, layout: Layout) -> tuple[Chunk, Chunk]:
    check_choice("layout", layout, Layout)
    return Sharding(length, link.ranks, layout).chunks(link.rank)


def _checked_dim(name: str, tensor: Tensor, dim: int) -> int:
    checks.check_dense(name, tensor)
    if type(dim) is not int or not -tensor.ndim <= dim < tensor.ndim:
        raise ValueError(f"dim must be a dimension of {name}, whose shape is {list(tensor.shape)}, not {dim!r}")
    return dim % tensor.ndim
