"""A `Formula` under autograd. Its derivative, in either mode, is another formula, so one Function serves every order.

The backward and tangent passes compute attention's first derivatives. All others are evaluated block by block.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.core.formula import Formula, Operation
from attn.core.problem import Outputs, Tangents
from attn.core.torch_private import is_legacy_batched, is_watched, legacy_batch, legacy_samples
from attn.ops import library
from attn.ops.blockwise import blockwise_op
from attn.ops.call import DIFFERENTIABLE_POSITIONS, FLAT_FIELDS, AllGradients, Call, flatten, spread, unflatten
from attn.ops.tangent import run_tangent, tangent_op

ATTENTION = Formula("attention")
_SLOPES = FLAT_FIELDS.index("slopes")
_NOTHING_SAVED = Outputs(None)  # type: ignore[arg-type]


class Evaluation(NamedTuple):
    formula: Formula
    call: Call
    extras: Sequence[Tensor] = ()  # the operands that the formula's steps append
    rows: Tensor | None = None
    # The forward pass's results, for a first derivative. They follow from the call, and are no operands.
    saved: Outputs = _NOTHING_SAVED

    def run(self) -> tuple[Tensor, ...]:
        if torch.jit.is_tracing():  # which could not store a Function
            return self.compute()
        if any(map(is_legacy_batched, self.extras)):
            return self._run_each_sample()
        frame = _Frame(self)
        tensors = frame.take_tensors()
        if is_watched() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return _Differentiable.apply(frame, *tensors)
        return self.compute()

    def compute(self) -> tuple[Tensor, ...]:
        formula, call, extras, rows, saved = self
        if saved.out is None:
            return tuple(blockwise_op(formula.text, rows, list(extras), *flatten(call)))
        (step,) = formula.steps
        if step.outputs is None:
            given = dict(zip(step.inputs, extras, strict=True))
            run = tangent_op if library.needs_op(call, *saved, *extras) else run_tangent
            return run(*saved, *map(given.get, range(len(Tangents._fields))), *flatten(call))
        dout, dlse, *_ = *extras, None
        found = library.gradients_from(call, *library.backward_op(dout, dlse, *saved, *flatten(call)))
        return tuple(gradient for gradient in (*found[:5], *found.dcaptured) if gradient is not None)

    def _run_each_sample(self) -> tuple[Tensor, ...]:
        """For `is_grads_batched=True` and `vectorize=True`, whose batches a Function would cut off from the graph."""
        columns = [legacy_samples(each) if is_legacy_batched(each) else itertools.repeat(each) for each in self.extras]
        runs = [self._replace(extras=sample).run() for sample in zip(*columns, strict=False)]
        return tuple(legacy_batch(torch.stack(parts)) for parts in zip(*runs, strict=True))

    def then(self, step: Operation, appended: Sequence[Tensor]) -> "Evaluation":
        call = self.call
        if call.precision is not None or call.key_scale is not None or call.value_scale is not None:
            cause = "a QuantizedKV" if call.precision is None else f"precision={call.precision!r}"
            raise NotImplementedError(f"{cause} has no derivatives, in forward mode or in reverse")
        return Evaluation(self.formula.then(step), call, (*self.extras, *appended), self.rows)


def gradients(call: Call, saved: Outputs, dout: Tensor, dlse: Tensor | None) -> AllGradients:
    """The backward pass, differentiable. `saved` must be of this very call."""
    wanted = *call[:3], call.mask.bias if call.needs_bias_gradient else None, call.sinks, None, *call.learned
    inputs = [index for index, tensor in enumerate(wanted) if tensor is not None]
    upstream = [dout] if dlse is None else [dout, dlse]
    formula = ATTENTION.then(Operation(inputs, [0, 1][: len(upstream)]))
    found: Any = dict(zip(inputs, Evaluation(formula, call, upstream, saved=_detached(saved)).run(), strict=True))
    dq, dk, dv, dbias, dsinks, _, *dcaptured = map(found.get, range(len(wanted)))
    return AllGradients(dq, dk, dv, dbias, dsinks, tuple(dcaptured))


def tangents(call: Call, saved: Outputs, flat_tangents: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """Of the output and the LSE, given those of a call that is `spread`."""
    refuse_slopes(flat_tangents[_SLOPES] is not None)
    given = {index: flat_tangents[position] for index, position in enumerate(_operand_positions(call))}
    varied = {index: tangent for index, tangent in given.items() if tangent is not None}
    derivative = Evaluation(ATTENTION, call).then(Operation(list(varied)), list(varied.values()))
    if max(varied) < len(Tangents._fields):  # the tangent pass has no place for those of captured tensors
        derivative = derivative._replace(saved=_detached(saved))
    return derivative.run()


def refuse_slopes(varied: bool) -> None:
    """Under vmap, in forward mode, or in an exported program, the call's own check could not see this."""
    if varied:
        raise NotImplementedError(
            "ALiBi slopes have requires_grad=True or a tangent, but get no derivative: detach them or use a tensor bias"
        )


