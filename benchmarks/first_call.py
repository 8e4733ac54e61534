"""The line that times first calls in new processes: with empty compiler caches, then with what those left on disk."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from benchmarks.attempts import recorded_in
from benchmarks.candidate import Results, ours
from benchmarks.check import Oracle
from benchmarks.meters import wall_seconds
from benchmarks.records import Figure, Options, Row
from benchmarks.speed import OUR_SLACK, WorkloadLine
from benchmarks.workers import SPAWN
from benchmarks.workload import Inputs, Workload, make_inputs

CACHE_VARIABLES = ("ATTN_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")


class FirstCallLine(WorkloadLine):
    def measure(self, options: Options) -> Iterator[Row]:
        for backend in options.backends or self.backends:
            with tempfile.TemporaryDirectory() as cache:
                for metric in ("empty cache", "disk cache"):
                    with ProcessPoolExecutor(1, SPAWN) as pool:
                        figures = pool.submit(_first_calls, backend, self.workload, options.passes, cache).result()
                    yield from (Row(call, metric, "s", backend, figure) for call, figure in figures.items())

    def warm_up(self, options: Options) -> None:
        """It compiles into caches of its own."""


def _first_calls(backend: str, workload: Workload, passes: Sequence[str], cache: str) -> dict[str, Figure]:
    os.environ.update({variable: os.path.join(cache, variable) for variable in CACHE_VARIABLES})
    # PyTorch's own start-up is not ours: the context, and what autograd imports on first use.
    leaf = torch.ones(1, device=workload.device, requires_grad=True)
    (leaf * 2).backward(torch.ones_like(leaf))

    def call(inputs: Inputs, pass_name: str, figure: Figure, results: Results) -> None:
        candidate = ours(backend, inputs, pass_name)
        figure.kernel = candidate.kernel
        results.update(candidate.step(inputs, pass_name)())

    figures = {}
    # The first variant also pays for importing the compiler; the next shows a kernel's cost alone.
    variants = {"first variant": workload, "next variant": workload._replace(head_dim=workload.head_dim // 2)}
    variants["new score function"] = workload._replace(scores="decay")
    for label, variant in variants.items():
        inputs = make_inputs(variant)
        for pass_name in passes:
            figures[f"{label}, {pass_name}"] = figure = Figure()
            with recorded_in(figure):
                seconds = wall_seconds(partial(call, inputs, pass_name, figure, results := {}))
                figure.errors, figure.value = Oracle(inputs).check(results, OUR_SLACK), seconds
    return figures
