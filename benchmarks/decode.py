"""Lines that time decoding: calls in a CUDA graph, on caches taken in turn so that none is in the L2 cache."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.candidate import recorded_in
from benchmarks.decode_calls import PEERS, Batch, Caches, Decoder, make_caches, ours
from benchmarks.meters import DeviceClock, median_seconds
from benchmarks.records import AUTO, Figure, Options, Row

ROTATED_BYTES = 400 << 20
LEAST_CALLS = 4  # in a graph
MOST_ERROR = 0.02  # relative to the largest value of a sequence's output


def graph_of(calls: Sequence[Callable[[], object]]) -> Callable[[], None]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # torch.cuda.graph would also empty the allocator's cache
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    graph.replay()
    return graph.replay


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
            raise AssertionError(f"sequence {number} is off by {error:.3g} of its largest value")
        worst = max(worst, error)
    return worst


def run_once(build: Callable[[Caches], Decoder], batch: Batch) -> None:
    with recorded_in(Figure()):  # the timed run meets the same error, and reports it
        build(make_caches(batch)).call()
    torch.cuda.synchronize()


@dataclass(frozen=True)
class DecodeLine:
    """Ours beside peers, beside our own call on a `baseline` batch, or beside a copy of as many bytes."""

    name: str
    batch: Batch
    metric: str = "beside peers"
    peers: Sequence[str] = ()
    baseline: tuple[str, Sequence[Batch]] | None = None  # a column's name, and the calls whose times it sums
    copy: bool = False
    device = "cuda"

    def measure(self, options: Options) -> Iterator[Row]:
        backends = options.backends or [AUTO]
        count = -(-ROTATED_BYTES // self.batch.bytes_read)
        caches = [make_caches(self.batch) for _ in range(max(2, count))]
        figures: dict[str, Figure] = {}
        clocks, repeats = {}, -(-LEAST_CALLS // len(caches))

        def enter(name: str, build: Callable[[Caches], Decoder], *batches: list[Caches]) -> None:
            figures[name] = figure = Figure()
            with recorded_in(figure):
                decoders = [[build(each) for each in rotation] for rotation in batches]
                for rotation, (first, *_) in zip(batches, decoders, strict=True):
                    figure.kernel, figure.errors = first.kernel, {"out": check(first.call(), rotation[0])}
                calls = [decoder.call for turn in zip(*decoders, strict=True) for decoder in turn]
                replay = graph_of(calls * repeats)
                # The graph holds addresses only, so the clock keeps the tensors alive.
                clocks[name] = DeviceClock(lambda calls=calls: replay())

        for name in backends:
            enter(name, partial(ours, name), caches)
        for name in self.peers:
            if options.peers is None or name in options.peers:
                enter(name, PEERS[name], caches)
        if self.baseline:
            name, batches = self.baseline
            enter(name, partial(ours, AUTO), *([make_caches(batch) for _ in caches] for batch in batches))
        if self.copy:
            # A copy moves each byte twice.
            source, target = torch.empty(2, self.batch.bytes_read // 2, dtype=torch.uint8, device="cuda")
            figures["copy"] = Figure()
            clocks["copy"] = DeviceClock(lambda: [target.copy_(source) for _ in range(len(caches) * repeats)])

        for name, seconds in median_seconds(clocks, options.seconds / 2).items():
            figures[name].value = self.value(seconds / len(caches) / repeats)
        others = {name: figure for name, figure in figures.items() if name not in backends}
        for name in backends:
            yield Row(self.name, self.metric, "us" if self.baseline else "GB/s", name, figures[name], others)

    def value(self, seconds: float) -> float:
        return seconds * 1e6 if self.baseline else self.batch.bytes_read / seconds / 1e9

    def warm_ups(self, options: Options) -> Iterator[Callable[[], None]]:
        for batch in (self.batch, *(self.baseline[1] if self.baseline else ())):
            yield from (partial(run_once, partial(ours, name), batch) for name in options.backends or [AUTO])
        if "xformers" in self.peers:  # the one peer that compiles to disk
            yield partial(run_once, PEERS["xformers"], self.batch)


def _lines() -> Iterator[DecodeLine]:
    k = 1024
    shapes = {f"{count}x{length}k": Batch((length * k,) * count) for count, length in SHAPES}
    shapes["skewed"] = Batch((32 * k, *(200 + 61 * i for i in range(31))))
    for name, batch in shapes.items():
        yield DecodeLine(f"decode-{name}", batch, peers=tuple(PEERS))

    usual = shapes["16x8k"]
    for size in (16, 1):
        yield DecodeLine(f"pages-of-{size}", usual._replace(page_size=size), "paged", baseline=("contiguous", [usual]))
    int4 = {"formats": ("int4", "int4")}
    for label, coding in {
        "int8-fp8": {"formats": ("int8", "fp8_e4m3")},
        "int4-g1": {**int4, "groups": 1},
        "int4-g4": {**int4, "groups": 4, "head_major": True},
        "int4-g4-token-major": {**int4, "groups": 4},
    }.items():
        for name in ("16x8k", "1x128k"):
            quantized = shapes[name]._replace(**coding)
            yield DecodeLine(f"{label}-{name}", quantized, "quantized", baseline=("bf16", [shapes[name]]))
    forced = usual._replace(formats=("int8", "fp8_e4m3"), software_fp8=True)
    yield DecodeLine("int8-software-fp8-16x8k", forced, "software FP8", baseline=("bf16", [usual]))
    in_triton = "bf16 in Triton", [usual._replace(software_fp8=True)]
    yield DecodeLine("int8-software-fp8-triton", forced, "software FP8, like for like", baseline=in_triton)
    yield DecodeLine("fp8-16x8k", usual._replace(formats=("fp8_e4m3",) * 2), "quantized", baseline=("bf16", [usual]))

    wide = Batch((8 * k,) * 64)
    yield DecodeLine("sinks-d64", wide._replace(heads=64, head_dim=64, sinks=True), "beside a copy", copy=True)
    yield DecodeLine("mla", wide._replace(heads=16, kv_heads=1, head_dim=576, latent=512), "beside a copy", copy=True)

    decodes = Batch(tuple(k + 97 * i for i in range(64)), page_size=16)
    prefills = Batch((4 * k, k), queries=(k, k), page_size=16)
    both = Batch(decodes.lengths + prefills.lengths, queries=decodes.query_counts + prefills.query_counts, page_size=16)
    yield DecodeLine("mixed", both, "prefill and decode", baseline=("apart", [decodes, prefills]))
    yield DecodeLine("invariant", usual._replace(invariant=True), "batch-invariant", baseline=("default", [usual]))


SHAPES = ((1, 2), (1, 32), (1, 128), (16, 8), (128, 2))  # sequences, and thousands of keys in each
LINES = list(_lines())
