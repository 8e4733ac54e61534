"""Packs a Problem into the structs that the kernels take. Each function is named for its C++ twin."""

import struct

import torch
from torch import Tensor

from attn.backends.cuda.variants import CHUNK, Bias, Features
from attn.core.mask import UNBOUNDED
from attn.core.problem import Problem
from attn.core.quantized import features_in
from attn.jit import driver

_OPERAND_BYTES = 192
_SLIDE_UNIT, _SLIDE_STEPS = 16, 1 << 30
# A section's streamed operands may fill this much of L2. The rest is for the tiles' own rows, and for the copies
# that the two halves of L2 keep of each other's data.
_SECTION_SHARE = 0.4
# Under a causal mask the longest tile is twice the average, so it takes over two tiles a block to hide it.
_TAIL_WAVES = 2.5
HEADS_IN_STEP = 2  # the most that a tile may cover for so long a tail to stay in L2


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def byte_strides(tensor: Tensor) -> list[int]:
    """With 0 for a dimension of one, which makes it broadcast."""
    return [0 if n == 1 else stride * tensor.itemsize for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def is_aligned(tensor: Tensor, size: int) -> bool:
    """Whether its rows are contiguous, and start at multiples of `size` bytes."""
    *outer, last = byte_strides(tensor)
    contiguous = last == tensor.itemsize or tensor.shape[-1] == 1
    return contiguous and all(offset % size == 0 for offset in (tensor.data_ptr(), *outer))


def fits_tma(tensor: Tensor) -> bool:
    return byte_strides(tensor)[-1] == 2 and is_aligned(tensor, 16)


def features_of(problem: Problem) -> Features:
    mask, bias = problem.mask, problem.mask.bias
    if bias is None:
        kind = Bias.NO_BIAS
    elif bias.dtype is problem.query.dtype and fits_tma(bias) and mask.k_starts is None:
        kind = Bias.TILED_BIAS  # a sequence that starts at any column would break TMA's alignment
    else:
        kind = Bias.GATHERED_BIAS
    return Features(
        element=problem.query.dtype,
        head_dim=problem.query.shape[-1],
        value_dim=features_in(problem.value),
        packed=mask.packed,
        ragged=mask.packed or mask.ragged_keys,
        left_bound=mask.left < UNBOUNDED,
        positive_scale=problem.scale > 1e-30,
        softcap=problem.softcap is not None,
        alibi=mask.slopes is not None,
        bias=kind,
        bias_type=bias.dtype if bias is not None and kind is Bias.GATHERED_BIAS else torch.float32,
        second_bias=mask.second_bias is not None,
        second_bias_type=torch.float32 if mask.second_bias is None else mask.second_bias.dtype,
        keep=mask.keep is not None,
        dropout=problem.dropout is not None,
    )


def by_rows(dense: Tensor) -> Tensor:
    """A bias or a boolean mask with its dimensions in the order of the query's."""
    return dense.permute(0, 3, 1, 2, 4)


def strided(tensor: Tensor) -> bytes:
    return struct.pack("Q4q", tensor.data_ptr(), *byte_strides(tensor)[:4])


def operand(tensor: Tensor | None, box_rows: int, window: int = 0, box_columns: int = CHUNK) -> bytes:
    """`window` is the most rows that a slice can have, if not the tensor's own. With no `box_rows` it gets no map."""
    if tensor is None:
        return bytes(_OPERAND_BYTES)
    window, row_stride = window or tensor.shape[1], byte_strides(tensor)[1]
    tensor_map = b""
    if box_rows:
        sizes = (tensor.shape[-1] * tensor.itemsize // 2, window, _SLIDE_STEPS, _SLIDE_STEPS)
        strides = (row_stride, _SLIDE_UNIT, _SLIDE_UNIT * _SLIDE_STEPS)
        tensor_map = driver.tensor_map(tensor.data_ptr(), sizes, strides, (box_columns, box_rows, 1, 1))
    return struct.pack("128s40si20x", tensor_map, strided(tensor), window)


def bias_operand(problem: Problem, features: Features, box_rows: int) -> bytes:
    bias = problem.mask.bias
    tiled = by_rows(bias) if bias is not None and features.bias is Bias.TILED_BIAS else None
    return operand(tiled, box_rows, problem.query.shape[1])


def divisor(value: int) -> bytes:
    shift = (value - 1).bit_length()
    return struct.pack("3I", value, (((1 << shift) - value) << 32) // value + 1, shift)


def mask(problem: Problem) -> bytes:
    spec = problem.mask
    tables = list(map(address, (spec.q_starts, spec.k_starts, spec.k_ends, spec.k_lengths, spec.offsets)))
    if spec.k_cumulative:
        tables[2] = tables[1] + 4
    sizes = problem.sequences, problem.query.shape[1], problem.key_capacity
    return struct.pack(
        "5Q8i", *tables, *sizes, spec.left, spec.right, spec.bottom_right, spec.offset, spec.k_cumulative
    )


def schedule(problem: Problem, counters: int, head_step: int, streamed_bytes: int) -> bytes:
    """`streamed_bytes` is what all the tiles of one head read again and again."""
    batches, _, groups, heads, _ = problem.query.shape
    bias = problem.mask.bias
    shared_bias = bias is not None and batches > 1 and byte_strides(bias)[0] == 0
    tiled_heads = groups * heads // head_step
    card = torch.cuda.get_device_properties(problem.query.device)
    fitting = max(1, int(card.L2_cache_size * _SECTION_SHARE) // max(streamed_bytes, 1))
    tail = 0
    if shared_bias:
        section = min(fitting, batches)
    elif problem.mask.banded:
        waves = _TAIL_WAVES if head_step <= HEADS_IN_STEP else 1
        section, tail = min(fitting, tiled_heads * batches), int(waves * card.multi_processor_count)
    else:
        section = 1  # tiles are alike, so their order is free to serve L2 alone
    divisors = b"".join(map(divisor, (tiled_heads, batches, heads, heads // problem.key.shape[3])))
    return struct.pack("Q48s5i4x", counters, divisors, head_step, section, tail, shared_bias, problem.spare_queries)


def _dense(tensor: Tensor | None) -> bytes:
    return b"" if tensor is None else strided(by_rows(tensor)) + struct.pack("q", byte_strides(tensor)[-1])


def scoring(problem: Problem) -> bytes:
    spec, dropout = problem.mask, problem.dropout
    return struct.pack(
        "48s48s48sQ2qQ3fIi4x",
        _dense(spec.bias),
        _dense(spec.second_bias),
        _dense(spec.keep),
        address(spec.slopes),
        *((0, 0) if spec.slopes is None else spec.slopes.stride()),
        address(dropout.seed) if dropout else 0,
        problem.scale,
        problem.softcap or 0.0,
        dropout.keep_scale if dropout else 1.0,
        dropout.threshold << 16 if dropout else 0,
        problem.query.shape[2] * problem.query.shape[3],
    )


def pages(problem: Problem) -> bytes:
    table = problem.mask.block_tables
    if table is None:
        return bytes(32)
    return struct.pack("Qq12si", address(table), table.stride(0), divisor(problem.mask.page_size), problem.key.shape[0])


def pointers(*tensors: Tensor | None) -> bytes:
    return struct.pack(f"{len(tensors)}Q", *map(address, tensors))
