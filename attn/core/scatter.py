"""Sums by index in a fixed order, whatever `torch.use_deterministic_algorithms` says."""

from collections.abc import Sequence

import torch
from torch import Tensor


def add_at(total: Tensor, indices: Sequence[Tensor], addends: Tensor) -> None:
    """`total[indices] += addends`, where a place may be named several times."""
    if not total.is_cpu:  # there `index_put_` sorts, and `index_add_` races; on a CPU it is `index_put_` that races
        total.index_put_(tuple(indices), addends, accumulate=True)
        return
    offsets = torch.zeros((), dtype=torch.int64, device=total.device)
    for dim, (size, stride) in enumerate(zip(total.shape, total.stride(), strict=True)):
        if dim < len(indices):
            offsets = offsets + indices[dim].long() % size * stride
        else:
            offsets = offsets[..., None] + torch.arange(size, device=total.device) * stride
    span = 1 + sum((size - 1) * stride for size, stride in zip(total.shape, total.stride(), strict=True))
    if offsets.numel():
        total.as_strided((span,), (1,)).index_add_(0, offsets.flatten(), addends.expand(offsets.shape).flatten())
