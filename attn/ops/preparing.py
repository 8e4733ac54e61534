"""From a key to a `Prepared`: the spec, the choice of an implementation, and the trace of its launch."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from attn import dispatch
from attn.backends.base import Spec
from attn.core import torch_private
from attn.core.bound import Bound, run, trace
from attn.core.kinds import ANY_TENSOR, transposed
from attn.core.prepared import describer, restore
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem
from attn.core.target import Target, target_of
from attn.ops import layout
from attn.ops.call import LIKE_QUERY, Call
from attn.ops.saving import Saving, saving_of


class ForwardArguments(NamedTuple):
    """The arguments of a forward pass."""

    call: Call
    out: Annotated[Tensor | None, LIKE_QUERY]


class BackwardArguments(NamedTuple):
    """Those of a backward pass. The last three are contiguous."""

    call: Call
    out: Annotated[Tensor, LIKE_QUERY]
    dout: Annotated[Tensor, LIKE_QUERY]
    lse: Annotated[Tensor, ANY_TENSOR]
    lse_residual: Annotated[Tensor | None, ANY_TENSOR]
    dlse: Annotated[Tensor | None, ANY_TENSOR]


class Key(NamedTuple):
    """The classes of a pass's arguments, and the state that steers a choice. A plain tuple of the same is equal."""

    classes: tuple[Hashable, ...]
    deterministic: bool
    spare_sms: int
    float32_precision: str | None  # which the Triton backends read for themselves


describe_forward, describe_backward = describer(ForwardArguments), describer(BackwardArguments)


@dataclasses.dataclass(slots=True, eq=False)
class Prepared:
    """Runs a pass on any arguments that have its key. It holds no tensor, and nothing in it changes."""

    allocate: Callable[..., Any]  # the results, from the arguments
    launch: Callable[..., None]  # takes the results too
    gpu: int | None
    launches: Sequence[dispatch.Launch]
    saving: Saving | None = None  # of a forward pass that needs a gradient

    def run(self, *arguments: Any) -> Any:
        if self.gpu is not None and self.gpu != torch_private.current_device():
            with torch.cuda.device(self.gpu):
                return self.run(*arguments)
        results = self.allocate(*arguments)
        self.launch(*arguments, results)
        for recorded in dispatch.recordings:
            recorded += self.launches
        return results


def keeps_residual(call: Call) -> bool:
    return call.needs_lse and (call.mask.bias is not None or call.score_mod is not None)


def empty_outputs(call: Call, out: Tensor | None = None) -> Outputs:
    """Contiguous, in the caller's layout: strides never depend on the backend."""
    query = call.query
    if out is None:
        out = query.new_empty(*call.out_shape, dtype=call.out_dtype)
    wanted = call.needs_lse, keeps_residual(call)
    return Outputs(out, *[query.new_empty(*call.lse_shape, dtype=call.lse_dtype) if each else None for each in wanted])


def empty_gradients(call: Call) -> Gradients:
    dq, dk, dv = [tensor.new_empty(*tensor.shape) for tensor in (call.query, call.key, call.value)]
    bias = call.mask.bias if call.needs_bias_gradient else None
    delta = call.query.new_empty(*call.lse_shape, dtype=call.lse_dtype)
    dcaptured = tuple(
        None if each is None else each.new_empty(*each.shape, dtype=call.lse_dtype) for each in call.learned
    )
    return Gradients(dq, dk, dv, delta, None if bias is None else bias.new_empty(*bias.shape), dcaptured)


def forward_spec(key: Key, call: Call, outputs: Outputs, target: Target) -> Spec:
    return Spec(
        target,
        layout.problem_of(call, key.spare_sms),
        layout.as_outputs(outputs),
        op=call.forward_op,
        needs_gradient=call.needs_gradient,
        deterministic=key.deterministic if call.deterministic is None else call.deterministic,
        precision=call.precision,
    )


def backward_spec(
    key: Key, call: Call, saved: Outputs, output_gradients: OutputGradients, found: Gradients, target: Target
) -> Spec:
    dk, dv = (layout.as_keys(each, call.mask, layout.is_in_pages(call)) for each in (found.dk, found.dv))
    dbias = None if found.dbias is None else layout.as_bghmn(found.dbias, call.query.ndim)
    return forward_spec(key, call, saved, target)._replace(
        problem=layout.problem_of(call, key.spare_sms, for_gradients=True),
        output_gradients=OutputGradients(*layout.as_outputs(Outputs(*output_gradients))[:2]),
        gradients=Gradients(layout.as_bmghk(found.dq), dk, dv, layout.as_bghm(found.delta), dbias, found.dcaptured),
        op=call.backward_op,
        needs_gradient=True,
    )


