"""Checks of single arguments. Every error names the argument and its value."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn.core.blockscaled import SCORE_CODES
from attn.core.torch_private import is_watched

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_NUMBERS: tuple[type[Any], ...] = (float, int, torch.SymFloat, numbers.Real)
FLOAT_NAMES = "float16, bfloat16, float32 or float64"


def check_dense(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise ValueError(f"{name} must be a dense tensor, not {'nested' if tensor.is_nested else tensor.layout}")


def check_float_dtype(name: str, dtype: Any) -> None:
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"{name} must be {FLOAT_NAMES}, not {dtype!r}")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the attention is on {device}")


def check_float_tensor(name: str, tensor: Any, shape: Sequence[int], device: torch.device) -> None:
    check_dense(name, tensor)
    check_float_dtype(f"the dtype of {name}", tensor.dtype)
    check_device(name, tensor, device)
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def checked_number(name: str, value: Any) -> float:
    if type(value) is float and -3.4e38 <= value <= 3.4e38:
        return value
    if not isinstance(value, _NUMBERS) and hasattr(value, "ndim"):
        value = _number_in(name, value)
    if not isinstance(value, _NUMBERS) or not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    # An int may be too large to convert, and a NumPy scalar would compare in its own precision.
    if not -3.4e38 <= (value if isinstance(value, int) else float(value)) <= 3.4e38:
        raise ValueError(f"{name} must fit in float32 (up to 3.4e38), as kernels take it, not {value!r}")
    return float(value)


def check_scalar(name: str, array: Any) -> None:
    if array.ndim != 0 or (isinstance(array, Tensor) and array.is_complex()):
        raise ValueError(f"{name} must be one real number, not {array.dtype} of shape {list(array.shape)}")


def _number_in(name: str, array: Any) -> Any:
    """Of a tensor, or an array of NumPy's."""
    check_scalar(name, array)
    if isinstance(array, Tensor) and array.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} has requires_grad=True, but gets no gradient from this function: detach it")
    if isinstance(array, Tensor) and (array.is_meta or is_watched()):
        raise ValueError(f"under a compiler, tracer or transform, {name} must be a Python number, not a tensor")
    return array.item()


def check_precision(precision: Any) -> None:
    if not isinstance(precision, str) or precision not in SCORE_CODES:
        raise ValueError(f"precision must be one of {list(SCORE_CODES)}, not {precision!r}")


def check_seed(seed: Any, device: torch.device) -> None:
    check_dense("seed", seed)
    check_device("seed", seed, device)
    if seed.dtype is not torch.int64 or seed.numel() != 1:
        raise ValueError(f"seed must hold one int64, not {seed.dtype} of shape {list(seed.shape)}")


def check_captured(tensor: Tensor) -> None:
    check_dense("a tensor that score_mod captures", tensor)
    if 0 in tensor.shape:
        raise ValueError(f"a tensor that score_mod captures must not be empty, but is {list(tensor.shape)}")
