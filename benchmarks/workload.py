"""An attention call described by its sizes, and random inputs for it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Workload(NamedTuple):
    batch: int
    length: int
    heads: int = 16
    head_dim: int = 128
    causal: bool = False
    window: int = 0  # of a causal mask, counting the diagonal
    packed: tuple[int, ...] = ()  # the lengths of causal sequences that add up to `length`
    bias: bool = False  # a [1, H, M, M] tensor with no gradient
    dropout: float = 0.0
    queries: int = 0  # if fewer than `length`, in an unmasked call
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    @property
    def rows(self) -> int:
        return self.queries or self.length

    def visible_pairs(self) -> int:
        if not self.causal:
            return self.rows * self.length
        pairs = 0
        for length in self.packed or [self.length]:
            width = min(self.window or length, length)
            pairs += width * (width + 1) // 2 + (length - width) * width
        return pairs

    def flops(self, pass_name: str) -> float:
        forward = 4 * self.batch * self.visible_pairs() * self.heads * self.head_dim
        return forward if pass_name == "forward" else 2.5 * forward

    def first_keys(self) -> Tensor:
        """The first key that each query sees under the causal mask."""
        lengths = torch.tensor(self.packed or [self.length])
        first = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        if self.window:
            first = first.maximum(torch.arange(self.length) - self.window + 1)
        return first.to(self.device)


class Inputs(NamedTuple):
    workload: Workload
    query: Tensor  # each [B, M, H, K]
    key: Tensor
    value: Tensor
    dout: Tensor
    bias: Tensor | None


def random_inputs(workload: Workload) -> Inputs:
    generator = torch.Generator(workload.device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=workload.dtype, device=workload.device)

    rows, columns, heads = workload.rows, workload.length, workload.heads
    query, key, value, dout = (
        normal(workload.batch, length, heads, workload.head_dim) for length in (rows, columns, columns, rows)
    )
    return Inputs(workload, query, key, value, dout, normal(1, heads, rows, columns) if workload.bias else None)
