"""Checks that the bias classes share."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from attn.core.mask import MAX_LENGTH, UNBOUNDED
from attn.core.torch_private import check_when_run, is_exporting


class MaskError(ValueError, AssertionError, RuntimeError):
    """Bad input, which code written for xformers expects as one of the other two."""


def is_violated(fault: bool) -> bool:
    """Whether `fault` holds. If that depends on data which a compiler cannot see, its program checks as it runs."""
    if fault is False or not torch.compiler.is_compiling():
        return fault
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    if guard_or_false(fault):
        return True
    check_when_run(torch.sym_not(fault))
    return False


def integer(name: str, value: Any, least: int | None, most: int | None = None) -> int:
    if not isinstance(value, int | torch.SymInt):
        # Reading a tensor would synchronise, and freeze a value that the caller may mean to change.
        if isinstance(value, Tensor) or not hasattr(value, "__index__"):
            raise MaskError(f"{name} must be an int, got {value!r}")
        value = operator.index(value)
    if least is not None and is_violated(value < least):
        raise MaskError(f"{name} must be at least {least}, got {value}")
    if most is not None and is_violated(value > most):
        raise MaskError(f"{name} must be at most {most}, got {value}")
    return value


def lengths(name: str, values: Iterable[int], count: int | None = None, most: int = MAX_LENGTH) -> list[int]:
    """A checked copy of one host integer per sequence."""
    if isinstance(values, Tensor):
        raise MaskError(f"{name} must be a list of ints, got a tensor; SequenceMask takes tensors")
    if not hasattr(values, "__iter__"):
        raise MaskError(f"{name} must be a list of ints, got {values!r}")
    entry = f"each entry of {name}"
    checked = [integer(entry, value, 0, most) for value in values]
    if count is not None and len(checked) != count:
        raise MaskError(f"{name} must have {count} entries, one per sequence, got {len(checked)}")
    return checked


def window(left: int, right: int) -> tuple[int, int]:
    """How far a window reaches on each side of the diagonal."""
    return min(integer("window_left", left, 0), UNBOUNDED), min(integer("window_right", right, 0), UNBOUNDED)


def causal_reach(window_size: int) -> int:
    """How far left a causal window reaches: its size counts the diagonal."""
    return min(integer("window_size", window_size, 1) - 1, UNBOUNDED)


def table(name: str, tensor: Tensor, device: torch.device | None, entries: int | None = None) -> Tensor:
    """Returns a one-dimensional table if kernels can read it where it lies. A `device` of None accepts any."""
    _int32_on(name, tensor, device)
    if tensor.ndim != 1 or not tensor.is_contiguous():
        raise MaskError(f"{name} must be 1-D and contiguous, got shape {list(tensor.shape)}, strides {tensor.stride()}")
    if entries is not None and tensor.numel() != entries:
        raise MaskError(f"{name} must have {entries} entries, got {tensor.numel()}")
    return tensor


def pages(block_tables: Tensor, page_size: int, sequences: int, k_len: int, device: torch.device | None) -> None:
    integer("page_size", page_size, 1, MAX_LENGTH)
    _int32_on("block_tables", block_tables, device)
    shape = block_tables.shape
    if len(shape) != 2 or shape[0] < sequences:
        raise MaskError(f"block_tables must be [sequences, pages] for {sequences} sequences, got {list(shape)}")
    if block_tables.stride(1) != 1 and block_tables.numel() > shape[0]:
        raise MaskError(f"block_tables must have contiguous rows, got strides {block_tables.stride()}")
    # An exported program may not narrow its dynamic sizes.
    if is_exporting():
        return
    if shape[1] * page_size > MAX_LENGTH:
        raise MaskError(f"block_tables holds {shape[1]} pages of {page_size} keys per sequence, over {MAX_LENGTH}")
    if k_len % page_size:
        raise MaskError(f"key has {k_len} rows, which is not a multiple of page_size {page_size}")


def is_causal_bias(tensor: Any) -> bool:
    """torch's CausalBias is a tensor whose values mean nothing. Importing its module would load the compiler."""
    return type(tensor) is not Tensor and isinstance(tensor, Tensor) and hasattr(tensor, "seq_len_kv")


def refuse_causal_bias(tensor: Any) -> None:
    if is_causal_bias(tensor):
        variant = tensor.variant.name.lower()
        ours = "LowerTriangularFromBottomRightMask" if variant == "lower_right" else "LowerTriangularMask"
        raise MaskError(
            f"attn_bias cannot be torch's causal_{variant}(), which holds no values: use attn.bias.{ours}()"
        )


def single_batch(mask: object, batch: int) -> None:
    if batch != 1:
        raise MaskError(f"{type(mask).__name__} packs its sequences into a batch of 1, but query has batch {batch}")


def _int32_on(name: str, tensor: Tensor, device: torch.device | None) -> None:
    if not isinstance(tensor, Tensor):
        raise MaskError(f"{name} must be an int32 tensor, got {type(tensor).__name__}")
    if tensor.dtype != torch.int32:
        raise MaskError(f"{name} must be an int32 tensor, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise MaskError(f"attn_bias has {name} on {tensor.device}, but query is on {device}; move it with .to()")
