"""The cache and the rotary tables of `flash_attn_with_kvcache`."""

from typing import NamedTuple

from torch import Tensor


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    pages: Tensor | None  # None if sequence b is row b
    lengths: Tensor | None  # None if it is full
    sequences: int

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.pages is None else self.pages.shape[1])


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool
    advances: bool  # whether each query has its own position, or all have the first's
    starts: Tensor | None = None  # the first new position, if it is not the cache's length
