"""Compiles the lines side by side, and then measures them one at a time, each in the process that compiled it."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import table
from benchmarks.attempts import recorded_in
from benchmarks.records import AUTO, Figure, Line, Options, Row
from benchmarks.results import Results
from benchmarks.workers import Crash, Worker

TIMEOUT = 600  # seconds on one line, which may compile several peers on one core
MOST_JOBS = 16
GPU_BYTES_A_JOB = 5 << 30
MOST_CRASHES = 3  # on one line


def default_jobs() -> int:
    if not torch.cuda.is_available():
        return 1
    fitting = torch.cuda.get_device_properties(0).total_memory // GPU_BYTES_A_JOB
    return max(1, min(os.cpu_count() or 1, fitting, MOST_JOBS))


class Runner:
    def __init__(self, options: Options, workers: Sequence[Worker]) -> None:
        self.options, self.workers = options, workers
        self.homes: dict[str, Worker] = {}  # by line
        self.crashed: dict[str, frozenset[str]] = {}
        self.crashes: list[str] = []

    def warm_up(self, lines: Sequence[Line]) -> None:
        start, waiting = time.perf_counter(), deque(lines)

        def work(worker: Worker) -> None:
            with contextlib.suppress(IndexError):
                while line := waiting.pop():  # from the end, where the groups that take longest to compile are
                    self.homes[line.name] = worker
                    self._run(worker, _warm_up, line)

        with ThreadPoolExecutor(len(self.workers)) as threads:
            try:
                list(threads.map(work, self.workers))
            finally:
                waiting.clear()  # so that an interrupt ends the run
        print(f"Compiled in {time.perf_counter() - start:.0f} s.", flush=True)

    def measure(self, lines: Sequence[tuple[str, Line]], results: Results, path: Path) -> None:
        """Saves after each line."""
        restarts = results.restarts
        for group, line in lines:
            start = time.perf_counter()
            rows = self._run(self.homes.get(line.name, self.workers[0]), _measure, line)
            for row in rows:
                row.group = group
            results.rows += rows
            results.seconds[line.name] = seconds = time.perf_counter() - start
            results.restarts = restarts + len(self.crashes)
            results.save(path)
            figures = " ".join(table.cell(row.ours, min(row.ratios().values(), default=None)) for row in rows)
            print(f"{line.name:<26}{seconds:5.1f} s  {figures}", flush=True)

    def _run(self, worker: Worker, task: Callable[[Line, Options], list[Row]], line: Line) -> list[Row]:
        """If a candidate crashes the process, the line runs again without it."""
        while True:
            crashed = self.crashed.get(line.name, frozenset())
            try:
                return worker.call(task, line, self.options._replace(crashed=crashed))
            except Crash as crash:
                print(f"On {line.name}, {crash}.", flush=True)
                self.crashes.append(line.name)
                self.crashed[line.name] = crashed | {crash.attempt}
                if not crash.attempt or len(crashed) + 1 >= MOST_CRASHES:
                    return [_unfinished(line, Figure(failure=str(crash)))]


@contextlib.contextmanager
def running(options: Options, jobs: int, timeout: float) -> Iterator[Runner]:
    workers = [Worker(timeout) for _ in range(jobs)]
    try:
        yield Runner(options, workers)
    finally:
        with ThreadPoolExecutor(jobs) as threads:  # each takes a while to leave the GPU
            list(threads.map(Worker.close, workers))


def run(
    lines: Sequence[tuple[str, Line]], options: Options, results: Results, path: Path, jobs: int, timeout: float
) -> None:
    """Adds the lines that `results` lacks."""
    lines = [(group, line) for group, line in lines if line.name not in results.seconds]
    with running(options, jobs, timeout) as runner:
        if jobs > 1:
            runner.warm_up([line for _, line in lines])
        runner.measure(lines, results, path)


def _warm_up(line: Line, options: Options) -> list[Row]:
    with recorded_in(Figure()):  # the timed run meets the same error, and reports it
        line.warm_up(options)
    return []


def _measure(line: Line, options: Options) -> list[Row]:
    rows, mishap = [], Figure()
    with recorded_in(mishap):
        for row in line.measure(options):
            rows.append(row)
    return [*rows, _unfinished(line, mishap)] if mishap.failure or mishap.refusal else rows


def _unfinished(line: Line, mishap: Figure) -> Row:
    return Row(line.name, "unfinished", "-", AUTO, mishap)
