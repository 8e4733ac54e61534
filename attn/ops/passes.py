"""The two passes on real tensors: allocate the results, choose a backend, launch it."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from attn import dispatch
from attn.backends.base import Replay
from attn.core.mask import MaskSpec
from attn.core.memo import Memo
from attn.core.problem import Gradients, Outputs, Problem, Upstream
from attn.core.target import Target, target_of
from attn.ops import layout
from attn.ops.call import MASK_TENSOR_POSITIONS, AttentionGradients, Call, flatten, options_of, tensors_of

_backward_replays: Memo[Replay] = Memo()


def keeps_residual(call: Call) -> bool:
    return call.needs_lse and call.mask.bias is not None


def empty_outputs(call: Call, out: Tensor | None = None) -> Outputs:
    """Contiguous, in the caller's layout: strides never depend on the backend."""
    query = call.query
    if out is None:
        out = query.new_empty(*call.out_shape, dtype=call.out_dtype)
    if not call.needs_lse:
        return Outputs(out)
    lse = query.new_empty(*call.lse_shape, dtype=call.lse_dtype)
    return Outputs(out, lse, torch.empty_like(lse) if keeps_residual(call) else None)


def empty_gradient(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def run_forward(call: Call, out: Tensor | None = None) -> Outputs:
    if out is not None:
        coefficients = (call.key_scale, call.key_shift), (call.value_scale, call.value_shift)
        claim(out, call.query, call.key, call.value, side_inputs(call.mask, call.sinks, *coefficients))
    outputs = empty_outputs(call, out)
    if layout.has_no_scores(call):
        fill_empty_rows(call, outputs)
        return outputs

    device = call.query.device
    target = target_of(device)
    problem, views = layout.forward_problem(call), layout.as_outputs(outputs)
    backend = dispatch.backend_to_run("forward", layout.facts_of(call, problem, views.out, target), call.forward_op)
    check_backward_op(call, views.out, target)
    launch(backend.forward, device, target, problem, views)
    return outputs


def check_backward_op(call: Call, out: Tensor, target: Target) -> None:
    """An unfit choice should fail in the forward pass, not after the rest of the model has run."""
    if call.needs_gradient and call.backward_op is not None:
        dispatch.choose("backward", layout.facts_of(call, layout.backward_problem(call), out, target), call.backward_op)


def run_backward(call: Call, saved: Outputs, dout: Tensor, dlse: Tensor | None) -> AttentionGradients:
    query, mask = call.query, call.mask
    dq, dk, dv = empty_gradient(query), empty_gradient(call.key), empty_gradient(call.value)
    dbias = empty_gradient(mask.bias) if mask.bias is not None and call.needs_bias_gradient else None
    assert saved.lse is not None
    lse = saved.lse.contiguous()
    residual = None if saved.lse_residual is None else saved.lse_residual.contiguous()
    dout = dout if dout.dtype is query.dtype else dout.to(query.dtype)
    dlse = None if dlse is None else dlse.contiguous()
    delta = torch.empty_like(lse)

    read, fresh = (saved.out, lse, residual, dout, dlse), (dq, dk, dv, dbias, delta)
    # Where no backend offers replays, no call pays for a signature.
    if _backward_replays and (replay := _backward_replays.get(_backward_signature(call, read, fresh))) and replay():
        return AttentionGradients(dq, dk, dv, dbias)

    lse, delta = layout.as_bghm(lse), layout.as_bghm(delta)
    residual = None if residual is None else layout.as_bghm(residual)
    dlse = None if dlse is None else layout.as_bghm(dlse)
    if layout.has_no_scores(call):
        for gradient in (dq, dk, dv, dbias, delta):
            if gradient is not None:
                gradient.zero_()
        if dlse is not None:
            delta -= dlse
    else:
        device = query.device
        target = target_of(device)
        problem = layout.backward_problem(call)
        saved = Outputs(layout.as_bmghk(saved.out), lse, residual)
        upstream = Upstream(layout.as_bmghk(dout), dlse)
        gradients = Gradients(
            layout.as_bmghk(dq),
            layout.as_keys(dk, mask),
            layout.as_keys(dv, mask),
            delta,
            None if dbias is None else layout.as_bghmn(dbias, query.ndim),
        )
        facts = layout.facts_of(call, problem, saved.out, target)
        backend = dispatch.backend_to_run("backward", facts, call.backward_op)
        replay = launch(backend.backward, device, target, problem, saved, upstream, gradients)
        if replay and (signature := _backward_signature(call, read, fresh)):
            _backward_replays.remember(signature, replay)

    dsinks = None if call.sinks is None else sinks_gradient(call.sinks, lse, residual, delta)
    return AttentionGradients(dq, dk, dv, dbias, dsinks)


def _backward_signature(call: Call, read: tuple[Tensor | None, ...], fresh: tuple[Tensor | None, ...]) -> Hashable:
    """All that decides the backend and its launches, and no tensor. None if the pass must not be replayed.

    The forward pass's plan cannot stand for the layouts: a hook may hand saved tensors back in others.
    """
    # A backend may get sinks and slopes as copies, which are gone by the next call.
    if call.sinks is not None or call.mask.slopes is not None or dispatch.is_recording():
        return None
    flat = flatten(call)
    try:
        described = [t if t is None else (t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors_of(flat) + read]
    except RuntimeError:  # a tensor that has outlived a torch.func transform has no address, though its views do
        return None
    return (
        call.query.device,
        options_of(flat),
        layout.SPARE_SMS.get(),
        torch.are_deterministic_algorithms_enabled(),
        *described,
        *[t if t is None else t.data_ptr() for t in fresh],
    )


def launch(run: Callable[..., Replay | None], device: torch.device, target: Target, *records: Any) -> Replay | None:
    """Runs a backend with its GPU current and autocast off. Both nearly always hold already."""
    on_gpu = target.is_gpu
    device_type = "cuda" if on_gpu else target.platform
    if on_gpu and torch.cuda.current_device() != device.index:
        with torch.cuda.device(device):
            return launch(run, device, target, *records)
    if records and isinstance(records[0], Problem):
        check_tables_on_a_cpu(records[0])
    if not torch.is_autocast_enabled(device_type):
        return run(*records)
    torch.set_autocast_enabled(device_type, False)  # far cheaper than entering torch.autocast
    try:
        return run(*records)
    finally:
        torch.set_autocast_enabled(device_type, True)


def check_tables_on_a_cpu(problem: Problem) -> None:
    if problem.query.is_cpu and problem.mask.places_rows:
        problem.read_tables()


def side_inputs(
    mask: MaskSpec,
    sinks: Tensor | None,
    key_coefficients: Iterable[Tensor | None] | None = None,
    value_coefficients: Iterable[Tensor | None] | None = None,
) -> tuple[tuple[str, Tensor], ...]:
    """The tensors that a pass reads besides Q, K and V, each with the argument that it came in."""
    named: list[tuple[str, Any]] = [("attn_bias", mask[position]) for position in MASK_TENSOR_POSITIONS]
    named.append(("sinks", sinks))
    named += [("the coefficients of key", tensor) for tensor in key_coefficients or ()]
    named += [("the coefficients of value", tensor) for tensor in value_coefficients or ()]
    return tuple([(name, tensor) for name, tensor in named if tensor is not None])


def claim(out: Tensor, query: Tensor, key: Tensor, value: Tensor, others: Iterable[tuple[str, Tensor]]) -> None:
    address = out.data_ptr()
    for name, tensor in (("query", query), ("key", key), ("value", value), *others):
        # One buffer may well hold them all, interleaved, so a shared storage is not yet a fault.
        related = torch._C._is_alias_of(out, tensor) or address == tensor.data_ptr()  # type: ignore[attr-defined]
        if related and out.numel() and tensor.numel() and (_starts_in(out, tensor) or _starts_in(tensor, out)):
            raise ValueError(f"out must not share memory with {name}, but at {address:#x} it overlaps it")
    # Kernels write behind autograd's back. This lets it notice if it had saved the old contents.
    torch.autograd.graph.increment_version(out)


def _starts_in(tensor: Tensor, other: Tensor) -> bool:
    """Whether the first element of `tensor` is one of `other`'s."""
    rest = (tensor.data_ptr() - other.data_ptr()) // other.itemsize
    if rest < 0:
        return False
    for stride, size in sorted(zip(other.stride(), other.shape, strict=True), reverse=True):
        if stride:
            rest -= min(rest // stride, size - 1) * stride
    return rest == 0


def fill_empty_rows(call: Call, outputs: Outputs) -> None:
    out, lse, residual = layout.as_outputs(outputs)
    out.zero_()
    if residual is not None:
        residual.zero_()
    if lse is not None and call.sinks is not None:
        lse.copy_(call.sinks.reshape(*lse.shape[1:3], 1))
    elif lse is not None:
        lse.fill_(-math.inf)


def sinks_gradient(sinks: Tensor, lse: Tensor, residual: Tensor | None, delta: Tensor) -> Tensor:
    """A sink is a key whose value is 0, so each row gives it -probability * delta."""
    exponent = sinks.reshape(*lse.shape[1:3], 1).to(lse.dtype) - lse
    if residual is not None:
        exponent -= residual
    shares = torch.where(lse == -math.inf, 0, exponent.exp_() * delta)
    return shares.sum((0, 3)).neg_().to(sinks.dtype).reshape(sinks.shape)
