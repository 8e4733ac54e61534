"""Lines that time a serving step: calls in a CUDA graph, on caches taken in turn so that none is in the L2 cache."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.caches import Batch, Caches, Decoder, make_caches
from benchmarks.check import WrongResult
from benchmarks.decode_calls import ours, prefix_apart
from benchmarks.peers import DECODERS
from benchmarks.race import Entry, Race, RacedLine, microseconds
from benchmarks.records import AUTO, Options

ROTATED_BYTES = 400 << 20
LEAST_CALLS = 4  # in a graph
MOST_ERROR = 0.02  # relative to the largest value of a sequence's output

Calls = Sequence[Callable[[], object]]


def graph_of(calls: Calls) -> Callable[[], object]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # torch.cuda.graph would also empty the allocator's cache
        graph.capture_begin()
        try:
            _call_all(calls)
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    graph.replay()
    return lambda kept=calls: graph.replay()  # the graph holds only the addresses of their tensors


def _call_all(calls: Calls) -> None:
    for call in calls:
        call()


def check(out: Tensor, caches: Caches) -> float:
    """Holds the last query of the first and last sequences to float32 attention on the same numbers."""
    batch, worst = caches.batch, 0.0
    rows = list(itertools.accumulate(batch.query_counts))
    for number in (0, len(rows) - 1):
        key, value = caches.sequence(number)
        query = caches.query[0, rows[number] - 1].float().unflatten(0, (batch.kv_heads, -1))
        scores = torch.einsum("ghk,mgk->ghm", query, key) * batch.head_dim**-0.5
        sinks = torch.full_like(scores[..., :1], -torch.inf) if caches.sinks is None else caches.sinks
        weights = torch.cat([scores, sinks.view(batch.kv_heads, -1, 1)], -1).softmax(-1)[..., :-1]
        expected = torch.einsum("ghm,mgk->ghk", weights, value).flatten(0, 1)
        result = out.reshape(rows[-1], *expected.shape)[rows[number] - 1]
        error = ((result - expected).abs().max() / expected.abs().max()).item()
        if not error <= MOST_ERROR:
            raise WrongResult(f"sequence {number} is off by {error:.3g} of its largest value")
        worst = max(worst, error)
    return worst


@dataclass(frozen=True)
class DecodeLine(RacedLine):
    """Ours beside peers, beside our own calls on `baseline` batches, or beside a copy of as many bytes."""

    name: str
    batch: Batch
    peers: Sequence[str] = ()
    metric: str = "beside peers"
    baseline: tuple[str, Sequence[Batch]] | None = None  # a column's name, and the calls whose times it sums
    copy: bool = False
    device: str = "cuda"

    @property
    def turns(self) -> int:
        return max(2, -(-ROTATED_BYTES // self.batch.bytes_read))

    @property
    def rounds(self) -> int:
        return -(-LEAST_CALLS // self.turns)

    def races(self, options: Options) -> Iterator[Race]:
        caches, options = self.rotation(self.batch), options.with_defaults([AUTO], self.peers)
        own = {name: partial(self.entry, partial(ours, name), caches) for name in options.backends}
        builders = {name: DECODERS[name] for name in options.peers if name in DECODERS and self.peers}
        builders |= {"by hand": prefix_apart} if self.batch.prefix else {}
        others = {name: partial(self.entry, build, caches) for name, build in builders.items()}
        if self.baseline:
            others[self.baseline[0]] = self.baseline_entry
        if self.copy:
            others["copy"] = self.copy_entry
        calls, gigabytes = self.turns * self.rounds, self.batch.bytes_read / 1e9
        if self.baseline or self.batch.page_size or self.batch.formats:
            yield Race(self.metric, "us", lambda seconds: microseconds(seconds / calls), own, others)
        else:
            yield Race(self.metric, "GB/s", lambda seconds: gigabytes * calls / seconds, own, others)

    def rotation(self, batch: Batch) -> list[Caches]:
        return [make_caches(batch, self.device) for _ in range(self.turns)]

    def entry(self, build: Callable[[Caches], Decoder], *rotations: list[Caches]) -> Entry:
        """One call goes `rounds` times through the caches."""
        caches = [each for turn in zip(*rotations, strict=True) for each in turn]
        decoders = [build(each) for each in caches]
        outs = [decoder.call() for decoder in decoders]  # each, since a peer may plan in its first call
        error = max(map(check, outs[: len(rotations)], caches))
        calls, kernel = [decoder.call for decoder in decoders] * self.rounds, decoders[0].kernel
        # The reference reads the lengths on the host, which a graph cannot.
        call = graph_of(calls) if self.device == "cuda" and kernel != "reference" else partial(_call_all, calls)
        return Entry(call, {"out": outs[0].flatten()}, kernel, {"out": error})

    def baseline_entry(self) -> Entry:
        return self.entry(partial(ours, AUTO), *map(self.rotation, self.baseline[1]))._replace(results={})

    def copy_entry(self) -> Entry:
        """A copy moves each byte twice."""
        source, target = torch.empty(2, self.batch.bytes_read // 2, dtype=torch.uint8, device=self.device)
        return Entry(partial(_call_all, [partial(target.copy_, source)] * self.turns * self.rounds), {})
