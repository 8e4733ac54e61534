"""Lines that measure the output's error against float64, beside the peers'."""

from collections.abc import Iterator

from benchmarks.attempts import announce, recorded_in
from benchmarks.fp8 import plain_attention, relative_error
from benchmarks.records import Figure, Options, Row
from benchmarks.speed import WorkloadLine
from benchmarks.workload import make_inputs


class ErrorLine(WorkloadLine):
    def measure(self, options: Options) -> Iterator[Row]:
        inputs, (own, peers), figures = make_inputs(self.workload), self.builders(options), {}
        exact = plain_attention(*inputs.operands, self.workload.causal)
        for name, build in (own | peers).items():
            figures[name] = figure = Figure()
            with recorded_in(figure):
                announce(name, options)
                candidate = build(inputs, "forward")
                out = candidate.step(inputs, "forward")()["out"]
                if not out.isfinite().all():
                    raise ArithmeticError("out holds NaN or infinity")
                figure.kernel, figure.value = candidate.kernel, 100 * relative_error(out, exact)
        for name in own:
            yield Row(self.name, "RMS error", "%", name, figures[name], {peer: figures[peer] for peer in peers})
