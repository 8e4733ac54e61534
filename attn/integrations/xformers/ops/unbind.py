"""Stacking without a copy, for tensors that already lie evenly spaced in one storage."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn.core.torch_private import are_transforms_active


def get_stack_strides(tensors: Sequence[Tensor], dim: int) -> tuple[int, ...] | None:
    """The strides of a view equal to `torch.stack(tensors, dim)`, or None if there is no such view."""
    if len(tensors) < 2 or not -tensors[0].ndim - 1 <= dim <= tensors[0].ndim:
        return None
    first = tensors[0]
    step = int(tensors[1].storage_offset() - first.storage_offset())
    if step < 0 or any(
        _placement(tensor, place * step) != _placement(first, 0) for place, tensor in enumerate(tensors)
    ):
        return None
    return _inserted(first.stride(), dim, step)


def stack_or_none(tensors: Sequence[Tensor], dim: int) -> Tensor | None:
    """`torch.stack(tensors, dim)` as a differentiable view, or None if it would need a copy."""
    strides = get_stack_strides(tensors, dim)
    return None if strides is None else _StackedView.apply(dim, strides, *tensors)


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """`torch.unbind`, whose backward pass makes no copy if the gradients are already stacked."""
    # Compilers and transforms have no storage to compare.
    if torch.compiler.is_compiling() or are_transforms_active() or not x.requires_grad:
        return x.unbind(dim)
    return _Unbind.apply(x, dim)


def _placement(tensor: Tensor, shift: int) -> tuple[Any, ...]:
    return id(tensor.untyped_storage()), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset() - shift


def _inserted(values: Sequence[int], dim: int, value: int) -> tuple[int, ...]:
    dim %= len(values) + 1
    return *values[:dim], value, *values[dim:]


class _StackedView(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dim: int, strides: tuple[int, ...], *tensors: Tensor) -> Tensor:
        ctx.dim = dim
        return tensors[0].as_strided(_inserted(tensors[0].shape, dim, len(tensors)), strides)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *gradient.unbind(ctx.dim)


class _Unbind(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> tuple[Tensor, ...]:
        ctx.dim = dim
        return x.unbind(dim)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        stacked = stack_or_none(gradients, ctx.dim)
        return torch.stack(gradients, ctx.dim) if stacked is None else stacked, None
