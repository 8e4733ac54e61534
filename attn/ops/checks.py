"""What a call's tensors must be. An eager call meets these only if its key is new, so they read only classes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn.core.arithmetic import broadcasts_to
from attn.core.checks import (
    FLOAT_DTYPES,
    FLOAT_NAMES,
    check_captured,
    check_dense,
    check_device,
    check_float_dtype,
    check_float_tensor,
)
from attn.core.mask import MAX_LENGTH, MaskSpec
from attn.core.quantized import features_in
from attn.core.torch_private import is_exporting, unseen_by_jit
from attn.ops.call import Call


def check_call(call: Call, out: Tensor | None = None) -> None:
    if torch.jit.is_tracing():
        with unseen_by_jit():
            return check_call(call, out)
    query, key, value, mask = call.query, call.key, call.value, call.mask
    check_operands(query, key, value, call.key_scale is not None, call.value_scale is not None)
    check_mask(mask, query, key)
    dtype = query.dtype
    key_dtype = key.dtype if call.key_scale is None else dtype
    value_dtype = value.dtype if call.value_scale is None else dtype
    if key_dtype is not dtype or value_dtype is not dtype:
        raise ValueError(f"query, key and value must have one dtype, not {dtype}, {key_dtype} and {value_dtype}")
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"query, key and value must be {FLOAT_NAMES}, not {dtype}")
    if call.sinks is not None:
        check_sinks(call.sinks, query.shape[2:-1], query.device)
    for tensor in call.captured:
        check_captured(tensor)
        check_device("a tensor that score_mod captures", tensor, query.device)
    if out is not None:
        check_float_tensor("out", out, call.out_shape, query.device)
        strides = out.stride()
        if 0 in strides and any(stride == 0 and size > 1 for stride, size in zip(strides, out.shape, strict=True)):
            raise ValueError(f"out must not be an expanded tensor, but its strides are {list(strides)}")


def check_operands(query: Any, key: Any, value: Any, coded_key: bool, coded_value: bool) -> None:
    """Devices and shapes, but for the batch size, which depends on the mask."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_dense(name, tensor)
    device = query.device
    if key.device != device or value.device != device:
        raise ValueError(f"query, key and value must be on one device, not {device}, {key.device} and {value.device}")
    key_shape, value_shape = _shape_of(key, coded_key), _shape_of(value, coded_value)
    if fault := _shape_fault(tuple(query.shape), key_shape, value_shape):
        raise ValueError(f"{fault}: query is {list(query.shape)}, key {list(key_shape)}, value {list(value_shape)}")


def _shape_of(rows: Tensor, coded: bool) -> tuple[int, ...]:
    return (*rows.shape[:-1], features_in(rows)) if coded else tuple(rows.shape)


def check_mask(mask: MaskSpec, query: Tensor, key: Tensor) -> None:
    rows, keys = query.shape[1], key.shape[1]
    # An exported program may not narrow its dynamic sizes.
    if not is_exporting() and (rows > MAX_LENGTH or (keys > MAX_LENGTH and not mask.paged)):
        raise ValueError(f"query and key may have at most {MAX_LENGTH} rows, got {rows} and {keys}")
    if mask.paged:
        _check_cache(key, mask)
    elif query.shape[0] != key.shape[0]:
        raise ValueError(f"query and key must have one batch size: query is {list(query.shape)}, key {list(key.shape)}")
    _check_score_terms(mask, query, key)
    if mask.by_blocks:
        _check_blocks(mask, query)
    if mask.indices is not None:
        _check_indices(mask.indices, query)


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


def _check_cache(key: Tensor, mask: MaskSpec) -> None:
    pages, rows = key.shape[:2]
    if rows != mask.page_size and (pages != 1 or rows % mask.page_size != 0):
        raise ValueError(
            f"with pages of {mask.page_size}, key must be [pages, {mask.page_size}, ...] or "
            f"[1, pages * {mask.page_size}, ...], not {list(key.shape)}"
        )


def _check_score_terms(mask: MaskSpec, query: Tensor, key: Tensor) -> None:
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
        if not broadcasts_to(dense.shape, scores):
            raise ValueError(f"attn_bias of shape {list(dense.shape)} does not broadcast to the scores, {list(scores)}")
        if dense is not mask.keep:
            check_float_dtype("the dtype of a tensor attn_bias, unless bool,", dense.dtype)
    if mask.slopes is not None:
        _check_slopes(mask.slopes, batch if mask.q_starts is None else mask.q_starts.shape[0] - 1, math.prod(heads))
        check_device("attn_bias's ALiBi slopes tensor", mask.slopes, query.device)


def _check_indices(indices: Tensor, query: Tensor) -> None:
    check_dense("attn_bias's TopKMask indices", indices)
    check_device("attn_bias's TopKMask indices tensor", indices, query.device)
    lists, heads = indices.shape[2] if indices.ndim == 4 else 1, math.prod(query.shape[2:-1])
    if indices.shape[0] != query.shape[0] or indices.shape[1] != query.shape[1] or heads % max(lists, 1) or not lists:
        raise ValueError(
            "TopKMask indices must be [B, Mq, k] or [B, Mq, Hk, k], where Hk divides the query heads, "
            f"but they are {list(indices.shape)} and query is {list(query.shape)}"
        )


def _check_blocks(mask: MaskSpec, query: Tensor) -> None:
    sequences = query.shape[0] if mask.q_starts is None else mask.q_starts.shape[0] - 1
    heads = list(query.shape[2:-1])
    for name, blocks, full in (
        ("FunctionMask", mask.rule_blocks, [sequences, math.prod(heads)]),
        ("BlockSparseMask", mask.sparse_blocks, [sequences, *heads]),
    ):
        if blocks is None:
            continue
        check_dense(f"attn_bias's {name}", blocks)
        check_device(f"attn_bias's {name}", blocks, query.device)
        own = list(blocks.shape[:-2])
        if len(own) > len(full) or not all(a == b or a == 1 for a, b in zip(own[::-1], full[::-1], strict=False)):
            raise ValueError(f"attn_bias's {name} is for {own} sequences and heads, which does not broadcast to {full}")


def _check_slopes(slopes: Tensor, sequences: int, heads: int) -> None:
    # Size by size: the compiler cannot look for one tuple of symbolic sizes among others.
    rows = slopes.shape[0] if slopes.ndim == 2 else 1
    if not 1 <= slopes.ndim <= 2 or slopes.shape[-1] != heads or (rows != 1 and rows != sequences):
        raise ValueError(f"ALiBi slopes must have shape [{heads}] or [{sequences}, {heads}], not {list(slopes.shape)}")


def check_sinks(sinks: Any, heads: Sequence[int], device: Any) -> None:
    """`heads` is (), (H,) or (G, H)."""
    by_group = isinstance(sinks, Tensor) and sinks.ndim == len(heads) == 2
    check_float_tensor("sinks", sinks, heads if by_group else (math.prod(heads),), device)
