"""Takes each pass by the cheapest route that is right, and gives it its gradient.

plain tensors, no gradient    straight to the pass
plain tensors, gradient       `EagerAttention` around the pass
something is watching         the torch op, which has its own autograd rule
torch.func, forward mode      `TransformedAttention` around the op, since transforms reject that rule
torch.func.jvp alone          one of the first two, from outside the transform, whose own machinery is slow
ONNX export                   plain operations
DTensors                      one of those, with this rank's share
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual

from attn.core.formula import Formula
from attn.core.kinds import UNREADABLE, any_lazy
from attn.core.lost_writes import raise_pending
from attn.core.problem import Outputs
from attn.core.torch_private import (
    are_transforms_active,
    bare_apply,
    has_saved_tensor_hooks,
    is_in_forward_mode,
    is_only_under_jvp,
    is_watched,
    outside_jvp,
    primal_and_tangent,
)
from attn.ops import derivatives, flops, library, onnx, passes
from attn.ops.call import (
    CAPTURED_POSITION,
    DIFFERENTIABLE_POSITIONS,
    FLAT_FIELDS,
    TENSOR_POSITIONS,
    AllGradients,
    Call,
    flatten,
    spread,
    tensors_of,
    unflatten,
)
from attn.ops.checks import check_call
from attn.ops.opaque import opaque_to_dynamo
from attn.ops.preparing import describe_backward, describe_forward

if TYPE_CHECKING:
    from attn.ops.sharded import Share

_new: Any = tuple.__new__  # quicker than a NamedTuple's own constructor


def forward(call: Call, out: Tensor | None = None, with_lse: bool = True) -> Outputs:
    """Checks the call's tensors, unless an earlier one had their key. With `out`, it must need no gradient.

    Without `with_lse`, an LSE that only the backward pass needs may be left out of the result.
    """
    classes = None
    if not is_watched():
        try:  # noqa: SIM105 (`suppress` costs every call a microsecond)
            classes = None if call.query.is_meta else describe_forward(call, out)
        except UNREADABLE:
            pass
    if classes is None:
        check_call(call, out)
        if share := _share_of(call):
            outputs = share.outputs(forward(share.call(), None if out is None else share.destination(out)))
            return outputs if out is None else outputs._replace(out=out)
        if out is None and is_only_under_jvp():
            return _forward_outside_jvp(call)
        return onnx.forward(call, out) if onnx.is_exporting_to_onnx() else _forward_through_op(call, out)
    prepared = passes.prepared_forward(call, out, classes)
    if prepared.saving is None or not torch.is_grad_enabled():
        return passes.run_forward(call, out, prepared)
    found = _eager_attention((prepared, call, with_lse), *prepared.saving.differentiable(call))
    return _new(Outputs, found if with_lse else (found, None, None))


def backward(call: Call, saved: Outputs, dout: Tensor, dlse: Tensor | None, by_hand: bool = True) -> AllGradients:
    """`by_hand`, `saved` may be of more keys than the call has. Otherwise the gradients can be differentiated."""
    if not (torch.is_grad_enabled() or is_watched() or dout.is_meta):
        try:
            arguments = passes.backward_arguments(call, saved, dout, dlse)
            classes = describe_backward(*arguments)
        except UNREADABLE:
            pass
        else:
            return passes.run_backward(arguments, classes)
    if share := _share_of(call):
        saved = Outputs(share.local_out("output", saved.out), *(share.local_lse("lse", each) for each in saved[1:]))
        dout, dlse = share.local_out("grad", dout), share.local_lse("grad_lse", dlse)
        return share.gradients(backward(share.call(), saved, dout, dlse, by_hand))
    _prepare_for_op()
    if by_hand and is_in_forward_mode():
        raise NotImplementedError("a backward pass run by hand has no forward-mode derivative: use autograd's")
    if not by_hand and (torch.is_grad_enabled() or is_in_forward_mode() or are_transforms_active()):
        return derivatives.gradients(call, saved, dout, dlse)
    return library.gradients_from(call, *library.backward_op(dout, dlse, *saved, *flatten(call)))


def evaluate(function: str, call: Call, rows: Tensor) -> Tensor:
    """A checked call's weights."""
    if onnx.is_exporting_to_onnx():
        raise NotImplementedError("attention_weights cannot be exported to ONNX")
    if torch.compiler.is_dynamo_compiling():
        import attn.ops.dynamo  # noqa: F401 (see `attn.ops.opaque`)
    return _evaluate(function, rows, *spread(call))


