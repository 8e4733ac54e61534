"""Checks that the cache's functions share."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from attn.bias import _checks as bias_checks
from attn.core.checks import check_dense, check_device, checked_number


def integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    """The masks' check with a plain ValueError: only they need the other bases that xformers' callers catch."""
    try:
        return bias_checks.integer(name, value, least, most)
    except bias_checks.MaskError as error:
        raise ValueError(*error.args) from None


def listed(name: str, values: Any, longest: int) -> list[Any]:
    if isinstance(values, Tensor | str) or not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list, not {values!r}")
    entries = list(islice(values, longest + 1))
    if len(entries) > longest:
        raise ValueError(f"{name} may have at most {longest} entries")
    return entries


def integers(name: str, values: Any, longest: int, most: int | None = None) -> list[int]:
    return [integer(f"each entry of {name}", value, 0, most) for value in listed(name, values, longest)]


def positive(name: str, value: Any) -> float:
    if checked_number(name, value) <= 0:
        raise ValueError(f"{name} must be positive, not {value}")
    return float(value)


def index_tensor(name: str, tensor: Any, shape: Sequence[int], device: torch.device) -> None:
    check_dense(name, tensor)
    check_device(name, tensor, device)
    if tensor.dtype not in (torch.int32, torch.int64) or tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must be int32 or int64 {list(shape)}, not {tensor.dtype} {list(tensor.shape)}")


def writable(name: str, tensor: Tensor) -> None:
    strides = tensor.stride()
    if 0 in strides and any(stride == 0 and size > 1 for stride, size in zip(strides, tensor.shape, strict=True)):
        raise ValueError(f"{name} is written to, so it must not be expanded, but its strides are {list(strides)}")
