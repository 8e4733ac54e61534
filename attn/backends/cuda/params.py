"""A Problem as the fields of the structs that the kernels take. Each function is named for its struct in `csrc/`."""

import ctypes
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn.backends.cuda.variants import CHUNK, HEADS_IN_STEP, Bias, Features
from attn.core.bound import later, most, smallest
from attn.core.bound_tensor import VECTOR_BYTES, broadcast_strides, row_alignment
from attn.core.mask import MAX_LENGTH, UNBOUNDED
from attn.core.problem import Coefficients, Gradients, Outputs, Problem
from attn.core.quantized import features_in
from attn.jit import driver
from attn.scores import cuda as scores
from attn.scores.expression import ScoreMod

Fields = dict[str, Any]

_SLIDE_UNIT, _SLIDE_STEPS = 16, 1 << 30
# A section's streamed operands may fill this much of L2. The rest is for the tiles' own rows, and for the copies
# that the two halves of L2 keep of each other's data.
_SECTION_SHARE = 0.4
# Under a causal mask the longest tile is twice the average, so it takes over two tiles a block to hide it.
_TAIL_WAVES = 2.5
_LISTED_PADDING, _LISTED_SQUARE = (2048, 1 << 16), (256, 1 << 18)  # the lengths at which `lists_keep`


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def byte_strides(tensor: Tensor) -> list[int]:
    return [stride * tensor.itemsize for stride in broadcast_strides(tensor)]


def has_aligned_rows(tensor: Tensor) -> bool:
    return byte_strides(tensor)[-1] == 2 and row_alignment(tensor) == VECTOR_BYTES


def is_by_key(dense: Tensor) -> bool:
    """Whether all queries share it."""
    return broadcast_strides(dense)[3] == 0


def lists_keep(problem: Problem) -> bool:
    """Whether `keep` is worth turning into bitmaps first, so that what it hides is skipped.

    Key padding costs little as it is, and narrow heads would lose more by their smaller tiles than they gain.
    """
    mask, (_, queries, _, _, head_dim) = problem.mask, problem.query.shape
    if mask.keep is None or mask.rule_blocks is not None or mask.packed or mask.k_starts is not None:
        return False
    if broadcast_strides(mask.keep)[4] == 0:  # its bitmaps would be far larger than it is
        return False
    lengths = most(queries), most(problem.key_capacity)
    if is_by_key(mask.keep):
        return head_dim > CHUNK and min(lengths) >= _LISTED_PADDING[0] and max(lengths) <= _LISTED_PADDING[1]
    return min(lengths) >= _LISTED_SQUARE[0] and max(lengths) <= _LISTED_SQUARE[1]


def features_of(problem: Problem) -> Features:
    mask, bias = problem.mask, problem.mask.bias
    if bias is None:
        kind = Bias.NO_BIAS
    elif is_by_key(bias):
        kind = Bias.KEY_BIAS
    elif bias.dtype is problem.query.dtype and has_aligned_rows(bias) and mask.k_starts is None:
        kind = Bias.TILED_BIAS  # a sequence that starts at any column would break that alignment
    else:
        kind = Bias.GATHERED_BIAS
    listed_keep = lists_keep(problem)
    # With a score function between them, `keep` cannot be added along with a bias.
    key_keep = mask.keep is not None and not listed_keep and is_by_key(mask.keep) and problem.score_mod is None
    return Features(
        element=problem.query.dtype,
        head_dim=problem.query.shape[-1],
        value_dim=features_in(problem.value),
        packed=mask.packed,
        ragged=mask.packed or mask.ragged_keys,
        left_bound=most(mask.left) < UNBOUNDED,
        positive_scale=problem.positive_scale,
        softcap=problem.softcap is not None,
        alibi=mask.slopes is not None,
        bias=kind,
        bias_type=bias.dtype if bias is not None and kind is not Bias.TILED_BIAS else torch.float32,
        second_bias=mask.second_bias is not None,
        second_bias_type=torch.float32 if mask.second_bias is None else mask.second_bias.dtype,
        keep=mask.keep is not None and not listed_keep and not key_keep,
        key_keep=key_keep,
        rule=mask.rule_blocks is not None or listed_keep,
        sparse_grain=0 if mask.sparse_blocks is None else math.gcd(128, mask.sparse_rows, mask.sparse_columns),
        top_k=mask.indices is not None,
        score_mod=problem.score_mod and scores.printed(problem.score_mod),
        dropout=problem.dropout is not None,
    )


