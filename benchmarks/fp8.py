"""Lines for `precision=`: its speed beside FlashAttention-3's FP8 and our own bf16, and its error."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import attn
from attn.core.blockscaled import SCORE_CODES
from benchmarks.candidate import bias_from, recorded_in
from benchmarks.check import WrongResult
from benchmarks.meters import DeviceClock, HostClock, median_seconds, synchronize
from benchmarks.peers import fa3
from benchmarks.records import Figure, Options, Row
from benchmarks.workload import Inputs, Workload, random_inputs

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


def _fa3_fp8(inputs: Inputs) -> Callable[[], Tensor]:
    """Normal values need no scale."""
    return partial(fa3(inputs, "forward").attend, *(operand.to(E4M3) for operand in inputs[1:4]))


@dataclass(frozen=True)
class _Line:
    name: str
    workload: Workload

    @property
    def device(self) -> str:
        return self.workload.device

    def warm_ups(self, options: Options) -> Iterator[Callable[[], object]]:
        for precision in (None, *SCORE_CODES):
            yield partial(self.warm_up, precision)

    def warm_up(self, precision: str | None) -> None:
        self.whole_call(random_inputs(self.workload), precision)()
        synchronize()

    @staticmethod
    def whole_call(inputs: Inputs, precision: str | None) -> Callable[[], Tensor]:
        return partial(attn.memory_efficient_attention, *inputs[1:4], bias_from(attn.bias, inputs), precision=precision)


class SpeedLine(_Line):
    def measure(self, options: Options) -> Iterator[Row]:
        inputs = random_inputs(self.workload)
        arguments = *inputs[1:4], bias_from(attn.bias, inputs)
        builders = {"bf16": partial(self.whole_call, inputs, None)}
        if "fa3" in options.with_defaults([], ["fa3"]).peers:
            builders["fa3"] = partial(_fa3_fp8, inputs)
        for precision in SCORE_CODES:
            builders[precision, "call"] = partial(self.whole_call, inputs, precision)
            builders[precision, "kernel"] = lambda p=precision: (
                attn.QuantizedOperands.quantize(*arguments, precision=p).attend
            )

        last_head = (slice(-1, None), slice(None), slice(-1, None))
        exact = plain_attention(*(operand[last_head] for operand in inputs[1:4]), self.workload.causal)
        figures, clocks = {name: Figure() for name in builders}, {}
        for name, build in builders.items():
            with recorded_in(figures[name]):
                step = build()
                figures[name].errors["out"] = error = relative_error(step()[last_head], exact)
                if not error <= WORST_ERROR:
                    raise WrongResult(f"out is off by {error:.1e}")
                clocks[name] = (DeviceClock if self.device == "cuda" else HostClock)(step)
        for name, seconds in median_seconds(clocks, options.seconds).items():
            figures[name].value = self.workload.flops("forward") / seconds / 1e12

        for precision in SCORE_CODES:
            kernel = attn.explain(*arguments, precision=precision).forward or ""
            for part, metric, peer in (("kernel", "on quantized operands", "fa3"), ("call", "whole call", "bf16")):
                figures[precision, part].kernel = kernel
                peers = {peer: figures[peer]} if peer in figures else {}
                yield Row(self.name, metric, "TFLOP/s", precision, figures[precision, part], peers)


class ErrorLine(_Line):
    def measure(self, options: Options) -> Iterator[Row]:
        inputs, generator = random_inputs(self.workload), torch.Generator(self.device).manual_seed(1)
        operands = [with_outliers(operand, generator) for operand in inputs[1:4]]
        exact, rounded = (plain_attention(*operands, self.workload.causal, rounded) for rounded in (False, True))
        peers = {"per-tensor fp8": Figure(100 * relative_error(rounded, exact))}
        for precision in SCORE_CODES:
            call = self.whole_call(Inputs(self.workload, *operands, inputs.dout, None), precision)
            ours = Figure(100 * relative_error(call(), exact), attn.explain(*call.args, **call.keywords).forward or "")
            yield Row(self.name, "error with outliers", "%", precision, ours, peers)


LINES = [
    *(
        SpeedLine(
            f"fp8-d{head_dim}-{length}k{'-causal' if causal else ''}",
            Workload(16 // length, length * K, 2048 // head_dim, head_dim, causal),
        )
        for head_dim, length, causal in (
            *((128, length, causal) for causal in (False, True) for length in (4, 16)),
            (64, 16, False),
            (256, 16, False),
        )
    ),
    *(ErrorLine(f"fp8-error-{length}k", Workload(1, length * K, 2)) for length in (4, 16)),
]
