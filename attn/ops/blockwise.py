"""The op that evaluates a `Formula` block by block in PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.backends.reference import formulas
from attn.backends.reference.formulas import Placed
from attn.core.bound import trace
from attn.core.formula import Formula, Layout, operand_layouts, parse
from attn.core.prepared import CACHE, remember, restore
from attn.core.problem import Problem
from attn.ops import layout
from attn.ops.call import FLAT_SCHEMA, Call, unflatten
from attn.ops.library import LIBRARY, plain
from attn.ops.preparing import ForwardArguments, describe_forward

LIBRARY.define(f"blockwise(str formula, Tensor? rows, Tensor[] extras, {FLAT_SCHEMA}) -> Tensor[]")
blockwise_op = torch.ops.attn.blockwise.default

_WRITTEN_ONCE = Layout.ROWS, Layout.LSE, Layout.CHOSEN  # the others are summed at full precision and rounded once


class _Outline(NamedTuple):
    layout: Layout
    shape: Sequence[int]
    dtype: torch.dtype


def _outlines(formula: Formula, call: Call, rows: Any) -> tuple[list[Any], list[Any]]:
    """Of the formula's operands and results."""
    query, key = call.query, call.key
    if formula.function == "attention":
        results = [(Layout.ROWS, call.out_shape, call.out_dtype), (Layout.LSE, call.lse_shape, call.lse_dtype)]
    elif formula.function == "weights":
        tables = call.mask.block_tables
        columns = key.shape[1] if tables is None else tables.shape[1] * call.mask.page_size
        results = [(Layout.CHOSEN, (query.shape[0], *query.shape[2:-1], rows.shape[0], columns), call.out_dtype)]
    else:
        sharing = query.shape[-2] // max(key.shape[-2], 1) if query.ndim > 3 else 1
        results = [(Layout.KEYS, (*key.shape[:-1], sharing), call.out_dtype)]
    operands = zip(operand_layouts(len(call.captured)), call.differentiable, strict=True)
    return formula.follow(
        [None if tensor is None else _Outline(kind, tensor.shape, tensor.dtype) for kind, tensor in operands],
        [_Outline(*result) for result in results],
    )


def _blockwise(text: str, rows: Tensor | None, extras: list[Tensor], *flat: Any) -> list[Tensor]:
    formula, call = parse(text), unflatten(plain(flat))
    operands, outlines = _outlines(formula, call, rows)
    if rows is not None:
        rows = _from_the_start(rows, call.query.shape[1])
    results = [
        call.query.new_zeros(
            shape, dtype=dtype if kind in _WRITTEN_ONCE else torch.promote_types(dtype, call.lse_dtype)
        )
        for kind, shape, dtype in outlines
    ]
    with torch.no_grad():
        tensors = [*call.differentiable, *plain(extras)]
        if formula.function != "attention":
            operands[2] = None  # the key stands in for the value
        given = [each and _placed(each.layout, x, call) for each, x in zip(operands, tensors, strict=True)]
        filled = [_placed(each.layout, x, call) for each, x in zip(outlines, results, strict=True)]
        if layout.has_no_scores(call):
            blind = layout.as_bghm(call.query.new_ones(call.lse_shape, dtype=torch.bool))
            formulas.evaluate_blind_rows(formula, blind, given, filled, call.lse_dtype)
        else:
            formulas.evaluate(formula, _problem_of(call), given, filled, rows)
    return [result.to(outline.dtype) for result, outline in zip(results, outlines, strict=True)]


def _fake_blockwise(text: str, rows: Tensor | None, extras: list[Tensor], *flat: Any) -> list[Tensor]:
    call = unflatten(flat)
    return [call.query.new_empty(shape, dtype=dtype) for _, shape, dtype in _outlines(parse(text), call, rows)[1]]


def _from_the_start(rows: Tensor, count: int) -> Tensor:
    for row in rows[(rows < -count) | (rows >= count)][:1].tolist():
        raise ValueError(f"rows holds {row}, but query has {count} rows")
    return rows % max(count, 1)


def _placed(kind: Layout, tensor: Any, call: Call) -> Placed:
    if kind is Layout.ROWS:
        tensor = layout.as_bmghk(tensor)
    elif kind is Layout.KEYS:
        tensor = layout.as_keys(tensor, call.mask, call.key.shape[1] == call.mask.page_size)
    elif kind is Layout.LSE:
        tensor = layout.as_bghm(tensor)
    elif kind in (Layout.SCORES, Layout.CHOSEN):
        tensor = layout.as_bghmn(tensor, call.query.ndim)
    return Placed(kind, tensor)


def _problem_of(call: Call) -> Problem:
    """With real tensors."""
    key = Problem, describe_forward(call, None)

    def bound() -> Problem:
        return layout.with_converted_terms(
            layout.problem_of(restore(ForwardArguments, key[1]).call, 0, for_gradients=True)
        )

    return (CACHE.get(key) or remember(key, trace(bound, ForwardArguments._fields)))(call, None)


LIBRARY.impl(blockwise_op, _blockwise, "CompositeExplicitAutograd")
torch.library.register_fake(blockwise_op, _fake_blockwise, lib=LIBRARY)
