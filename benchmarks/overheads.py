"""Lines that time another way into attn beside its own forward call: the flash_attn alias, and forward mode."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import attn
from attn.integrations.flash_attn import flash_attn_func
from benchmarks.candidate import bias_from
from benchmarks.check import checked_difference
from benchmarks.memory import GROWTH
from benchmarks.meters import peak_bytes
from benchmarks.race import Entry, Race, RacedLine, in_turn, microseconds
from benchmarks.records import AUTO, Figure, Options, Row
from benchmarks.speed import WorkloadLine
from benchmarks.workload import Inputs, make_inputs


def _native(inputs: Inputs, op: str | None = None) -> Callable[..., Tensor]:
    return partial(attn.memory_efficient_attention, attn_bias=bias_from(attn.bias, inputs), op=op)


def _jvp(attend: Callable[..., Tensor], *operands: Tensor) -> tuple[Tensor, Tensor]:
    """The operands serve as each other's tangents."""
    return torch.func.jvp(attend, operands, (*operands[1:], operands[0]))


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
        attend, one_head = _native(inputs), [each[:1, :, :1] for each in inputs.operands]

        def checked() -> Entry:
            exact = _jvp(_native(inputs, "reference"), *(each.float() for each in one_head))[1]
            error = checked_difference("the tangent", _jvp(attend, *inputs.operands)[1][:1, :, :1], exact)
            return _entry(lambda *operands: _jvp(attend, *operands)[0], inputs)._replace(errors={"tangent": error})

        yield Race("jvp", "us", microseconds, {AUTO: checked}, {"forward": partial(_entry, attend, inputs)})

    def measure(self, options: Options) -> Iterator[Row]:
        yield from super().measure(options)
        both = map(make_inputs, (self.workload, self.workload._replace(length=self.workload.length // GROWTH)))
        long, short = (peak_bytes(partial(_jvp, _native(each), *each.operands), self.device) for each in both)
        yield Row(self.name, f"growth of memory, at {GROWTH} times the length", "x", AUTO, Figure(long / short))
