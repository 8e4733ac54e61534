"""`ForwardPlan`: all that a forward pass works out from a layout, ready to run on any tensors that have it."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from attn import dispatch
from attn.backends.base import Replay
from attn.core.facts import Facts
from attn.core.mask import MaskSpec
from attn.core.memo import Memo
from attn.core.problem import Coefficients, Outputs, Problem
from attn.core.quantized import QuantizedKV
from attn.core.target import target_of
from attn.ops import layout, passes, routes
from attn.ops.call import MASK_TENSOR_POSITIONS, Call
from attn.ops.residual import with_residual

_View = tuple[tuple[int, ...], tuple[int, ...]]  # sizes and strides

# By plan and addresses. The caching allocator hands out the same ones step after step.
_replays: Memo[Replay] = Memo()


@dataclasses.dataclass(slots=True, eq=False)
class ForwardPlan:
    query: _View
    key: _View
    value: _View
    key_coefficients: list[_View]  # the scale's and any shift's; none for a plain tensor
    value_coefficients: list[_View]
    out: _View
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype | None  # None for the query's: naming a dtype makes allocation slower
    lse_shape: tuple[int, ...] | None
    lse_dtype: torch.dtype
    has_score_terms: bool
    scale: float
    softcap: float | None
    device: torch.device
    facts: Facts
    op: str | None
    tables: list[int] | None  # where the mask holds tensors; None if the call has others that rule a replay out

    def run(
        self,
        query: Tensor,
        key: Tensor | QuantizedKV,
        value: Tensor | QuantizedKV,
        mask: MaskSpec,
        sinks: Tensor | None,
        out: Tensor | None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns what the public call does."""
        key_coefficients = value_coefficients = None
        if isinstance(key, QuantizedKV):
            key_coefficients, key = _coefficients_of(key, self.key_coefficients), key.codes
        if isinstance(value, QuantizedKV):
            value_coefficients, value = _coefficients_of(value, self.value_coefficients), value.codes
        if out is not None:
            sides: Any = ()
            if self.tables is None:
                sides = passes.side_inputs(mask, sinks, key_coefficients, value_coefficients)
            elif self.tables:  # all that `side_inputs` would find, and decoding cannot spare its search
                sides = [("attn_bias", mask[position]) for position in self.tables]
            passes.claim(out, query, key, value, sides)
        elif self.out_dtype is None:
            out = query.new_empty(*self.out_shape)
        else:
            out = query.new_empty(*self.out_shape, dtype=self.out_dtype)
        lse = None if self.lse_shape is None else query.new_empty(*self.lse_shape, dtype=self.lse_dtype)

        result, spare_sms = out if lse is None else (out, lse), layout.SPARE_SMS.get()
        addresses: tuple[object, ...] = ()
        if self.tables is not None and not dispatch.is_recording():
            addresses = self, spare_sms, query.data_ptr(), key.data_ptr(), value.data_ptr(), out.data_ptr()
            if lse is not None or self.tables:
                others: list[Any] = [lse, *(mask[position] for position in self.tables)]
                addresses += tuple(tensor.data_ptr() for tensor in others if tensor is not None)
            if (replay := _replays.get(addresses)) and replay():
                return result

        query_view = query.as_strided(*self.query)
        problem = Problem(
            query_view,
            key.as_strided(*self.key),
            value.as_strided(*self.value),
            layout.as_problem_mask(mask, query_view, query.ndim) if self.has_score_terms else mask,
            self.scale,
            self.softcap,
            None if sinks is None else layout.as_sinks(sinks, self.lse_dtype),
            None,
            spare_sms,
            key_coefficients,
            value_coefficients,
            self.facts.batch_invariant,
        )
        outputs = Outputs(out.as_strided(*self.out), None if lse is None else layout.as_bghm(lse))
        residual = None
        if lse is not None and mask.bias is not None:
            residual = torch.empty_like(lse)
            outputs = outputs._replace(lse_residual=layout.as_bghm(residual))
        backend = dispatch.backend_to_run("forward", self.facts, self.op)
        replay = passes.launch(backend.forward, self.device, self.facts.target, problem, outputs)
        if replay and addresses:
            _replays.remember(addresses, replay)
        return result if lse is None or residual is None else (out, with_residual(lse, residual))


@dataclasses.dataclass(slots=True, eq=False)
class TrainingPlan:
    """A `ForwardPlan` under autograd, which saves and differentiates the call as it does any other."""

    forward: ForwardPlan
    options: tuple[Any, ...]  # the fields of the `Call` between `value` and `mask`, of which none is a tensor
    returns_lse: bool

    def run(
        self, query: Tensor, key: Any, value: Any, mask: MaskSpec, sinks: Tensor | None, out: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        call = Call._make((query, key, value, *self.options, mask))
        results = routes.EagerAttention.apply(self._outputs, call, query, key, value, None, None, None)
        return results[:2] if self.returns_lse else results[0]

    def _outputs(self, call: Call) -> Outputs:
        return Outputs(*self.forward.run(call.query, call.key, call.value, call.mask, None, None))


Plan = ForwardPlan | TrainingPlan


def plan_call(call: Call, out: Tensor | None, returns_lse: bool) -> Plan | None:
    """None unless the call can go straight to a backend, with no dropout. Training rules out sinks and biases too."""
    if call.p > 0 or routes.needs_op(call, out) or layout.has_no_scores(call):
        return None
    if call.needs_gradient and (call.sinks is not None or layout.has_score_terms(call.mask)):
        return None
    if out is None:
        out = call.query.new_empty(*call.out_shape, dtype=call.out_dtype)
    plan = _plan_forward(call, out)
    if not call.needs_gradient:
        return plan
    dispatch.choose("forward", plan.facts, plan.op)  # if both passes are refused, the error is about this one
    passes.check_backward_op(call, layout.as_bmghk(out), plan.facts.target)
    return TrainingPlan(plan, call[3:-1], returns_lse)


def _plan_forward(call: Call, out: Tensor) -> ForwardPlan:
    problem, out_view, device = layout.forward_problem(call), layout.as_bmghk(out), out.device
    facts, has_score_terms = (
        layout.facts_of(call, problem, out_view, target_of(device)),
        layout.has_score_terms(call.mask),
    )
    tables = [position for position in MASK_TENSOR_POSITIONS if call.mask[position] is not None]
    return ForwardPlan(
        query=_view_of(problem.query),
        key=_view_of(problem.key),
        value=_view_of(problem.value),
        key_coefficients=[_view_of(tensor) for tensor in problem.key_coefficients or () if tensor is not None],
        value_coefficients=[_view_of(tensor) for tensor in problem.value_coefficients or () if tensor is not None],
        out=_view_of(out_view),
        out_shape=call.out_shape,
        out_dtype=None if out.dtype is call.query.dtype else out.dtype,
        lse_shape=call.lse_shape if call.needs_lse else None,
        lse_dtype=call.lse_dtype,
        has_score_terms=has_score_terms,
        scale=problem.scale,
        softcap=call.softcap,
        device=device,
        facts=facts,
        op=call.forward_op,
        tables=None if has_score_terms or facts.sinks or facts.quantized else tables,
    )


def _view_of(tensor: Tensor) -> _View:
    return tuple(tensor.shape), tensor.stride()


def _coefficients_of(quantized: QuantizedKV, views: list[_View]) -> Coefficients:
    shift = None if quantized.shift is None else quantized.shift.as_strided(*views[1])
    return Coefficients(quantized.scale.as_strided(*views[0]), shift)
