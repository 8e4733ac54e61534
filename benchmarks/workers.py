"""The processes that run lines. A kernel that faults or hangs costs one of them, and nothing else."""

import faulthandler
import gc
import multiprocessing
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import torch

from benchmarks import attempts

Result = TypeVar("Result")
SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork


class Crash(Exception):
    def __init__(self, attempt: str) -> None:
        super().__init__(f"{attempt or 'the line'} faulted, hung or ended its process")
        self.attempt = attempt  # empty if none was under way


class Worker:
    """It keeps what it has compiled from call to call. After a crash, the next call starts a new process."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.under_way = SPAWN.RawArray("c", attempts.LABEL_BYTES)
        self.pool: ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        self.pool = self.pool or ProcessPoolExecutor(1, SPAWN, _set_up, (self.under_way,))
        self.under_way.value = b""
        try:
            result = self.pool.submit(_within, self.timeout, function, *arguments).result()
        except BrokenProcessPool:
            self.close()
            raise Crash(self.under_way.value.decode()) from None
        if self.pool.submit(_within, self.timeout, _free_memory).exception():
            self.close()
        return result

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown()
        self.pool = None


def _set_up(under_way: Any) -> None:
    import torch._inductor.config

    attempts.under_way = under_way
    torch._inductor.config.compile_threads = 1  # the other workers have the other cores
    warnings.simplefilter("ignore")  # the results say which kernel ran, and why a peer refused
    faulthandler.enable()


def _within(timeout: float, function: Callable[..., Result], *arguments: object) -> Result:
    """Ends the process, with a traceback, if the call overruns: Python cannot interrupt a kernel that hangs."""
    faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__)
    try:
        return function(*arguments)
    except attempts.ContextLost:
        traceback.print_exc()
        os._exit(1)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _free_memory() -> None:
    gc.collect()
    gc.freeze()  # what is left stays, and no later collection need walk it
    torch.cuda.empty_cache()
