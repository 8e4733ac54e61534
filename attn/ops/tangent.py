"""The tangent pass of forward mode: like the other two, prepared once for each key, and offered as a torch op."""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from attn import dispatch
from attn.core import kinds
from attn.core.bound import run
from attn.core.kinds import ANY_TENSOR
from attn.core.prepared import CACHE, describer, remember, restore
from attn.core.problem import Outputs, Tangents
from attn.core.target import target_of
from attn.ops import layout, preparing
from attn.ops.call import FLAT_SCHEMA, LIKE_QUERY, Call, unflatten
from attn.ops.library import LIBRARY, plain
from attn.ops.passes import key_of
from attn.ops.preparing import Key, Prepared

_Rows = Annotated[Tensor | None, kinds.tensor(lambda rows: kinds.tensor_class(rows, 2))]
_Other = Annotated[Tensor | None, ANY_TENSOR]


class _Arguments(NamedTuple):
    """What the forward pass gave, and the tangents of `Call.differentiable`."""

    call: Call
    out: Annotated[Tensor, LIKE_QUERY]
    lse: Annotated[Tensor, ANY_TENSOR]
    lse_residual: _Other
    of_query: _Rows
    of_key: _Rows
    of_value: _Rows
    of_bias: _Other
    of_sinks: _Other
    of_second_bias: _Other


_describe = describer(_Arguments)
_SCHEMA = ", ".join(f"Tensor? {name}" for name in _Arguments._fields[1:])
LIBRARY.define(f"tangent({_SCHEMA}, {FLAT_SCHEMA}) -> (Tensor, Tensor)")
tangent_op = torch.ops.attn.tangent.default
_OWN = len(_Arguments._fields) - 1


def _prepare(key: Key) -> Prepared:
    call, out, lse, residual, query, keys, values, bias, sinks, second_bias = restore(_Arguments, key.classes)
    results = Outputs(*_empty_tangents(call))
    found = preparing.passed(results)
    if layout.has_no_scores(call):
        # Each row's LSE is its sink.
        return preparing.traced(_Arguments._fields, results, call, lambda: run(_of_empty_rows, sinks, found))
    keys, values = (each and layout.as_keys(each, call.mask, layout.is_in_pages(call)) for each in (keys, values))
    bias, second_bias = (each and layout.as_bghmn(each, call.query.ndim) for each in (bias, second_bias))
    spec = preparing.forward_spec(key, call, Outputs(out, lse, residual), target_of(call.query.device))._replace(
        problem=layout.problem_of(call, key.spare_sms, for_gradients=True),
        tangents=Tangents(query and layout.as_bmghk(query), keys, values, bias, sinks, second_bias),
        output_tangents=layout.as_outputs(found),
    )
    if spec.op not in {each.backend for each in dispatch.candidates(spec)}:  # it has only the other two passes
        spec = spec._replace(op=None)
    return preparing.chosen(_Arguments._fields, results, call, spec)


def _empty_tangents(call: Call) -> tuple[Tensor, Tensor]:
    new_empty = call.query.new_empty
    return new_empty(*call.out_shape, dtype=call.out_dtype), new_empty(*call.lse_shape, dtype=call.lse_dtype)


def _of_empty_rows(of_sinks: Tensor | None, results: Any) -> None:
    preparing.fill_empty_rows(results.lse.new_zeros(results.lse.shape[1:-1]) if of_sinks is None else of_sinks, results)


def run_tangent(*arguments: Any) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        out, lse, residual, *operands, bias, sinks, second_bias = plain(arguments[:_OWN])
        call = unflatten(plain(arguments[_OWN:]))
        operands = [each if each is None else each.to(call.query.dtype) for each in operands]
        lse, residual, sinks = (
            each if each is None else each.to(call.lse_dtype).contiguous() for each in (lse, residual, sinks)
        )
        given = call, out, lse, residual, *operands, bias, sinks, second_bias
        key = key_of(_describe(*given), call.query)
        return (CACHE.get(key) or remember(key, _prepare(Key(*key)))).run(*given)[:2]


LIBRARY.impl(tangent_op, run_tangent, "CompositeExplicitAutograd")
torch.library.register_fake(tangent_op, lambda *arguments: _empty_tangents(unflatten(arguments[_OWN:])), lib=LIBRARY)
