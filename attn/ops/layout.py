"""From the caller's layouts to the one that backends see. Q, K, V and dense biases are viewed, never copied."""

from typing import Any

import torch
from torch import Tensor

from attn.core.bound import most, run
from attn.core.dropout import Dropout
from attn.core.mask import MAX_LENGTH, MaskSpec
from attn.core.problem import Coefficients, Outputs, Problem
from attn.ops.call import Call


def as_bmghk(tensor: Tensor) -> Tensor:
    for _ in range(5 - tensor.ndim):
        tensor = tensor.unsqueeze(2)
    return tensor


def as_bghm(rows: Tensor) -> Tensor:
    return rows if rows.ndim == 4 else rows.unsqueeze(1)


def as_bghmn(dense: Tensor, rank: int) -> Tensor:
    """A bias broadcasts from the right against scores of the query's `rank`, whose first dimension is the batch."""
    for dim in [0] * (rank - dense.ndim) + [1] * (5 - rank):
        dense = dense.unsqueeze(dim)
    return dense


def as_keys(tensor: Tensor, mask: MaskSpec, in_pages: bool) -> Tensor:
    """K, V or their gradient. A paged cache in xformers' layout, [1, pages * page_size, ...], is cut into pages."""
    tensor = as_bmghk(tensor)
    if not mask.paged or in_pages:
        return tensor
    (_, rows, *rest), (_, *strides) = tensor.shape, tensor.stride()
    return tensor.as_strided((rows // mask.page_size, mask.page_size, *rest), (strides[0] * mask.page_size, *strides))


def as_outputs(outputs: Outputs) -> Outputs:
    return Outputs(as_bmghk(outputs.out), *(None if rows is None else as_bghm(rows) for rows in outputs[1:]))


def has_score_terms(mask: MaskSpec) -> bool:
    return mask.bias is not None or mask.keep is not None or mask.slopes is not None


def has_no_scores(call: Call) -> bool:
    """Whether shapes alone say that no query meets a key. Backends never see such a call."""
    mask = call.mask
    if 0 in call.query.shape or 0 in call.key.shape or (mask.block_tables is not None and 0 in mask.block_tables.shape):
        return True
    if mask.indices is not None and 0 in mask.indices.shape:
        return True
    if any(blocks is not None and 0 in blocks.shape for blocks in (mask.rule_blocks, mask.sparse_blocks)):
        return True
    return mask.q_starts is not None and most(mask.q_starts.shape[0]) < 2


def is_in_pages(call: Any) -> bool:
    return call.key.relations


def problem_of(call: Any, spare_sms: int, for_gradients: bool = False) -> Problem:
    """Of a call whose tensors are bound.

    Heads that the caller expanded from one (stride 0) count as one, so that kernels load them once. But each has a
    gradient of its own, which shows if the expanded tensor is the leaf.
    """
    query, mask = as_bmghk(call.query), call.mask
    coefficients = call.key_scale, call.key_shift, call.value_scale, call.value_shift
    by_row = (each and each.expand(*call.key.shape[:-1], each.shape[-1] if each.ndim else 1) for each in coefficients)
    parts = [each and as_keys(each, mask, is_in_pages(call)) for each in (call.key, call.value, *by_row)]
    if not for_gradients and not any(part.stride(3) for part in parts if part):
        parts = [part and part.narrow(3, 0, 1) for part in parts]
    key, value, key_scale, key_shift, value_scale, value_shift = parts
    problem = Problem(
        query,
        key,
        value,
        mask,
        scale=query.shape[4] ** -0.5 if call.scale is None else call.scale,
        softcap=call.softcap,
        dropout=call.seed and Dropout(call.p, call.seed),
        spare_sms=spare_sms,
        key_coefficients=_coefficients(key_scale, key_shift),
        value_coefficients=_coefficients(value_scale, value_shift),
        batch_invariant=call.batch_invariant,
        mean_queries=abs(mask.q_starts.relations) if mask.packed else MAX_LENGTH,
        score_mod=call.score_mod,
        value_in_key=call.value.relations[1] and value.dtype is key.dtype,
    )
    return problem._replace(mask=_with_dense_views(problem, call.query.ndim), sinks=call.sinks)


def _coefficients(scale: Any, shift: Any) -> Coefficients | None:
    return scale and Coefficients(scale, shift, all(each.relations[1] for each in (scale, shift) if each))


def _with_dense_views(problem: Problem, rank: int) -> MaskSpec:
    mask: Any = problem.mask
    views = {
        name: as_bghmn(getattr(mask, name), rank)
        for name in ("bias", "second_bias", "keep", "sparse_blocks")
        if getattr(mask, name)
    }
    if mask.indices:
        views["indices"] = as_bmghk(mask.indices).narrow(3, 0, mask.indices.relations[1])
    return mask._replace(**views)


def with_converted_terms(problem: Problem) -> Problem:
    """Sinks and slopes as kernels take them. This may add steps to the launch."""
    mask, heads = problem.mask, problem.query.shape[2] * problem.query.shape[3]
    lse_dtype = torch.promote_types(problem.query.dtype, torch.float32)
    if mask.slopes is not None:
        slopes = mask.slopes if mask.slopes.dtype is torch.float32 else _copied(mask.slopes, torch.float32)
        problem = problem._replace(mask=mask._replace(slopes=slopes.expand(problem.sequences, heads)))
    if (sinks := problem.sinks) is not None and (sinks.dtype is not lse_dtype or sinks.stride() != (1,)):
        problem = problem._replace(sinks=_copied(sinks, lse_dtype).as_strided((heads,), (1,)))
    return problem


def _copied(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    copy = tensor.new_empty(*tensor.shape, dtype=dtype)
    run(Tensor.copy_, copy, tensor)
    return copy
