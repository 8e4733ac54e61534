"""Work done outside the process that holds the clocks."""

import faulthandler
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from benchmarks.records import Line, Options

Result = TypeVar("Result")


def within(timeout: float, call: Callable[..., Result], *arguments: object) -> Result:
    """Ends the process, with a traceback, if the call overruns: Python cannot interrupt a kernel that hangs."""
    faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__)
    try:
        return call(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


def new_processes(count: int) -> ProcessPoolExecutor:
    # CUDA does not survive a fork.
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), warnings.simplefilter, ("ignore",))


def warm_up(lines: Sequence[Line], options: Options, jobs: int, timeout: float) -> None:
    """Compiles what the lines need, side by side, so that the timed run finds it on disk."""
    with new_processes(jobs) as pool:
        futures = [(line.name, pool.submit(within, timeout, call)) for line in lines for call in line.warm_ups(options)]
        for name, future in futures:
            if error := future.exception():
                print(f"Warming up {name} failed: {error!r}")
