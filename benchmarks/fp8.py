"""Lines for `precision=`: its speed beside FlashAttention-3's FP8 and our own bf16, and its error."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import attn
from attn.core.blockscaled import SCORE_CODES
from benchmarks.candidate import bias_from
from benchmarks.check import WrongResult
from benchmarks.peers import fa3
from benchmarks.race import Entry, Race, RacedLine, in_turn
from benchmarks.records import Figure, Options, Row
from benchmarks.speed import WorkloadLine, teraflops
from benchmarks.workload import Inputs, Workload, make_inputs

E4M3 = torch.float8_e4m3fn
ROWS_AT_ONCE = 2048
WORST_ERROR = 0.1  # on normal inputs, where e4m3's rounding alone comes to 0.05
K = 1024


def relative_error(result: Tensor, exact: Tensor) -> float:
    return ((result.double() - exact).norm() / exact.norm()).item()


def with_outliers(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """One entry in a thousand gets an added N(0, 100)."""
    draw = {"size": tensor.shape, "generator": generator, "device": tensor.device}
    return (tensor + (torch.rand(**draw) < 1e-3) * 10 * torch.randn(**draw)).to(tensor.dtype)


def plain_attention(query: Tensor, key: Tensor, value: Tensor, causal: bool, rounded: bool = False) -> Tensor:
    """In float64, on [B, M, H, K]. `rounded` is per-tensor FP8: one scale each for Q, K, V and the probabilities."""

    def numbers(tensor: Tensor, repeats: int = 1) -> Tensor:
        tensor = tensor.double().transpose(1, 2).repeat_interleave(repeats, 1)
        scale = tensor.abs().max() / 448
        return (tensor / scale).to(E4M3).double() * scale if rounded else tensor

    sharing, parts = query.shape[2] // key.shape[2], []
    query, key, value = numbers(query), numbers(key, sharing), numbers(value, sharing)
    for first in range(0, query.shape[2], ROWS_AT_ONCE):
        scores = query[:, :, first : first + ROWS_AT_ONCE] @ key.mT * query.shape[-1] ** -0.5
        if causal:
            scores.masked_fill_(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(first + 1), -torch.inf)
        weights = scores.sub_(scores.amax(-1, keepdim=True)).exp_()
        total = weights.sum(-1, keepdim=True)
        parts.append(((weights * 256).to(E4M3).double() / 256 if rounded else weights) @ value / total)
    return torch.cat(parts, 2).transpose(1, 2)


Call = Callable[[], Tensor]


def _whole_call(precision: str | None, inputs: Inputs) -> Call:
    return partial(attn.memory_efficient_attention, *inputs.operands, bias_from(attn.bias, inputs), precision=precision)


def _kernel_alone(precision: str, inputs: Inputs) -> Call:
    return attn.QuantizedOperands.quantize(*inputs.operands, bias_from(attn.bias, inputs), precision=precision).attend


def _fa3(inputs: Inputs) -> Call:
    """Normal values need no scale."""
    return partial(fa3.forward_only(inputs, "forward").attend, *(operand.to(E4M3) for operand in inputs.operands))


def _kernel_name(precision: str, inputs: Inputs) -> str:
    return attn.explain(*inputs.operands, bias_from(attn.bias, inputs), precision=precision).forward or ""


class SpeedLine(WorkloadLine, RacedLine):
    def races(self, options: Options) -> Iterator[Race]:
        inputs, last_head = make_inputs(self.workload), (slice(-1, None), slice(None), slice(-1, None))
        rotation = inputs, inputs.elsewhere()
        exact = plain_attention(*(operand[last_head] for operand in inputs.operands), self.workload.causal)

        def entry(build: Callable[[Inputs], Call], precision: str | None = None) -> Entry:
            calls = [build(each) for each in rotation]
            out, _ = (call() for call in calls)
            if not (error := relative_error(out[last_head], exact)) <= WORST_ERROR:
                raise WrongResult(f"out is off by {error:.1e}")
            kernel = _kernel_name(precision, inputs) if precision else ""
            return Entry(in_turn(calls), {"out": out}, kernel, {"out": error})

        fp8_peers = {"fa3-fwd": _fa3} if "fa3-fwd" in options.with_defaults([], self.peers).peers else {}
        for metric, build, peers in (
            ("on quantized operands", _kernel_alone, fp8_peers),
            ("whole call", _whole_call, {"bf16": partial(_whole_call, None)}),
        ):
            own = {precision: partial(entry, partial(build, precision), precision) for precision in SCORE_CODES}
            others = {name: partial(entry, peer) for name, peer in peers.items()}
            yield Race(metric, "TFLOP/s", teraflops(self.workload, "forward"), own, others, 1.5 * WORST_ERROR)


class OutlierLine(WorkloadLine):
    def measure(self, options: Options) -> Iterator[Row]:
        inputs, generator = make_inputs(self.workload), torch.Generator(self.device).manual_seed(1)
        query, key, value = operands = [with_outliers(operand, generator) for operand in inputs.operands]
        inputs = inputs._replace(query=query, key=key, value=value)
        exact, rounded = (plain_attention(*operands, self.workload.causal, rounded) for rounded in (False, True))
        peers = {"per-tensor fp8": Figure(100 * relative_error(rounded, exact))}
        for precision in SCORE_CODES:
            error = relative_error(_whole_call(precision, inputs)(), exact)
            ours = Figure(100 * error, _kernel_name(precision, inputs))
            yield Row(self.name, "error with outliers", "%", precision, ours, peers)


LINES = [
    *(
        SpeedLine(
            f"fp8-d{head_dim}-{length}k{'-causal' if causal else ''}",
            Workload(16 // length, length * K, 2048 // head_dim, head_dim, causal),
            ["fa3-fwd"],
        )
        for head_dim, length, causal in (
            *((128, length, causal) for causal in (False, True) for length in (4, 16)),
            (64, 16, False),
            (256, 16, False),
        )
    ),
    *(OutlierLine(f"fp8-error-{length}k", Workload(1, length * K, 2)) for length in (4, 16)),
]
