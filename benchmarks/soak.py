"""The line that makes calls of ever new lengths and addresses, and reports what they leave behind on the host."""

import contextlib
import gc
import mmap
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

import attn
from attn.core.prepared import CACHE
from attn.jit import driver
from benchmarks.attempts import Refused
from benchmarks.meters import synchronize
from benchmarks.records import AUTO, Figure, Line, Options, Row

HEADS, HEAD_DIM = 8, 128
CAUSAL = attn.bias.LowerTriangularFromBottomRightMask()
STATM = Path("/proc/self/statm")


def resident_mib() -> float:
    synchronize()
    gc.collect()
    return int(STATM.read_text().split()[1]) * mmap.PAGESIZE / (1 << 20)


@contextlib.contextmanager
def counting_kernels(device: str) -> Iterator[Callable[[], int]]:
    """Of NVRTC and of Triton, whether they are compiled or found on disk."""
    with contextlib.ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(driver, "load_library", wraps=driver.load_library))]
        if device == "cuda":
            from triton import knobs

            spies.append(stack.enter_context(mock.patch.object(knobs.compilation, "listener")))
        yield lambda: sum(spy.call_count for spy in spies)


@dataclass(frozen=True)
class SoakLine(Line):
    """Of every ten calls, one is a training step, two are prefills and the others decode."""

    name: str
    calls: int = 100_000
    longest: int = 16384  # keys; queries reach a sixteenth of it
    device: str = "cuda"

    def call(self, number: int, pool: Tensor, chance: random.Random) -> None:
        def anywhere(rows: int, heads: int) -> Tensor:
            first = chance.randrange(pool.numel() // 16) * 8  # which keeps the alignment of 16 bytes
            return pool[first : first + rows * heads * HEAD_DIM].view(1, rows, heads, HEAD_DIM)

        queries = chance.randint(17, self.longest // 16) if number % 10 < 3 else 1
        keys = queries if number % 10 == 0 else chance.randint(queries, self.longest)
        query = anywhere(queries, HEADS).requires_grad_(number % 10 == 0)
        out = attn.memory_efficient_attention(query, anywhere(keys, HEADS // 4), anywhere(keys, HEADS // 4), CAUSAL)
        if out.requires_grad:
            torch.autograd.grad(out, query, anywhere(queries, HEADS))

    def measure(self, options: Options) -> Iterator[Row]:
        if not STATM.exists():
            raise Refused("the host's memory is read as Linux gives it")
        pool = torch.randn(self.longest * HEADS * HEAD_DIM, dtype=torch.bfloat16, device=self.device)
        chance, readings = random.Random(0), []
        with counting_kernels(self.device) as kernels:
            readings.append((resident_mib(), kernels(), len(CACHE)))
            for part in (self.calls // 10, self.calls - self.calls // 10):
                for number in range(part):
                    self.call(number, pool, chance)
                readings.append((resident_mib(), kernels(), len(CACHE)))
        metrics = ("host memory gained", "MiB"), ("kernels compiled or loaded", "count"), ("launches prepared", "count")
        for (metric, unit), (start, warm, end) in zip(metrics, zip(*readings, strict=True), strict=True):
            yield Row(f"{self.name}, first tenth", metric, unit, AUTO, Figure(warm - start))
            yield Row(f"{self.name}, the rest", metric, unit, AUTO, Figure(end - warm))

    def warm_up(self, options: Options) -> None:
        list(SoakLine(self.name, self.calls // 100, self.longest, self.device).measure(options))
