"""Lines that time the forward and backward passes of one call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

from benchmarks.candidate import Builder, ours
from benchmarks.check import DROPOUT_SEED, Oracle
from benchmarks.peers import PEERS
from benchmarks.race import Entry, Race, RacedLine, in_turn, microseconds
from benchmarks.records import AUTO, PASSES, Line, Options
from benchmarks.workload import Inputs, Workload, make_inputs

OUR_SLACK = 2  # times the error of plain PyTorch
PEER_SLACK = 10  # enough to show that a peer was asked for the same function
ROTATED_BYTES = 150 << 20  # of operands that take turns, so that the L2 cache has lost each before it returns
MOST_COPIES = 8


@dataclass(frozen=True)
class WorkloadLine(Line):
    name: str
    workload: Workload
    peers: Sequence[str] = ()
    backends: Sequence[str] = (AUTO,)

    @property
    def device(self) -> str:
        return self.workload.device

    def builders(self, options: Options) -> tuple[dict[str, Builder], dict[str, Builder]]:
        """Ours and the peers', by name."""
        options = options.with_defaults(self.backends, self.peers)
        peers = {name: PEERS[name] for name in options.peers if name in PEERS}
        return {name: partial(ours, name) for name in options.backends}, peers


@dataclass(frozen=True)
class RateLine(WorkloadLine, RacedLine):
    passes: Sequence[str] = PASSES

    def races(self, options: Options) -> Iterator[Race]:
        inputs = make_inputs(self.workload)
        copies = min(MOST_COPIES, ROTATED_BYTES // sum(x.nbytes for x in inputs.operands) + 1)
        rotation = [inputs, *(inputs.elsewhere() for _ in range(max(1, copies - 1)))]
        oracle = cache(partial(Oracle, inputs))
        for pass_name in (each for each in options.passes if each in self.passes):
            own, peers = (
                {name: partial(_entry, build, rotation, pass_name, oracle, slack) for name, build in side.items()}
                for side, slack in zip(self.builders(options), (OUR_SLACK, PEER_SLACK), strict=True)
            )
            if self.workload.pattern:
                yield Race(pass_name, "us", microseconds, own, peers)
            else:
                yield Race(pass_name, "TFLOP/s", teraflops(self.workload, pass_name), own, peers)


def teraflops(workload: Workload, pass_name: str) -> Callable[[float], float]:
    return lambda seconds: workload.flops(pass_name) / seconds / 1e12


def _entry(
    build: Builder, rotation: Sequence[Inputs], pass_name: str, oracle: Callable[..., Oracle], slack: float
) -> Entry:
    candidate = build(rotation[0], pass_name)
    torch.manual_seed(DROPOUT_SEED)
    steps = [candidate.step(inputs, pass_name) for inputs in rotation]
    results = steps[0]()
    for step in steps[1:]:
        step()
    if not rotation[0].workload.dropout:
        return Entry(in_turn(steps), results, candidate.kernel, oracle().check(results, slack))
    # Each draws its own mask, and only ours can be read out.
    errors = oracle(dropout_of=candidate).check(results, slack) if slack == OUR_SLACK else {}
    return Entry(in_turn(steps), {}, candidate.kernel, errors)
