"""Lines for other ways into attn than its forward call: the flash_attn alias, forward mode and second derivatives."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import attn
from attn.integrations.flash_attn import flash_attn_func
from benchmarks.candidate import bias_from
from benchmarks.check import checked_difference
from benchmarks.memory import GROWTH, GROWTH_METRIC, warm_peak_bytes
from benchmarks.race import Entry, Race, RacedLine, in_turn, microseconds
from benchmarks.records import AUTO, Figure, Options, Row
from benchmarks.speed import WorkloadLine
from benchmarks.workload import Inputs, Workload, make_inputs

Derivative = Callable[..., tuple[Tensor, ...]]  # of an attention function, at its operands


def _native(inputs: Inputs, op: str | None = None) -> Callable[..., Tensor]:
    return partial(attn.memory_efficient_attention, attn_bias=bias_from(attn.bias, inputs), op=op)


def _jvp(attend: Callable[..., Tensor], *operands: Tensor) -> tuple[Tensor, Tensor]:
    """The operands serve as each other's tangents."""
    return torch.func.jvp(attend, operands, (*operands[1:], operands[0]))


def _penalty_gradients(attend: Callable[..., Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
    """The penalty is the squared norm of a loss's gradients."""
    leaves = [each.detach().requires_grad_() for each in operands]
    gradients = torch.autograd.grad(attend(*leaves).square().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in gradients), leaves)


def _error(name: str, derivative: Derivative, inputs: Inputs) -> float:
    """The largest among its results, on one head, against the reference in float32."""
    exact = derivative(_native(inputs, "reference"), *(each[:1, :, :1].float() for each in inputs.operands))
    found = derivative(_native(inputs), *inputs.operands)
    return max(checked_difference(name, ours[:1, :, :1], right) for ours, right in zip(found, exact, strict=True))


def _growth(derivative: Derivative, workload: Workload) -> float:
    both = map(make_inputs, (workload, workload._replace(length=workload.length // GROWTH)))
    long, short = (warm_peak_bytes(partial(derivative, _native(x), *x.operands), workload.device) for x in both)
    return long / short


def _entry(call: Callable[..., Tensor], inputs: Inputs) -> Entry:
    calls = [partial(call, *each.operands) for each in (inputs, inputs.elsewhere())]
    return Entry(in_turn(calls), {"out": calls[0]()})


class AliasLine(WorkloadLine, RacedLine):
    def races(self, options: Options) -> Iterator[Race]:
        inputs = make_inputs(self.workload)
        ours = {AUTO: partial(_entry, partial(flash_attn_func, causal=self.workload.causal), inputs)}
        native = {"native": partial(_entry, _native(inputs), inputs)}
        yield Race("the kernels", "us", microseconds, ours, native)
        yield Race("until a call returns", "us", microseconds, ours, native, with_host=True)


class TangentLine(WorkloadLine, RacedLine):
    def races(self, options: Options) -> Iterator[Race]:
        inputs = make_inputs(self.workload)
        attend = _native(inputs)

        def checked() -> Entry:
            error = _error("the tangent", _jvp, inputs)
            return _entry(lambda *operands: _jvp(attend, *operands)[0], inputs)._replace(errors={"tangent": error})

        yield Race("jvp", "us", microseconds, {AUTO: checked}, {"forward": partial(_entry, attend, inputs)})

    def measure(self, options: Options) -> Iterator[Row]:
        yield from super().measure(options)
        yield Row(self.name, GROWTH_METRIC, "x", AUTO, Figure(_growth(_jvp, self.workload)))


class PenaltyLine(WorkloadLine):
    def measure(self, options: Options) -> Iterator[Row]:
        errors = {"second derivatives": _error("a second derivative", _penalty_gradients, make_inputs(self.workload))}
        yield Row(
            self.name, GROWTH_METRIC, "x", AUTO, Figure(_growth(_penalty_gradients, self.workload), errors=errors)
        )