def by_rows(dense: Tensor) -> Tensor:
    """A tensor whose rows are its fourth dimension, as a bias's are, with its dimensions in the query's order."""
    return dense.permute(0, 3, 1, 2, *range(4, dense.ndim))


def strided(tensor: Tensor) -> Fields:
    names = "batch_stride", "row_stride", "group_stride", "head_stride"
    return {"data": tensor.data_ptr(), **dict(zip(names, byte_strides(tensor), strict=False))}


def scales(coefficients: Coefficients | None) -> Fields | None:
    return None if coefficients is None else strided(coefficients.scale)


def operand(tensor: Tensor, box_rows: int, box_columns: int = CHUNK) -> Fields:
    """With no `box_rows` it gets no map."""
    if not box_rows:
        return {"tensor": strided(tensor)}
    anchor, columns = _anchor(tensor.device.index), tensor.shape[-1] * tensor.itemsize // 2
    opaque = later(_tensor_map, anchor, columns, byte_strides(tensor)[1], box_columns, box_rows)
    return {"map": {"opaque": opaque}, "tensor": strided(tensor), "anchor": anchor}


@functools.cache
def _anchor(device: int) -> int:
    with torch.cuda.device(device):
        return driver.allocate(256)


@functools.lru_cache(maxsize=1024)
def _tensor_map(anchor: int, columns: int, row_stride: int, box_columns: int, box_rows: int) -> bytes:
    """It holds no tensor's address and no length, so a model has a few of them in all."""
    sizes = (columns, MAX_LENGTH, _SLIDE_STEPS, _SLIDE_STEPS)
    strides = (row_stride, _SLIDE_UNIT, _SLIDE_UNIT * _SLIDE_STEPS)
    return driver.tensor_map(anchor, sizes, strides, (box_columns, box_rows, 1, 1))


def bias_operand(problem: Problem, features: Features, box_rows: int) -> Fields | None:
    bias = problem.mask.bias
    return operand(by_rows(bias), box_rows) if bias is not None and features.bias is Bias.TILED_BIAS else None


def tiled_bias(problem: Problem, features: Features) -> Fields | None:
    bias = problem.mask.bias
    return strided(by_rows(bias)) if bias is not None and features.bias is Bias.TILED_BIAS else None


def divisor(value: int) -> Fields:
    terms = later(_magic_and_shift, value)
    return {"value": value, "magic": terms[0], "shift": terms[1]}


@functools.lru_cache(maxsize=1024)
def _magic_and_shift(value: int) -> tuple[int, int]:
    shift = (value - 1).bit_length()
    return (((1 << shift) - value) << 32) // value + 1, shift


def mask(problem: Problem) -> Fields:
    spec = problem.mask
    fields: Fields = {name: address(getattr(spec, name)) for name in ("q_starts", "k_starts", "k_lengths", "offsets")}
    fields["k_ends"] = address(spec.k_starts) + 4 if spec.k_cumulative else address(spec.k_ends)
    fields |= {name: getattr(spec, name) for name in ("left", "right", "bottom_right", "offset", "k_cumulative")}
    if spec.by_blocks or lists_keep(problem):
        fields |= {"covered_queries": spec.covered_queries, "covered_keys": spec.covered_keys}
    sizes = {"sequences": problem.sequences, "query_rows": problem.query.shape[1], "key_capacity": problem.key_capacity}
    return fields | sizes


