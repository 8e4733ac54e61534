"""Work done outside the process that holds the clocks."""

import multiprocessing
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from benchmarks.records import Line, Options


def new_processes(count: int) -> ProcessPoolExecutor:
    # CUDA does not survive a fork.
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), warnings.simplefilter, ("ignore",))


def warm_up(lines: Sequence[Line], options: Options, jobs: int) -> None:
    """Compiles what the lines need, side by side, so that the timed run finds it on disk."""
    with new_processes(jobs) as pool:
        futures = [(line.name, pool.submit(call)) for line in lines for call in line.warm_ups(options)]
        for name, future in futures:
            if error := future.exception():
                print(f"Warming up {name} failed: {error!r}")
