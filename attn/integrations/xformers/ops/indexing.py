"""Gathering and scattering whole samples, as stochastic depth does."""

from collections.abc import Sequence

import torch
from torch import Tensor


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """`input[index] += alpha * scaling * source`, in place and differentiable. Returns `input`."""
    if index.ndim != 1 or tuple(source.shape) != (*index.shape, *input.shape[1:]):
        raise ValueError(
            f"source must hold one row of input for each index: input is {list(input.shape)}, "
            f"index {list(index.shape)}, source {list(source.shape)}"
        )
    if scaling is not None:
        if scaling.shape != source.shape[-1:]:
            raise ValueError(f"scaling must have shape {list(source.shape[-1:])}, not {list(scaling.shape)}")
        # In float32 at least, so that the product and its gradient are each rounded once.
        source, alpha = (source * scaling.to(torch.promote_types(scaling.dtype, torch.float32))).mul_(alpha), 1
    return input.index_add_(0, index, source.to(input.dtype), alpha=alpha)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The chosen rows of each source, flattened and joined."""
    if not sources or len(sources) != len(indices):
        raise ValueError(
            f"sources and indices must be as many, and at least one, not {len(sources)} and {len(indices)}"
        )
    return torch.cat([source.index_select(0, index).flatten() for source, index in zip(sources, indices, strict=True)])
