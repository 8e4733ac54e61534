"""What the public functions demand of their arguments. Every error names the argument and its value."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn.core.blockscaled import SCORE_CODES
from attn.core.mask import MaskSpec
from attn.core.quantized import QuantizedKV

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_NUMBERS: tuple[type[Any], ...] = (float, int, torch.SymFloat, numbers.Real)
_FLOAT_NAMES = "float16, bfloat16, float32 or float64"


def check_dense(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise ValueError(f"{name} must be a dense tensor, not {'nested' if tensor.is_nested else tensor.layout}")


def check_float_dtype(name: str, dtype: Any) -> None:
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"{name} must be {_FLOAT_NAMES}, not {dtype!r}")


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
    if not isinstance(value, _NUMBERS) or not -math.inf < value < math.inf:
        mend = ": pass its item()" if isinstance(value, Tensor) else ""
        raise ValueError(f"{name} must be a finite number, not {value!r}{mend}")
    # An int may be too large to convert, and a NumPy scalar would compare in its own precision.
    if not -3.4e38 <= (value if isinstance(value, int) else float(value)) <= 3.4e38:
        raise ValueError(f"{name} must fit in float32 (up to 3.4e38), as kernels take it, not {value!r}")
    return float(value)


def check_precision(precision: Any) -> None:
    if not isinstance(precision, str) or precision not in SCORE_CODES:
        raise ValueError(f"precision must be one of {list(SCORE_CODES)}, not {precision!r}")


def check_qkv_dtypes(query: Tensor, key: Tensor | QuantizedKV, value: Tensor | QuantizedKV) -> None:
    dtype = query.dtype
    key_dtype = dtype if isinstance(key, QuantizedKV) else key.dtype
    value_dtype = dtype if isinstance(value, QuantizedKV) else value.dtype
    if key_dtype is not dtype or value_dtype is not dtype:
        raise ValueError(f"query, key and value must have one dtype, not {dtype}, {key_dtype} and {value_dtype}")
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"query, key and value must be {_FLOAT_NAMES}, not {dtype}")


def check_qkv_layout(query: Tensor, key: Tensor | QuantizedKV, value: Tensor | QuantizedKV) -> None:
    """Devices and shapes, but for the batch size, which depends on the mask."""
    device = query.device
    if key.device != device or value.device != device:
        raise ValueError(f"query, key and value must be on one device, not {device}, {key.device} and {value.device}")
    if fault := _shape_fault(tuple(query.shape), tuple(key.shape), tuple(value.shape)):
        raise ValueError(f"{fault}: query is {list(query.shape)}, key {list(key.shape)}, value {list(value.shape)}")


def _shape_fault(query: tuple[int, ...], key: tuple[int, ...], value: tuple[int, ...]) -> str | None:
    rank = len(query)
    if not 3 <= rank <= 5 or len(key) != rank or len(value) != rank:
        return "query, key and value must all be [B, M, K], all [B, M, H, K] or all [B, M, G, H, K]"
    if key[:-1] != value[:-1]:
        return "key and value may differ only in their head dim"
    if query[-1] != key[-1]:
        return "query and key must have the same head dim"
    if key[-1] == 0 or value[-1] == 0:
        return "head dims must be at least 1"
    if rank == 5 and query[2] != key[2]:
        return "query and key must have the same number of groups"
    if rank > 3 and query[-2] != key[-2] and (key[-2] == 0 or query[-2] % key[-2] != 0):
        return "the heads of key must divide the heads of query in the layout [B, M, (G,) H, K]"
    return None


def check_cache(key: Tensor, mask: MaskSpec) -> None:
    pages, rows = key.shape[:2]
    if rows != mask.page_size and (pages != 1 or rows % mask.page_size != 0):
        raise ValueError(
            f"with pages of {mask.page_size}, key must be [pages, {mask.page_size}, ...] or "
            f"[1, pages * {mask.page_size}, ...], not {list(key.shape)}"
        )


def check_score_terms(mask: MaskSpec, query: Tensor, key: Tensor) -> None:
    """The parts of a bias whose shape depends on the heads, which lowering does not know."""
    batch, queries, *heads, _ = query.shape
    # Under a paged mask the columns are positions in a sequence. With lengths, the bias says how many there can be.
    keys = key.shape[1] if mask.block_tables is None else mask.block_tables.shape[1] * mask.page_size
    has_lengths = mask.k_lengths is not None or mask.k_ends is not None
    for dense in mask.dense_terms:
        check_dense("attn_bias", dense)
        check_device("attn_bias", dense, query.device)
        own_width = mask.paged and dense.ndim > 0 and (has_lengths or dense.shape[-1] > keys)
        scores = (batch, *heads, queries, max(dense.shape[-1], 1) if own_width else keys)
        sizes = zip(reversed(dense.shape), reversed(scores), strict=False)
        if dense.ndim > len(scores) or not all(size == full or size == 1 for size, full in sizes):
            raise ValueError(f"attn_bias of shape {list(dense.shape)} does not broadcast to the scores, {list(scores)}")
        if dense is not mask.keep:
            check_float_dtype("the dtype of a tensor attn_bias, unless bool,", dense.dtype)
    if mask.slopes is not None:
        _check_slopes(mask.slopes, batch if mask.q_starts is None else mask.q_starts.shape[0] - 1, math.prod(heads))
        check_device("attn_bias's ALiBi slopes tensor", mask.slopes, query.device)


def _check_slopes(slopes: Tensor, sequences: int, heads: int) -> None:
    # Size by size: the compiler cannot look for one tuple of symbolic sizes among others.
    rows = slopes.shape[0] if slopes.ndim == 2 else 1
    if not 1 <= slopes.ndim <= 2 or slopes.shape[-1] != heads or (rows != 1 and rows != sequences):
        raise ValueError(f"ALiBi slopes must have shape [{heads}] or [{sequences}, {heads}], not {list(slopes.shape)}")
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("ALiBi slopes have requires_grad=True, but get no gradient: detach them or use a tensor bias")


def check_sinks(sinks: Any, heads: Sequence[int], device: torch.device) -> None:
    """`heads` is (), (H,) or (G, H)."""
    by_group = isinstance(sinks, Tensor) and sinks.ndim == len(heads) == 2
    check_float_tensor("sinks", sinks, heads if by_group else (math.prod(heads),), device)


def check_seed(seed: Any, device: torch.device) -> None:
    check_dense("seed", seed)
    check_device("seed", seed, device)
    if seed.dtype is not torch.int64 or seed.numel() != 1:
        raise ValueError(f"seed must hold one int64, not {seed.dtype} of shape {list(seed.shape)}")


def check_out(out: Any, shape: Sequence[int], device: torch.device, output_dtype: torch.dtype | None) -> None:
    check_float_tensor("out", out, shape, device)
    if output_dtype is not None and output_dtype != out.dtype:
        raise ValueError(f"output_dtype is {output_dtype}, but out is {out.dtype}")
    strides = out.stride()
    if 0 in strides and any(stride == 0 and size > 1 for stride, size in zip(strides, shape, strict=True)):
        raise ValueError(f"out must not be an expanded tensor, but its strides are {list(strides)}")
