"""Runs users' functions of scalars on many at once, under `torch.vmap`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attn.core.torch_private import call_with_side_effects
from attn.scores.errors import FunctionError, first_line, located, raised_at

_GetItem = Callable[[Tensor, Any], Tensor]
# Their first argument gives only a shape, a dtype or a device, as `b` does in torch's `and_masks`.
_TEMPLATES = frozenset(
    [getattr(Tensor, f"new_{fill}") for fill in ("zeros", "ones", "full", "tensor")]
    + [getattr(torch, f"{fill}_like") for fill in ("zeros", "ones", "full")]
    + [getattr(Tensor, name).__get__ for name in ("device", "dtype", "shape")]
)


def take(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]`, where a 0-d tensor in `index` is clamped into range. Plain indexing would ask for its value."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(_is_scalar(item) for item in items):
        return tensor[index]
    skipped = tensor.ndim - len([item for item in items if item is not None and item is not Ellipsis])
    tensor = tensor[tuple([slice(None) if isinstance(item, Tensor) else item for item in items])]
    indices: list[Tensor | None] = []
    for item in items:
        if _is_scalar(item):
            size = tensor.shape[len(indices)]
            indices.append(item.long().clamp(-size, size - 1))
        elif not isinstance(item, int):
            indices += [None] * skipped if item is Ellipsis else [item if isinstance(item, Tensor) else None]
    return torch.ops.aten.index(tensor, indices)


def _is_scalar(item: Any) -> bool:
    return isinstance(item, Tensor) and item.ndim == 0 and item.dtype is not torch.bool and not item.is_floating_point()


def call_on_scalars(
    function: Callable[..., Any], scalars: Sequence[Any], getitem: _GetItem = take, unread: set[int] | None = None
) -> Any:
    """With `getitem` in place of a tensor's own indexing. The places of the scalars that it reads leave `unread`."""

    def call() -> Any:
        with _IndexingBy(getitem, scalars, unread):
            return function(*scalars)

    return call_with_side_effects(call) if torch.compiler.is_dynamo_compiling() else call()


class _IndexingBy(TorchFunctionMode):
    def __init__(self, getitem: _GetItem, scalars: Sequence[Any], unread: set[int] | None) -> None:
        super().__init__()
        self._getitem, self._scalars, self._unread = getitem, scalars, unread

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._unread:
            given = _flat((args[1:] if func in _TEMPLATES else args, tuple(kwargs.values()) if kwargs else ()))
            for place in list(self._unread):
                if any(each is self._scalars[place] for each in given):
                    self._unread.remove(place)
        if func is Tensor.__getitem__ or func is operator.getitem:  # the second under a strict export
            return self._getitem(*args)
        return func(*args, **(kwargs or {}))


def _flat(values: Any) -> list[Any]:
    return [leaf for each in values for leaf in (_flat(each) if isinstance(each, tuple | list) else (each,))]


def on_grid(rule: Callable[..., Any], *axes: Tensor, unread: set[int] | None = None) -> Tensor:
    """A bool for every combination of the axes' entries, with all their dimensions. The rule may write to them."""

    def on_scalars(*indices: Tensor) -> Tensor:
        seen = call_on_scalars(rule, indices, take, unread)
        if isinstance(seen, bool):
            return torch.full((), seen, device=axes[0].device)
        if not isinstance(seen, Tensor) or seen.dtype is not torch.bool or seen.numel() != 1:
            given = f"{seen.dtype} {list(seen.shape)}" if isinstance(seen, Tensor) else type(seen).__name__
            raise FunctionError(located(f"mask_mod must return one bool, not {given}", first_line(rule)))
        return seen.reshape(()) if seen.ndim else seen

    def along_the_rest(*scalars: Tensor) -> Tensor:
        """Each vmap has one argument, since `in_dims` for several take the host longer."""
        if len(scalars) == len(axes):
            return on_scalars(*scalars)

        def mapped(axis: Tensor) -> Tensor:
            return torch.vmap(mapped)(axis) if axis.ndim else along_the_rest(*scalars, axis)

        return mapped(axes[len(scalars)])

    try:
        seen = along_the_rest()
    except RuntimeError as error:
        if not str(error).startswith("vmap"):
            raise
        raise FunctionError(_why_unmapped(error)) from error
    return seen.to(axes[0].device)


def _why_unmapped(error: RuntimeError) -> str:
    fault = "asks for a value, as `if`, `and`, `or`, `int` and a list's index do: use torch.where, &, | and tensors"
    if "random" in str(error):
        fault = "draws random numbers: draw them into a tensor first, and index that"
    elif "data-dependent control flow" not in str(error) and ".item()" not in str(error):
        fault = f"cannot run on many scores at once: {error}"
    line, source = raised_at(error)
    return located(f"mask_mod, in `{source}`, {fault}", line)