def specs_of(key: Key, target: Target | None = None) -> tuple[Spec, Spec]:
    """From a forward pass's key: its own spec, and that of the backward pass that might follow it."""
    call, out = restore(ForwardArguments, key.classes)
    outputs, target = empty_outputs(call, out), target or target_of(call.query.device)
    backward = backward_spec(key, call, outputs, OutputGradients(outputs.out), empty_gradients(call), target)
    return forward_spec(key, call, outputs, target), backward


def _restore_heads_first(classes: tuple[Hashable, ...]) -> ForwardArguments:
    call, out = restore(ForwardArguments, (*map(transposed, classes[:3]), *classes[3:]))
    query, key, value = (each.permute(0, 2, 1, 3) for each in call[:3])
    return ForwardArguments(call._replace(query=query, key=key, value=value), out)


def prepare_forward(key: Key, heads_first: bool = False) -> Prepared:
    call, out = _restore_heads_first(key.classes) if heads_first else restore(ForwardArguments, key.classes)
    results = empty_outputs(call, out)
    if layout.has_no_scores(call):
        return traced(ForwardArguments._fields, results, call, lambda: _attend_to_nothing(key, call, passed(results)))
    spec = forward_spec(key, call, passed(results), target_of(call.query.device))
    prepared = chosen(ForwardArguments._fields, results, call, spec)
    if call.needs_gradient and call.backward_op is not None:
        dispatch.choose(specs_of(key)[1])  # an unfit choice should fail now, not after the rest of the model has run
    return prepared


def prepare_backward(key: Key) -> Prepared:
    call, out, dout, lse, residual, dlse = restore(BackwardArguments, key.classes)
    results = empty_gradients(call)
    if layout.has_no_scores(call):
        return traced(BackwardArguments._fields, results, call, lambda: run(_fill_as_unseen, passed(results), dlse))
    saved, output_gradients, target = (
        Outputs(out, lse, residual),
        OutputGradients(dout, dlse),
        target_of(call.query.device),
    )
    return chosen(
        BackwardArguments._fields,
        results,
        call,
        backward_spec(key, call, saved, output_gradients, passed(results), target),
    )


def passed(record: Any, parameter: str = "results") -> Any:
    """New tensors, as a launch that is handed them sees them."""

    def found_at(source: Bound, each: Any) -> Any:
        if type(each) is tuple:
            return tuple(found_at(source[index], item) for index, item in enumerate(each))
        return each and each.passed_as(source)

    return type(record)(*found_at(Bound(parameter), tuple(record)))


def chosen(parameters: Sequence[str], results: Any, call: Call, spec: Spec) -> Prepared:
    implementation = dispatch.choose(spec)

    def launch() -> None:
        if implementation.backend != "reference":  # which reads them anyway
            _check_tables_on_a_cpu(spec.problem)
        implementation.prepare(spec._replace(problem=layout.with_converted_terms(spec.problem)))

    return traced(parameters, results, call, launch, dispatch.launches_of(implementation, spec))


def traced(
    parameters: Sequence[str],
    results: Any,
    call: Call,
    launch: Callable[[], None],
    launches: Sequence[dispatch.Launch] = (),
) -> Prepared:
    device = call.query.device
    gpu = device.index if device.type == "cuda" else None
    saving = saving_of(call, results) if call.needs_gradient and isinstance(results, Outputs) else None
    return Prepared(trace(lambda: results, parameters), trace(launch, (*parameters, "results")), gpu, launches, saving)


def _check_tables_on_a_cpu(problem: Problem) -> None:
    if problem.query.device.type == "cpu" and problem.mask.places_rows:
        run(lambda real: real.read_tables(), problem._replace(sinks=None))


def _attend_to_nothing(key: Key, call: Call, outputs: Outputs) -> None:
    if 0 not in call.query.shape:
        _check_tables_on_a_cpu(layout.problem_of(call, key.spare_sms, for_gradients=True))
    run(fill_empty_rows, call.sinks, outputs)


def fill_empty_rows(sinks: Tensor | None, outputs: Outputs) -> None:
    out, lse, residual = layout.as_outputs(outputs)
    out.zero_()
    if residual is not None:
        residual.zero_()
    if lse is not None and sinks is not None:
        lse.copy_(sinks.reshape(*lse.shape[1:3], 1))
    elif lse is not None:
        lse.fill_(-math.inf)


def _fill_as_unseen(gradients: Gradients, dlse: Tensor | None) -> None:
    for gradient in (*gradients[:-1], *gradients.dcaptured):
        if gradient is not None:
            gradient.zero_()
    if dlse is not None:
        gradients.delta.sub_(dlse)
