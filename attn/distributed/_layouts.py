"""Remembers how sequences were cut, so that shards are not read in another layout."""

import dataclasses
import weakref
from typing import Literal

import torch
from torch import Tensor

from attn.distributed._link import Link

Layout = Literal["zigzag", "contiguous"]
DEFAULT: Layout = "zigzag"
_MARK = "_attn_layout"


@dataclasses.dataclass
class _Cuts:
    """The layouts in which a group cut one length, between one call that reads shards and the next."""

    layouts: set[Layout] = dataclasses.field(default_factory=set)
    read: bool = False
    accepted: bool = False


_latest: "weakref.WeakKeyDictionary[torch.distributed.ProcessGroup, dict[int, _Cuts]]" = weakref.WeakKeyDictionary()


def note_cut(link: Link, length: int, layout: Layout, shard: Tensor) -> Tensor:
    """A shard is marked too, but what a model computes from it is not."""
    if not torch.compiler.is_compiling():
        by_length = _latest.setdefault(link.group, {})
        if length not in by_length or by_length[length].read:
            by_length[length] = _Cuts()
        by_length[length].layouts.add(layout)
        setattr(shard, _MARK, layout)
    return shard


def layout_conflict(link: Link, given: Layout | None, shards: dict[str, tuple[Tensor, int]]) -> str | None:
    """Says why this layout seems wrong, if it does. `shards` holds each one with the length of its whole sequence."""
    layout, latest = given or DEFAULT, _latest.get(link.group, {})
    for name, (shard, length) in shards.items():
        cuts = latest.get(length, _Cuts())
        cuts.read = True
        if hasattr(shard, _MARK):
            others, subject = {getattr(shard, _MARK)} - {layout}, f"{name} was"
        else:
            # A layout that is named is believed, unless it contradicts cuts that were made for this very call.
            believed = given is not None and (cuts.accepted or layout in cuts.layouts)
            others, subject = set() if believed else cuts.layouts - {layout}, f"sequences of {length} were last"
        if others and link.ranks > 1:
            return (
                f"{subject} cut with layout={others.pop()!r}, but this call's is {layout!r}"
                f"{' by default' * (given is None)}: pass the same layout to both"
            )
    for _, length in shards.values():
        latest.get(length, _Cuts()).accepted = True
    return None
