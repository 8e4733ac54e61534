"""The line that weighs a forward and backward pass, at two lengths."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from benchmarks.attempts import recorded_in
from benchmarks.candidate import Builder
from benchmarks.meters import peak_bytes
from benchmarks.records import Figure, Options, Row
from benchmarks.speed import WorkloadLine
from benchmarks.workload import Inputs, make_inputs

GROWTH = 10
GROWTH_METRIC = f"growth of memory, at {GROWTH} times the length"
MIB = 1 << 20


class MemoryLine(WorkloadLine):
    def measure(self, options: Options) -> Iterator[Row]:
        long = make_inputs(self.workload)
        short = make_inputs(self.workload._replace(length=self.workload.length // GROWTH))
        (own, peers), peak, extra, growth = self.builders(options), {}, {}, {}
        for name, build in (own | peers).items():
            figure, values = Figure(), (None, None, None)
            with recorded_in(figure):
                figure.kernel = "+".join(dict.fromkeys(build(long, each).kernel for each in ("forward", "backward")))
                short_extra, long_extra = _extra_bytes(build, short), _extra_bytes(build, long)
                values = (2 * _given_bytes(long) + long_extra) / MIB, long_extra / MIB, long_extra / short_extra
            peak[name], extra[name], growth[name] = (replace(figure, value=value) for value in values)
        for metric, unit, figures in (
            ("peak of both passes", "MiB", peak),
            ("beyond inputs, outputs and gradients", "MiB", extra),
            (f"growth of that, at {GROWTH} times the length", "x", growth),
        ):
            theirs = {name: figures[name] for name in peers}
            yield from (Row(self.name, metric, unit, name, figures[name], theirs) for name in own)


def _given_bytes(inputs: Inputs) -> int:
    """Q, K, V and dOut. The output and the gradients take as much again."""
    return sum(x.nbytes for x in (inputs.query, inputs.key, inputs.value, inputs.dout))


def _extra_bytes(build: Builder, inputs: Inputs) -> int:
    candidate = build(inputs, "backward")

    def both_passes() -> None:
        candidate.step(inputs, "backward")()

    return warm_peak_bytes(both_passes, inputs.workload.device) - _given_bytes(inputs)


def warm_peak_bytes(call: Callable[[], object], device: str) -> int:
    call()  # what a library allocates once for the whole process is not this call's
    # Autograd's thread for the GPU may hold the last gradients until it gets other work.
    torch.ones((), device=device, requires_grad=True).exp().backward()
    return peak_bytes(call, device)
