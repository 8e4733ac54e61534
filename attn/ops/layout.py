"""From the caller's layouts to the one that backends see. Q, K, V and dense biases are viewed, never copied."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn.core.dropout import Dropout
from attn.core.facts import FEW_KEYS, Facts
from attn.core.mask import MaskSpec
from attn.core.problem import Coefficients, Outputs, Problem
from attn.core.quantized import features_in
from attn.core.target import Target
from attn.ops.call import Call

SPARE_SMS = contextvars.ContextVar("spare_sms", default=0)


@contextlib.contextmanager
def sparing_sms(count: int) -> Iterator[None]:
    """Sets `Problem.spare_sms` for the passes that this thread launches inside the block."""
    token = SPARE_SMS.set(count)
    try:
        yield
    finally:
        SPARE_SMS.reset(token)


def as_bmghk(tensor: Tensor) -> Tensor:
    rank = tensor.ndim
    if rank == 4:
        return tensor.unsqueeze(2)
    return tensor if rank == 5 else tensor.unsqueeze(2).unsqueeze(2)


def as_bghm(rows: Tensor) -> Tensor:
    return rows if rows.ndim == 4 else rows.unsqueeze(1)


def as_bghmn(dense: Tensor, rank: int) -> Tensor:
    """A bias broadcasts from the right against scores of the query's `rank`, whose first dimension is the batch."""
    shape = (1,) * (rank - dense.ndim) + dense.shape
    return dense.view(shape[0], *(1,) * (5 - rank), *shape[1:])


def as_keys(tensor: Tensor, mask: MaskSpec) -> Tensor:
    """K, V or their gradient. A paged cache in xformers' layout, [1, pages * page_size, ...], is cut into pages."""
    tensor = as_bmghk(tensor)
    if mask.block_tables is not None and tensor.shape[1] != mask.page_size:
        return tensor[0].unflatten(0, (-1, mask.page_size))
    return tensor


def as_sinks(sinks: Tensor, dtype: torch.dtype) -> Tensor:
    if sinks.ndim != 1:
        sinks = sinks.flatten()
    return (sinks if sinks.dtype is dtype else sinks.to(dtype)).contiguous()


def has_score_terms(mask: MaskSpec) -> bool:
    return mask.bias is not None or mask.keep is not None or mask.slopes is not None


def as_outputs(outputs: Outputs) -> Outputs:
    out, lse, residual = outputs
    return Outputs(
        as_bmghk(out), None if lse is None else as_bghm(lse), None if residual is None else as_bghm(residual)
    )


def has_no_scores(call: Call) -> bool:
    """Whether shapes alone say that no query meets a key. Backends never see such a call."""
    if not (call.query.numel() and call.key.numel()):
        return True
    mask = call.mask
    if mask.block_tables is not None and not mask.block_tables.numel():
        return True
    return mask.q_starts is not None and mask.q_starts.numel() < 2


def forward_problem(call: Call) -> Problem:
    """Heads that the caller expanded from one (stride 0) count as one, so kernels load them once."""
    key, value = as_keys(call.key, call.mask), as_keys(call.value, call.mask)
    if call.key_scale is not None or call.value_scale is not None:
        return _quantized_problem(call, key, value)
    if not key.stride()[3] and not value.stride()[3]:
        key, value = key.narrow(3, 0, 1), value.narrow(3, 0, 1)
    return _problem(call, key, value)


def _quantized_problem(call: Call, key: Tensor, value: Tensor) -> Problem:
    def by_row(coefficient: Tensor | None) -> Tensor | None:
        return None if coefficient is None else as_keys(coefficient.expand(*call.key.shape[:-1], -1), call.mask)

    coefficients = call.key_scale, call.key_shift, call.value_scale, call.value_shift
    parts: list[Any] = [key, value, *(by_row(c if c is None else torch.atleast_1d(c)) for c in coefficients)]
    if not any(part.stride(3) for part in parts if part is not None):
        parts = [None if part is None else part.narrow(3, 0, 1) for part in parts]
    key, value, key_scale, key_shift, value_scale, value_shift = parts
    return _problem(call, key, value)._replace(
        key_coefficients=None if key_scale is None else Coefficients(key_scale, key_shift),
        value_coefficients=None if value_scale is None else Coefficients(value_scale, value_shift),
    )


def backward_problem(call: Call) -> Problem:
    """Expanded heads stay apart: each has its own gradient, which shows if the expanded tensor is the leaf."""
    return _problem(call, as_keys(call.key, call.mask), as_keys(call.value, call.mask))


def _problem(call: Call, key: Tensor, value: Tensor) -> Problem:
    query, mask, scale, sinks = as_bmghk(call.query), call.mask, call.scale, call.sinks
    if has_score_terms(mask):
        mask = as_problem_mask(mask, query, call.query.ndim)
    if scale is None:
        scale = query.shape[4] ** -0.5
    if sinks is not None:
        sinks = as_sinks(sinks, call.lse_dtype)
    dropout = None if call.seed is None else Dropout(call.p, call.seed)
    return Problem(
        query, key, value, mask, scale, call.softcap, sinks, dropout, SPARE_SMS.get(), None, None, call.batch_invariant
    )


def as_problem_mask(mask: MaskSpec, query: Tensor, rank: int) -> MaskSpec:
    sequences = query.shape[0] if mask.q_starts is None else mask.q_starts.shape[0] - 1
    return mask._replace(
        bias=None if mask.bias is None else as_bghmn(mask.bias, rank),
        second_bias=None if mask.second_bias is None else as_bghmn(mask.second_bias, rank),
        keep=None if mask.keep is None else as_bghmn(mask.keep, rank),
        slopes=None if mask.slopes is None else mask.slopes.float().expand(sequences, query.shape[2] * query.shape[3]),
    )


def facts_of(call: Call, problem: Problem, out: Tensor, target: Target) -> Facts:
    query, key, value, mask = problem[:4]
    _, queries, _, heads, head_dim = query.shape
    kv_heads, value_dim = value.shape[3], features_in(value)
    if 0 < mask.max_q < queries:
        queries = mask.max_q
    # Positional, in the order of the fields: keywords cost a microsecond on every call.
    return Facts(
        target,
        query.dtype,
        call.out_dtype,
        head_dim,
        value_dim,
        1 << (queries - 1).bit_length(),
        heads // kv_heads,
        _is_aligned(query) and _is_aligned(key) and _is_aligned(value) and _is_aligned(out),
        mask.banded,
        mask.packed,
        mask.ragged_keys,
        mask.k_starts is not None,
        mask.keys_overlap,
        mask.page_size,
        None if mask.bias is None else mask.bias.dtype,
        mask.keep is not None,
        mask.slopes is not None,
        call.softcap is not None,
        call.sinks is not None,
        call.seed is not None,
        call.needs_gradient,
        call.needs_bias_gradient,
        torch.are_deterministic_algorithms_enabled(),
        call.key_scale is not None or call.value_scale is not None,
        mask.block_tables is not None or mask.k_lengths is not None,
        call.batch_invariant,
        (mask.max_k or problem.key_capacity) > FEW_KEYS,
        call.precision,
    )


def _is_aligned(tensor: Tensor) -> bool:
    batch, row, group, head, feature = tensor.stride()
    return feature == 1 and not (tensor.data_ptr() | (batch | row | group | head) * tensor.itemsize) & 15
