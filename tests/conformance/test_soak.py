"""Calls of ever new shapes from two threads on two streams: results stay right, and memory and caches bounded."""

import concurrent.futures
import math
import random

import pytest
import torch

import attn
from attn import dispatch
from attn.cache import PagedKVCache
from tests.harness import BACKENDS, Case, arguments, assert_accurate, held
from tests.harness.case import EMULATED, Inputs

BASE = Case(heads=4, kv_heads=2, right=0)  # one dtype, head dim and band, so that few kernels are compiled
LAYERS = 4  # calls of each shape: the first may prepare it
CAPACITY = 8
MOST_NEW_ENTRIES = 20  # of any cache: above its capacity and the number of kernels, and far below that of shapes
MOST_SEQUENCES = 6
STEPS_ON_A_STREAM = 20


class Worker:
    """One thread's mix of training, prefill and serving. Its tensors are views of one supply of random numbers."""

    def __init__(self, seed, device, longest):
        self.random, self.device, self.longest = random.Random(seed), device, longest
        self.rows = 4 * MOST_SEQUENCES * longest
        generator = torch.Generator(device).manual_seed(seed)
        self.supply = {
            name: torch.randn(self.rows, heads, BASE.head_dim, generator=generator, device=device, dtype=BASE.dtype)
            for name, heads in {"query": 4, "key": 2, "value": 2, "dout": 4}.items()
        }
        pages = MOST_SEQUENCES * (2 * longest // 16 + 1)
        self.cache = PagedKVCache(layers=LAYERS, kv_heads=2, head_dim=64, pages=pages, dtype=BASE.dtype, device=device)
        self.first_rows = {}  # where in the supply the keys of each served sequence start
        self.samples = []

    def work(self, calls, streams):
        """Each kind of step returns its last call: the case, a function that gathers its inputs, and the results."""
        kinds = (self.train, self.prefill, self.serve)
        steps = calls // LAYERS
        sampled = set(self.random.sample(range(steps - 2), max(1, steps // 250)))
        for first in range(0, steps, STEPS_ON_A_STREAM):
            stream = self.random.choice(streams)  # which the other thread may be using too
            with torch.cuda.StreamContext(stream):
                for step in range(first, min(steps, first + STEPS_ON_A_STREAM)):
                    case, inputs, results = kinds[step % 3]()
                    if sampled & {step, step - 1, step - 2}:
                        self.samples.append((case, on_cpu(inputs()), on_cpu(results)))
            if stream is not None:
                stream.synchronize()

    def check_samples(self):
        assert len(self.samples) >= 3
        while self.samples:
            case, tensors, results = self.samples.pop()
            assert_accurate(results, case, inputs_of(tensors))

    def length(self):
        return self.random.randint(self.longest // 8 + 1, self.longest)

    def take(self, name, shape):
        first = self.random.randrange(self.rows - math.prod(shape))
        return self.supply[name][first : first + math.prod(shape)].unflatten(0, shape)

    def any_case(self):
        count = self.random.randint(1, 3)
        if self.random.random() < 0.5:
            return BASE.but(queries=self.length(), keys=self.length(), batch=count)
        return BASE.but(queries=tuple(self.length() for _ in range(count)))

    def train(self):
        return self.attend(self.any_case())

    def prefill(self):
        return self.attend(self.any_case().but(gradients=()))

    def attend(self, case):
        shapes = {"query": case.query_shape, "key": case.key_shape, "value": case.key_shape, "dout": case.query_shape}
        portable = self.device == "cuda" and "triton_tiled" in BACKENDS and not case.packed and case.batch == 2
        for _ in range(LAYERS):
            tensors = {name: self.take(name, shape) for name, shape in shapes.items()}
            leaves, keywords = arguments(case, inputs_of(tensors))
            out, lse = attn.memory_efficient_attention(
                **keywords, op="triton_tiled" if portable else None, return_lse=True
            )
            results = {"out": out, "lse": lse}
            if leaves:
                gradients = torch.autograd.grad(out, list(leaves.values()), tensors["dout"])
                results |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return case, lambda: tensors, results

    def serve(self):
        """Each sequence decodes a token, now and then beside a newcomer's prompt."""
        cache = self.cache
        for sequence in cache.sequences:
            if cache.length(sequence) == 2 * self.longest or self.random.random() < 0.05:
                cache.free(sequence)
                del self.first_rows[sequence]
        counts = dict.fromkeys(cache.sequences, 1)
        if not counts or (len(counts) < MOST_SEQUENCES and self.random.random() < 0.3):
            newcomer = cache.allocate()
            counts[newcomer], self.first_rows[newcomer] = self.length(), self.random.randrange(self.rows // 2)
        step = cache.reserve(counts)
        lengths = {sequence: cache.length(sequence) for sequence in counts}

        def last(name, layer, tokens):
            ends = {sequence: self.first_rows[sequence] + layer + lengths[sequence] for sequence in tokens}
            return torch.cat([self.supply[name][end - tokens[sequence] : end] for sequence, end in ends.items()])[None]

        case = BASE.but(queries=tuple(counts.values()), keys=tuple(lengths.values()), gradients=())
        for layer in range(LAYERS):
            query = self.take("query", case.query_shape)
            cache.append(layer, last("key", layer, counts), last("value", layer, counts), step)
            out, lse = attn.memory_efficient_attention(query, *cache[layer], step.mask, return_lse=True)

        def inputs():
            return {"query": query, "dout": query} | {name: last(name, layer, lengths) for name in ("key", "value")}

        return case, inputs, {"out": out, "lse": lse}


def inputs_of(tensors):
    return Inputs(**dict.fromkeys(Inputs.__annotations__) | tensors)


def on_cpu(tensors):
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


@pytest.mark.slow
@pytest.mark.skipif(bool(EMULATED), reason="would decode in Triton's interpreter, which serves one thread")
@pytest.mark.parametrize(
    ("device", "calls", "longest"), [("cpu", 1200, 40), pytest.param("cuda", 10_000, 520, marks=pytest.mark.gpu)]
)
def test_soak(device, calls, longest, monkeypatch):
    streams = [torch.cuda.Stream() for _ in range(2)] if device == "cuda" else [None]
    workers = [Worker(seed, device, longest) for seed in range(2)]

    def memory_after(calls):
        if device == "cuda":
            torch.cuda.synchronize()
        for job in [threads[each].submit(workers[each].work, calls // 2, streams) for each in range(2)]:
            job.result()
        for worker in workers:
            worker.check_samples()
        on_gpu = (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) if device == "cuda" else (0, 0)
        return held.live_tensors(), *on_gpu

    # Each worker keeps to one thread, since on a CPU its cache has a page table for each that it meets.
    with concurrent.futures.ThreadPoolExecutor(1) as first, concurrent.futures.ThreadPoolExecutor(1) as second:
        threads = first, second
        with dispatch.recording() as launches:
            tensors, allocated, reserved = memory_after(calls // 10)  # loads the backends, which have limits too
        held.shrink_caches(monkeypatch, CAPACITY)
        before = held.cache_sizes()
        tensors_after, allocated_after, reserved_after = memory_after(calls - calls // 10)

    if device == "cuda":
        assert {name for _, name in launches} >= {"cuda_tiled", "triton_tiled", "split_k"}.intersection(BACKENDS)
    growth = {name: size - before.get(name, 0) for name, size in held.cache_sizes().items()}
    assert {name: entries for name, entries in growth.items() if entries > MOST_NEW_ENTRIES} == {}
    assert tensors_after <= tensors
    assert allocated_after <= allocated
    assert reserved_after <= reserved + (256 << 20)