@opaque_to_dynamo
def _evaluate(function: Any, rows: Tensor, *flat: Any) -> Tensor:
    return derivatives.Evaluation(Formula(function), unflatten(flat), rows=rows).run()[0]


def _share_of(call: Call) -> "Share | None":
    if type(call.query).__name__ != "DTensor":
        return None
    from attn.ops.sharded import Share

    return Share(call)


def _prepare_for_op() -> None:
    if not torch.compiler.is_compiling():
        flops.register()


def _forward_outside_jvp(call: Call) -> Outputs:
    items = spread(call._replace(needs_lse=True))
    primals, tangents = zip(
        *[primal_and_tangent(x) if isinstance(x, Tensor) else (x, None) for x in items], strict=True
    )
    with outside_jvp():
        call = unflatten(primals)
        out, lse, residual = outputs = forward(call)
        if all(tangent is None for tangent in tangents):
            return outputs
        of_out, of_lse = derivatives.tangents(call, outputs, tangents)
    return Outputs(make_dual(out, of_out), make_dual(lse, of_lse), residual)


def _forward_through_op(call: Call, out: Tensor | None) -> Outputs:
    _prepare_for_op()
    if out is not None:
        if is_in_forward_mode():
            raise NotImplementedError("out has no forward-mode derivative (jvp, jacfwd, dual tensors): leave it out")
        if not torch.compiler.is_compiling() and any_lazy((out,)):
            raise ValueError("out must hold its own values, but torch has marked it as negated or as zero")
        lse = library.forward_into_op(out, *flatten(call))
        return Outputs(out, lse if call.needs_lse else None)
    run: Callable[..., Any]
    if is_in_forward_mode():
        call = call._replace(needs_lse=True)
    if not (are_transforms_active() or is_in_forward_mode()):
        return library.outputs_from(call, *library.forward_op(*flatten(call)))
    if torch.compiler.is_dynamo_compiling():
        import attn.ops.dynamo  # noqa: F401 (see `attn.ops.opaque`)

        run = _transformed_attention
    else:
        run = TransformedAttention.apply
    return library.outputs_from(call, *run(*spread(call)))


def save_call(ctx: Any, call: Call, outputs: Outputs) -> None:
    """Every tensor goes through `save_for_backward`, so that checkpointing frees it and a change to it is caught."""
    flat = flatten(call)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*outputs, *tensors_of(flat), *call.captured)
    ctx.options = options = list(flat)
    for position in (*TENSOR_POSITIONS, CAPTURED_POSITION):
        options[position] = None


def saved_call(ctx: Any) -> tuple[Call, Outputs]:
    out, lse, residual, *tensors = ctx.saved_tensors
    flat = list(ctx.options)
    for position, tensor in zip(TENSOR_POSITIONS, tensors, strict=False):
        flat[position] = tensor
    return unflatten(flat + tensors[len(TENSOR_POSITIONS) :]), Outputs(out, lse, residual)


