"""The passes as torch ops, through which compilers, transforms, modes and tensor subclasses see attention.

An op cannot return None, so a result that was not asked for crosses it as a tensor with no elements. The
gradients of a score function's tensors cross it as one, end to end.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from attn.core.kinds import PLAIN_TYPES, any_lazy
from attn.core.problem import Outputs
from attn.core.torch_private import is_watched, sees_tangents
from attn.ops import flops, passes
from attn.ops.call import FLAT_SCHEMA, AllGradients, Call, flatten, tensors_of, unflatten
from attn.ops.preparing import empty_outputs, keeps_residual

LIBRARY = torch.library.Library("attn", "DEF")
LIBRARY.define(f"forward({FLAT_SCHEMA}) -> (Tensor, Tensor, Tensor)")
LIBRARY.define(f"forward_into(Tensor(a!) out, {FLAT_SCHEMA}) -> Tensor")
LIBRARY.define(
    f"backward(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor? lse_residual, {FLAT_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
forward_op = torch.ops.attn.forward.default
forward_into_op = torch.ops.attn.forward_into.default
backward_op = torch.ops.attn.backward.default


def outputs_from(call: Call, out: Tensor, lse: Tensor, residual: Tensor) -> Outputs:
    return Outputs(out, lse if call.needs_lse else None, residual if keeps_residual(call) else None)


def gradients_from(call: Call, *results: Tensor) -> AllGradients:
    dq, dk, dv, dbias, dsinks, joined = results
    sizes = [0 if each is None else each.numel() for each in call.learned]
    dcaptured = passes.like_captured(call, joined.split(sizes) if _learns(call) else [None] * len(sizes))
    has_dbias, has_dsinks = call.needs_bias_gradient, call.sinks is not None
    return AllGradients(dq, dk, dv, dbias if has_dbias else None, dsinks if has_dsinks else None, dcaptured)


def _learns(call: Call) -> bool:
    return call.score_mod is not None and call.score_mod.learned != 0


def _joined(call: Call, dcaptured: Iterable[Tensor | None]) -> Tensor | None:
    if not _learns(call):
        return None
    return torch.cat([each.flatten().to(call.lse_dtype) for each in dcaptured if each is not None])


def needs_op(call: Call, *others: Tensor | None) -> bool:
    """Meta tensors, subclasses and lazy values need the op too: a backend could not read them from memory."""
    if is_watched() or call.query.is_meta:
        return True
    tensors = [tensor for tensor in (*tensors_of(flatten(call)), *call.captured, *others) if tensor is not None]
    return not PLAIN_TYPES.issuperset(map(type, tensors)) or any_lazy(tensors)


def refuse_forward_mode(what: str) -> None:
    """Left to itself, an op would silently give a tangent of zero."""
    if sees_tangents():
        raise NotImplementedError(f"{what} has no forward-mode derivative (jvp, jacfwd, dual tensors)")


def _with_placeholders(call: Call, results: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(call.query.new_empty(0) if result is None else result for result in results)


def plain(arguments: Iterable[Any]) -> list[Any]:
    """A subclass that leaves ops to torch arrives as it is."""
    return [
        x.as_subclass(Tensor) if type(x) not in PLAIN_TYPES and isinstance(x, Tensor) else x
        for x in [plain(each) if type(each) is list else each for each in arguments]
    ]


def _forward(*flat: Any) -> tuple[Tensor, ...]:
    refuse_forward_mode("an exported or traced attention")  # which calls the op directly
    with torch.no_grad():
        call = unflatten(plain(flat))
        return _with_placeholders(call, passes.run_forward(call))


def _forward_into(*arguments: Any) -> Tensor:
    with torch.no_grad():
        out, *flat = plain(arguments)
        call = unflatten(flat)
        return _with_placeholders(call, passes.run_forward(call, out))[1]


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    with torch.no_grad():
        dout, dlse, out, lse, residual, *flat = plain(arguments)
        call = unflatten(flat)
        found = passes.run_backward(passes.backward_arguments(call, Outputs(out, lse, residual), dout, dlse))
        return _with_placeholders(call, (*found[:-1], _joined(call, found.dcaptured)))


def _fake_forward(*flat: Any) -> tuple[Tensor, ...]:
    flops.register()
    call = unflatten(flat)
    return _with_placeholders(call, empty_outputs(call))


def _fake_forward_into(out: Tensor, *flat: Any) -> Tensor:
    return _fake_forward(*flat)[1]


def _fake_backward(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, residual: Tensor | None, *flat: Any
) -> tuple[Tensor, ...]:
    call = unflatten(flat)
    inputs = (call.query, call.key, call.value, call.mask.bias if call.needs_bias_gradient else None, call.sinks)
    gradients = [None if tensor is None else tensor.new_empty(tensor.shape) for tensor in inputs]
    return _with_placeholders(call, (*gradients, _joined(call, call.learned)))


for _op, _real, _fake in (
    (forward_op, _forward, _fake_forward),
    (forward_into_op, _forward_into, _fake_forward_into),
    (backward_op, _backward, _fake_backward),
):
    LIBRARY.impl(_op, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _fake, lib=LIBRARY)
