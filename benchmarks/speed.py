"""Lines that measure one call's arithmetic rate."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

from benchmarks.candidate import Builder, ours, recorded_in
from benchmarks.check import DROPOUT_SEED, Oracle
from benchmarks.meters import DeviceClock, HostClock, median_seconds, synchronize
from benchmarks.peers import COMPILED_AT_RUN_TIME, PEERS
from benchmarks.records import AUTO, Figure, Options, Row
from benchmarks.workload import Inputs, Workload, random_inputs

OUR_SLACK = 2  # times the error of plain PyTorch
PEER_SLACK = 10  # enough to show that a peer was asked for the same function


def run_once(build: Builder, workload: Workload, passes: Sequence[str]) -> None:
    inputs = random_inputs(workload)
    for pass_name in passes:
        with recorded_in(Figure()):  # the timed run meets the same error, and reports it
            build(inputs, pass_name).step(inputs, pass_name)()
    synchronize()


@dataclass(frozen=True)
class WorkloadLine:
    name: str
    workload: Workload
    backends: Sequence[str] = (AUTO,)
    peers: Sequence[str] = tuple(PEERS)

    @property
    def device(self) -> str:
        return self.workload.device

    def builders(self, options: Options) -> dict[str, Builder]:
        """The peers and then our backends, by name."""
        options = options.with_defaults(self.backends, self.peers)
        return {name: PEERS[name] for name in options.peers} | {name: partial(ours, name) for name in options.backends}

    def rows(self, metric: str, unit: str, figures: dict[str, Figure]) -> list[Row]:
        peers = {name: figure for name, figure in figures.items() if name in PEERS}
        return [Row(self.name, metric, unit, name, figures[name], peers) for name in figures if name not in PEERS]

    def warm_ups(self, options: Options) -> Iterator[Callable[[], None]]:
        for name, build in self.builders(options).items():
            if name in COMPILED_AT_RUN_TIME or name not in PEERS:
                yield from (partial(run_once, build, self.workload, [pass_name]) for pass_name in options.passes)


class RateLine(WorkloadLine):
    def measure(self, options: Options) -> Iterator[Row]:
        inputs = random_inputs(self.workload)
        oracle = cache(partial(Oracle, inputs))
        clock = DeviceClock if self.device == "cuda" else HostClock
        for pass_name in options.passes:
            figures, clocks = {}, {}
            for name, build in self.builders(options).items():
                figures[name] = figure = Figure()
                with recorded_in(figure):
                    clocks[name] = clock(_checked_step(build, inputs, pass_name, oracle, name in PEERS, figure))
            for name, seconds in median_seconds(clocks, options.seconds / len(options.passes)).items():
                figures[name].value = self.workload.flops(pass_name) / seconds / 1e12
            yield from self.rows(pass_name, "TFLOP/s", figures)


def _checked_step(
    build: Builder, inputs: Inputs, pass_name: str, oracle: Callable[..., Oracle], is_peer: bool, figure: Figure
) -> Callable[[], object]:
    candidate = build(inputs, pass_name)
    figure.kernel = candidate.kernel
    torch.manual_seed(DROPOUT_SEED)
    step = candidate.step(inputs, pass_name)
    results = candidate.results(step)
    if not inputs.workload.dropout:
        figure.errors = oracle().check(results, PEER_SLACK if is_peer else OUR_SLACK)
    elif not is_peer:
        figure.errors = oracle(dropout_of=candidate).check(results, OUR_SLACK)
    return step