def schedule(
    problem: Problem,
    counters: int,
    head_step: int,
    streamed_bytes: int,
    lists: Fields | None = None,
    splits: int = 1,
    cluster_size: int = 1,
) -> Fields:
    """`streamed_bytes` is what all the tiles of one head read again and again."""
    batches, _, groups, heads, _ = problem.query.shape
    bias = problem.mask.bias
    card = torch.cuda.get_device_properties(problem.query.device)
    # A small one stays in L2 in any order, and neighbouring heads are then better read together.
    large_bias = bias is not None and math.prod(map(most, bias.shape)) * bias.itemsize > card.L2_cache_size // 8
    shared_bias = (
        bias is not None and large_bias and batches != 1 and byte_strides(bias)[0] == 0 and not is_by_key(bias)
    )
    uneven = problem.mask.banded or lists is not None
    tiled_heads = groups * heads // head_step * splits
    fitting = int(card.L2_cache_size * _SECTION_SHARE) // (streamed_bytes + 1)
    section, tail = 1, 0  # where tiles are alike, their order is free to serve L2 alone
    if shared_bias or uneven:
        section = later(max, 1, smallest(fitting, batches if shared_bias else tiled_heads * batches))
    if uneven and not shared_bias:
        tail = int((_TAIL_WAVES if head_step <= HEADS_IN_STEP else 1) * card.multi_processor_count) // cluster_size
    return {
        "counters": counters,
        "heads": divisor(tiled_heads),
        "batches": divisor(batches),
        "heads_per_group": divisor(heads),
        "heads_per_kv_head": divisor(problem.sharing),
        "splits": divisor(splits),
        "head_step": head_step,
        "section": section,
        "tail": tail,
        "batch_fastest": shared_bias,
        "spare_rows": problem.spare_queries,
        "lists": lists,
    }


def dense(tensor: Tensor | None) -> Fields | None:
    return None if tensor is None else {"rows": strided(by_rows(tensor)), "column_stride": byte_strides(tensor)[-1]}


def scoring(problem: Problem, dcaptured: Sequence[Tensor | None] = ()) -> Fields:
    spec, dropout = problem.mask, problem.dropout
    fields: Fields = {name: dense(getattr(spec, name)) for name in ("bias", "second_bias", "keep")}
    fields |= {"scale": problem.scale, "softcap": problem.softcap, "keep_scale": 1.0}
    if spec.slopes is not None:
        by_sequence, by_head = spec.slopes.stride()
        fields |= {"slopes": address(spec.slopes), "slope_sequence_stride": by_sequence, "slope_head_stride": by_head}
    if dropout is not None:
        fields |= {
            "seed": address(dropout.seed),
            "keep_scale": dropout.keep_scale,
            "drop_below": dropout.threshold << 16,
        }
    if problem.score_mod is not None:
        fields["score_mod"] = score_mod(problem.score_mod, dcaptured)
    return fields | {"heads": problem.query.shape[2] * problem.query.shape[3]}


def score_mod(function: ScoreMod, gradients: Sequence[Tensor | None]) -> Fields:
    tensors = [
        {"data": each.data_ptr(), "gradient": address(gradient), "sizes": each.shape, "strides": byte_strides(each)}
        for each, gradient in itertools.zip_longest(function.tensors, gradients)
    ]
    typed = list(zip(function.numbers, function.expression.number_types, strict=True))
    floats = [later(_as_float32, number) if kind == "float" else None for number, kind in typed]
    return {
        "tensors": tensors,
        "floats": floats,
        "integers": [None if kind == "float" else number for number, kind in typed],
    }


def _as_float32(number: float) -> float:
    """`struct` would refuse one that overflows."""
    return ctypes.c_float(number).value


def pages(problem: Problem) -> Fields | None:
    table = problem.mask.block_tables
    if table is None:
        return None
    size = divisor(problem.mask.page_size)
    return {"table": address(table), "stride": table.stride(0), "size": size, "count": problem.key.shape[0]}


def forward(problem: Problem, outputs: Outputs) -> Fields:
    """What every card's tiled forward kernel has in its `Params`."""
    return {
        "mask": mask(problem),
        "scoring": scoring(problem),
        "pages": pages(problem),
        "sinks": address(problem.sinks),
        "lse": address(outputs.lse),
        "lse_residual": address(outputs.lse_residual),
    }


def backward(problem: Problem, saved: Outputs, gradients: Gradients) -> Fields:
    """The same for the backward kernels."""
    return {
        "mask": mask(problem),
        "scoring": scoring(problem, gradients.dcaptured),
        "lse": address(saved.lse),
        "lse_residual": address(saved.lse_residual),
        "delta": address(gradients.delta),
    }
