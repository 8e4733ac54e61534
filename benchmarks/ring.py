"""The line that runs each rank's share of a ring on one device, with no transfers, beside the unsharded call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import attn
from attn import dispatch
from attn.api.arguments import make_call
from attn.distributed._attention import whole_mask, with_flat_heads
from attn.distributed._link import Shift, Tensors
from attn.distributed._ring import Ring
from attn.distributed._schedule import schedule_for
from attn.distributed._sharding import Sharding
from benchmarks.candidate import bias_from, op_named, operands_for, ours
from benchmarks.check import WrongResult
from benchmarks.meters import clock_for, median_seconds
from benchmarks.records import AUTO, Figure, Line, Options, Row
from benchmarks.workload import Workload, make_inputs

SLACK = 2  # roundings of the dtype by which a rank's result may differ from the unsharded one


@dataclass
class Mailbox:
    """In place of a link, for ranks that take turns in one process. A rank gets what its peer sent on its last turn."""

    rank: int
    ranks: int
    letters: dict[tuple[int, int], Tensors]  # by addressee and distance

    def post(self, shifts: Sequence[Shift]) -> Callable[[], list[Tensors]]:
        for shift in shifts:
            self.letters[(self.rank + shift.distance) % self.ranks, shift.distance] = shift.outgoing
        return lambda: [self.letters.get((self.rank, shift.distance)) or _blanks(shift) for shift in shifts]


def _blanks(shift: Shift) -> Tensors:
    return tuple(tensor.zero_() for tensor in shift.empty_incoming(shift.outgoing[0].device))


class SimulatedRing:
    """The library's ring for every rank, in one process. A pass is right from its second round of turns on."""

    def __init__(self, ranks, query, key, value, attn_bias, layout="zigzag", spare_sms=0, **options) -> None:
        self.queries, self.keys = Sharding(query.shape[1], ranks, layout), Sharding(key.shape[1], ranks, layout)
        options = {"p": 0.0, **dict.fromkeys(["scale", "op", "output_dtype", "softcap", "sinks"]), **options}
        self.operands, self.turns, letters = [], [], {}
        for rank in range(ranks):
            pairs = (query, self.queries), (key, self.keys), (value, self.keys)
            shards = [shard(x.detach(), sharding, rank).requires_grad_(x.requires_grad) for x, sharding in pairs]
            call = make_call(*shards, None, needs_lse=True, **options)
            mask, geometry = whole_mask(attn_bias, call, query.shape[1], key.shape[1])
            ring = Ring(Mailbox(rank, ranks, letters), schedule_for(geometry, self.queries, self.keys, rank), spare_sms)
            self.operands.append(shards)
            self.turns.append(partial(ring.attend, with_flat_heads(call, mask)))


def settled(turns: Sequence[Callable[[], Tensors]]) -> list[Tensors]:
    for turn in turns:
        turn()
    return [turn() for turn in turns]


def shard(tensor: Tensor, sharding: Sharding, rank: int, dim: int = 1) -> Tensor:
    spans = [chunk.positions for chunk in sharding.chunks(rank)]
    return torch.cat([tensor.narrow(dim, span.start, len(span)) for span in spans], dim)


@dataclass(frozen=True)
class RingLine(Line):
    name: str
    workload: Workload
    ranks: int
    spare_sms: int = 0
    least_seconds: float = 10  # for each pass: with a handful of rounds, some rank always looks slow

    @property
    def device(self) -> str:
        return self.workload.device

    def warm_up(self, options: Options) -> None:
        for backend in options.backends or [AUTO]:
            for pass_name in options.passes:
                self.steps(backend, pass_name)

    def measure(self, options: Options) -> Iterator[Row]:
        seconds = max(self.least_seconds, options.seconds / len(options.passes))
        for backend in options.backends or [AUTO]:
            for pass_name in options.passes:
                with dispatch.recording() as launches:
                    steps = self.steps(backend, pass_name)
                kernel = "+".join(sorted({name for direction, name in launches if direction == pass_name}))
                clocks = {index: clock_for(self.device, step) for index, step in enumerate(steps)}
                whole, *shares = median_seconds(clocks, seconds).values()
                rate = Figure(self.workload.flops(pass_name) / self.ranks / max(shares) / 1e12, kernel)
                yield Row(self.name, f"{pass_name} of the slowest rank", "TFLOP/s", backend, rate)
                for rank, share in enumerate(shares):
                    ratio = Figure(share * self.ranks / whole, kernel)
                    yield Row(f"{self.name} rank {rank}", f"{pass_name} time over an even share", "x", backend, ratio)
                del steps, clocks

    def steps(self, backend: str, pass_name: str) -> list[Callable[[], object]]:
        """The unsharded pass and then each rank's, all checked against the first."""
        inputs = make_inputs(self.workload)
        whole = ours(backend, inputs, pass_name).step(inputs, pass_name)
        mask, op = bias_from(attn.bias, inputs), op_named(backend)
        ring = SimulatedRing(self.ranks, *operands_for(inputs, pass_name), mask, spare_sms=self.spare_sms, op=op)
        turns, results = ring.turns, settled(ring.turns)
        if pass_name == "backward":
            douts = [shard(inputs.dout, ring.queries, rank) for rank in range(self.ranks)]
            graphs = zip(results, ring.operands, douts, strict=True)
            turns = [partial(torch.autograd.grad, out, leaves, dout, True) for (out, _), leaves, dout in graphs]
            results = settled(turns)
        for index, (name, expected) in enumerate(whole().items()):
            for rank, result in enumerate(results):
                _compare(f"{name} of rank {rank}", result[index], shard(expected, ring.queries, rank))
        return [whole, *turns]


def _compare(name: str, result: Tensor, expected: Tensor) -> None:
    error = ((result.float() - expected.float()).norm() / expected.float().norm()).item()
    if not error <= SLACK * max(torch.finfo(result.dtype).eps, 1e-5):
        raise WrongResult(f"{name} differs from the unsharded result by {error:.1e}")