def _operand_positions(call: Call) -> list[int]:
    """Of `Call.differentiable`, in a call that is `spread`."""
    return [*DIFFERENTIABLE_POSITIONS, *range(len(FLAT_FIELDS), len(FLAT_FIELDS) + len(call.captured))]


def _detached(saved: Outputs) -> Outputs:
    return Outputs(saved.out.detach(), *(each if each is None else each.detach() for each in saved[1:]))


class _Frame:
    """An Evaluation without its tensors. Transforms walk a Function's arguments many times, and do not look in here."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._formula, self._call_length = evaluation.formula, len(FLAT_FIELDS) + len(evaluation.call.captured)
        self._items: list[Any] = [*spread(evaluation.call), evaluation.rows, *evaluation.saved, *evaluation.extras]
        self._positions = [position for position, item in enumerate(self._items) if isinstance(item, Tensor)]
        operands = [
            *_operand_positions(evaluation.call),
            *range(len(self._items) - len(evaluation.extras), len(self._items)),
        ]
        self._operands = {position: index for index, position in enumerate(operands)}

    def take_tensors(self) -> list[Tensor]:
        tensors = [self._items[position] for position in self._positions]
        self._items = self._with([None] * len(tensors))
        return tensors

    def filled(self, tensors: Sequence[Tensor]) -> Evaluation:
        items = self._with(tensors)
        rows, out, lse, residual, *extras = items[self._call_length :]
        return Evaluation(
            self._formula, unflatten(items[: self._call_length]), extras, rows, Outputs(out, lse, residual)
        )

    def operands_among(self, varied: Sequence[bool]) -> dict[int, int]:
        """From the place of each tensor that is varied to its place among the formula's operands."""
        positions = {place: position for place, position in enumerate(self._positions) if varied[place]}
        refuse_slopes(_SLOPES in positions.values())
        return {place: self._operands[position] for place, position in positions.items() if position in self._operands}

    def _with(self, tensors: Sequence[Any]) -> list[Any]:
        items = list(self._items)
        for position, tensor in zip(self._positions, tensors, strict=True):
            items[position] = tensor
        return items


class _Differentiable(torch.autograd.Function):
    """Each rule does nothing but apply it again: an outer forward mode would not see a plain operation in `jvp`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(frame: _Frame, *tensors: Tensor) -> tuple[Tensor, ...]:
        return frame.filled(tensors).compute()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        ctx.frame, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        found = _pulled_back(ctx.frame, ctx.saved_tensors, needed, upstream)
        return None, *map(found.get, range(len(needed)))

    @staticmethod
    def jvp(ctx: Any, _: None, *given: Any) -> tuple[Tensor, ...]:
        varied = ctx.frame.operands_among([tangent is not None for tangent in given])
        step = Operation(list(varied.values()))
        return ctx.frame.filled(ctx.saved_tensors).then(step, [given[place] for place in varied]).run()


def _pulled_back(
    frame: _Frame, tensors: Sequence[Tensor], needed: Sequence[bool], upstream: Sequence[Tensor | None]
) -> dict[int, Tensor]:
    """The gradients of the frame's tensors, by their places."""
    varied = frame.operands_among(needed)
    given = {index: gradient for index, gradient in enumerate(upstream) if gradient is not None}
    if not varied or not given:
        return {}
    step = Operation(list(varied.values()), list(given))
    return dict(zip(varied, frame.filled(tensors).then(step, list(given.values())).run(), strict=True))