def _differentiate(
    call: Call, saved: Outputs, dout: Tensor | None, dlse: Tensor | None, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """In the order of `Call.differentiable`, as `needed` is."""
    bias = call.mask.bias
    if not call.needs_gradient or (bias is not None and bias.requires_grad and not call.needs_bias_gradient):
        # The graph was captured for inference, by export for one, and is now being trained.
        call = call._replace(needs_lse=True, needs_gradient=True, needs_bias_gradient=bias is not None)
        with torch.no_grad():
            saved = forward(call)
    of_second_bias, *of_captured = needed[5:]
    if call.score_mod is not None:
        call = _learning(call, sum(each << slot for slot, each in enumerate(of_captured)))
    if dout is None:
        dout = saved.out.new_zeros(()).expand(saved.out.shape)
    found = backward(call, saved, dout, dlse, False)
    if not of_second_bias:
        return *found[:5], None, *found.dcaptured
    swapped = call.mask.with_biases_swapped()
    second = backward(_learning(call, 0)._replace(mask=swapped, needs_bias_gradient=True), saved, dout, dlse, False)
    return *found[:5], second.dbias, *found.dcaptured


def _learning(call: Call, learned: int) -> Call:
    return call._replace(score_mod=call.score_mod._replace(learned=learned) if call.score_mod else None)


class EagerAttention(torch.autograd.Function):
    """Has no `setup_context`, with which `apply` would bind its arguments by inspection on every call.

    The backward pass runs on another thread, whose caches are cold: each line of Python costs it threefold.
    """

    @staticmethod
    def forward(ctx: Any, job: tuple[Any, Call, bool], *differentiable: Tensor | None) -> Any:
        prepared, call, with_lse = job
        raise_pending()
        outputs = prepared.run(call, None)
        tensors, options = prepared.saving.part(call, outputs)
        ctx.save_for_backward(*tensors)
        # A hook may give a tensor back in another layout.
        addresses = None if has_saved_tensor_hooks() else prepared.saving.addresses(tensors)
        ctx.notes = prepared, options, addresses, passes.SPARE_SMS.get()
        if not with_lse:
            return outputs[0]
        ctx.set_materialize_grads(False)
        if outputs.lse_residual is not None:
            ctx.mark_non_differentiable(outputs.lse_residual)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None, _: None = None) -> Any:
        (forward, options, addresses, spare_sms), tensors = ctx.notes, ctx.saved_tensors
        call, saved = forward.saving.join(tensors, options)
        unchanged = addresses is not None and addresses == forward.saving.addresses(tensors)
        ordinary = unchanged and dlse is None and not (torch.is_grad_enabled() or is_watched())
        if ordinary and (prepared := passes.prepared_after(forward, call, saved, dout, spare_sms)):
            dq, dk, dv, _, dbias, _ = prepared.run(call, saved[0], dout, saved[1], saved[2], None)
            return None, dq, dk, dv, dbias
        needed = ctx.needs_input_grad[1:]
        with passes.sparing_sms(spare_sms):
            return None, *_differentiate(call, saved, dout, dlse, needed + (False,) * (6 - len(needed)))


_eager_attention = bare_apply(EagerAttention)


class TransformedAttention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*flat: Any) -> tuple[Tensor, ...]:
        return library.forward_op(*flatten(unflatten(flat)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        call = unflatten(inputs)
        outputs = library.outputs_from(call, *output)
        save_call(ctx, call, outputs)
        ctx.save_for_forward(*outputs, *tensors_of(inputs), *call.captured)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved = saved_call(ctx)
        # Under vmap a tangent may not be None, even that of a result which is marked as having none.
        residual = call.query.new_empty(0) if saved.lse_residual is None else saved.lse_residual
        return *derivatives.tangents(call, saved, tangents), torch.zeros_like(residual)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        """The inputs are `spread`, or as the op has them."""
        needed, fields = ctx.needs_input_grad, len(FLAT_FIELDS)
        derivatives.refuse_slopes(needed[FLAT_FIELDS.index("slopes")])
        listed = needed[CAPTURED_POSITION]
        wanted = [needed[position] for position in DIFFERENTIABLE_POSITIONS]
        found = _differentiate(*saved_call(ctx), dout, dlse, [*wanted, *(listed or needed[fields:])])
        gradients: list[Any] = [None] * fields
        for position, gradient in zip(DIFFERENTIABLE_POSITIONS, found, strict=False):
            gradients[position] = gradient
        if not listed:
            return *gradients, *found[len(wanted) :]
        gradients[CAPTURED_POSITION] = list(found[len(wanted) :])
        return tuple(gradients)


@opaque_to_dynamo
def _transformed_attention(*flat: Any) -> tuple[Tensor, ...]:
    """Dynamo cannot see that a transform needs gradients, and would keep only the forward."""
    return TransformedAttention.apply(*flat)


def _refuse_derivative(ctx: Any, *_: Any) -> NoReturn:
    """Left to itself, an op would silently drop it."""
    raise NotImplementedError(
        "this graph was exported or traced with attention's weights or derivatives in it, and cannot be "
        "differentiated: differentiate the original function"
    )


torch.library.register_autograd(
    library.forward_op,
    TransformedAttention.backward,
    setup_context=TransformedAttention.setup_context,
    lib=library.LIBRARY,
)
for _op in (library.backward_op, derivatives.tangent_op, derivatives.blockwise_op):
    torch.library.register_autograd(_op, _refuse_derivative, lib=library.LIBRARY)
