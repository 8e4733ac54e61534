"""The two passes on real tensors: describe the arguments, find what was prepared for their key, and run it."""

import contextlib
import contextvars
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attn.backends.base import Spec
from attn.core.kinds import PLAIN_TYPES, UNREADABLE, any_lazy, tensor_class
from attn.core.lost_writes import raise_pending
from attn.core.overlap import overlaps, overlaps_itself
from attn.core.prepared import CACHE, remember
from attn.core.problem import Outputs
from attn.core.target import Target
from attn.core.torch_private import is_deterministic
from attn.ops import layout, preparing
from attn.ops.call import FLAT_FIELDS, TENSOR_POSITIONS, AllGradients, Call, flatten, spread, tensors_of, unflatten
from attn.ops.checks import check_call
from attn.ops.preparing import Key, Prepared, describe_backward, describe_forward

SPARE_SMS = contextvars.ContextVar("spare_sms", default=0)

# By the argument that each tensor of a call came in.
_ARGUMENTS = {"query": "query", "key": "key", "value": "value", "sinks": "sinks", "seed": "seed"}
_ARGUMENTS |= {f"{of}_{part}": f"the coefficients of {of}" for of in ("key", "value") for part in ("scale", "shift")}


@contextlib.contextmanager
def sparing_sms(count: int) -> Iterator[None]:
    """Sets `Problem.spare_sms` for the passes that this thread launches inside the block."""
    token = SPARE_SMS.set(count)
    try:
        yield
    finally:
        SPARE_SMS.reset(token)


def key_of(classes: Hashable, query: Tensor) -> tuple[Any, ...]:
    """The fields of a `Key`."""
    precision = torch.backends.cuda.matmul.fp32_precision if query.dtype is torch.float32 else None
    return classes, is_deterministic(), SPARE_SMS.get(), precision


def prepared_forward(call: Call, out: Tensor | None, classes: tuple[Hashable, ...]) -> Prepared:
    key = key_of(classes, call.query)
    prepared = CACHE.get(key)
    if prepared is None:
        check_call(call, out)
        prepared = remember(key, preparing.prepare_forward(Key(*key)))
    return prepared


def prepared_heads_first(call: Call) -> Prepared:
    """Its launch takes Q, K and V as [B, H, M, K], which saves their owner three views. `call` has those views."""
    key = key_of(describe_forward(call, None), call.query)
    prepared = CACHE.get((key, "heads first"))
    if prepared is None:
        check_call(call, None)
        prepared = remember((key, "heads first"), preparing.prepare_forward(Key(*key), heads_first=True))
    return prepared


def run_forward(call: Call, out: Tensor | None = None, prepared: Prepared | None = None) -> Outputs:
    prepared = prepared or prepared_forward(call, out, describe_forward(call, out))
    raise_pending()
    if out is not None:
        claim(out, call)
    return prepared.run(call, out)


def backward_arguments(call: Call, saved: Outputs, dout: Tensor, dlse: Tensor | None) -> tuple[Any, ...]:
    """The fields of a `Backward`."""
    out, lse, residual = saved
    assert lse is not None
    lse, residual = lse.contiguous(), None if residual is None else residual.contiguous()
    dout = dout if dout.dtype is call.query.dtype else dout.to(call.query.dtype)
    return call, out, dout, lse, residual, None if dlse is None else dlse.contiguous()


def prepared_after(forward: Prepared, call: Call, saved: Outputs, dout: Any, spare_sms: int) -> Prepared | None:
    """For the very tensors that `forward` ran on, whose classes its key has. None unless it gives all the gradients."""
    try:
        key = forward, key_of(tensor_class(dout, 2), call.query)
    except UNREADABLE:
        return None
    prepared = CACHE.get(key)
    if prepared is None and dout.dtype is call.query.dtype and _is_one_launch(call):
        whole = Key(*key_of(describe_backward(*backward_arguments(call, saved, dout, None)), call.query))
        prepared = remember(key, preparing.prepare_backward(whole._replace(spare_sms=spare_sms)))
    return prepared


def _is_one_launch(call: Call) -> bool:
    """The other gradients take more steps."""
    return call.sinks is None and call.mask.second_bias is None and call.score_mod is None


def run_backward(arguments: tuple[Any, ...], classes: tuple[Hashable, ...] | None = None) -> AllGradients:
    call, _, _, lse, residual, _ = arguments
    key = key_of(classes or describe_backward(*arguments), call.query)
    prepared = CACHE.get(key) or remember(key, preparing.prepare_backward(Key(*key)))
    dq, dk, dv, delta, dbias, dcaptured = prepared.run(*arguments)
    if dcaptured:
        dcaptured = like_captured(call, dcaptured)
    if call.sinks is None:
        return AllGradients(dq, dk, dv, dbias, None, dcaptured)
    residual = None if residual is None else layout.as_bghm(residual)
    dsinks = sinks_gradient(call.sinks, layout.as_bghm(lse), residual, layout.as_bghm(delta))
    return AllGradients(dq, dk, dv, dbias, dsinks, dcaptured)


def like_captured(call: Call, sums: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    pairs = zip(call.learned, sums, strict=True)
    return tuple(None if own is None or each is None else each.reshape(own.shape).to(own.dtype) for own, each in pairs)


def specs_of(call: Call, out: Tensor | None = None, target: Target | None = None) -> tuple[Spec, Spec]:
    """Of a checked call's two passes, whatever kind of tensors it has."""

    def readable(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or (type(tensor) in PLAIN_TYPES and not any_lazy([tensor])):
            return tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    call = unflatten(list(map(readable, spread(call))))
    return preparing.specs_of(Key(*key_of(describe_forward(call, readable(out)), call.query)), target)


def claim(out: Tensor, call: Call) -> None:
    """Only addresses can tell this, so every call with `out` is asked."""
    for position, tensor in zip(TENSOR_POSITIONS, tensors_of(flatten(call)), strict=True):
        if tensor is not None and overlaps(out, tensor):
            name = _ARGUMENTS.get(FLAT_FIELDS[position], "attn_bias")
            raise ValueError(f"out must not share memory with {name}, but at {out.data_ptr():#x} it overlaps it")
    if any(overlaps(out, tensor) for tensor in call.captured):
        raise ValueError("out must not share memory with a tensor that score_mod captures")
    if overlaps_itself(out):
        raise ValueError(f"out must not share memory with itself, but its strides are {list(out.stride())}")
    # Kernels write behind autograd's back. This lets it notice if it had saved the old contents.
    torch.autograd.graph.increment_version(out)


def sinks_gradient(sinks: Tensor, lse: Tensor, residual: Tensor | None, delta: Tensor) -> Tensor:
    """A sink is a key whose value is 0, so each row gives it -probability * delta."""
    exponent = sinks.reshape(*lse.shape[1:3], 1).to(lse.dtype) - lse
    if residual is not None:
        exponent -= residual
    shares = torch.where(lse == -math.inf, 0, exponent.exp_() * delta)
    return shares.sum((0, 3)).neg_().to(sinks.dtype).reshape(sinks.shape)
