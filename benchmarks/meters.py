"""Clocks and a memory gauge. Nothing here knows about attention."""

import os
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch

ROUNDS = 10
MIN_ROUNDS = 3
MAX_BURST = 100  # calls: they must fit in the driver's launch queue
MAX_HEAD_START = 0.02  # seconds
CYCLES_A_SECOND = 2e9

Name = TypeVar("Name", bound=Hashable)


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def wall_seconds(call: Callable[[], object]) -> float:
    """Until the work that it launched is done."""
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


class HostClock:
    """Times a call that is already warm, until it returns: on a GPU, that is the cost of launching it."""

    def __init__(self, call: Callable[[], object]) -> None:
        self.call = call
        self.estimate = self.burst(1)()

    def burst(self, calls: int) -> Callable[[], float]:
        """Makes the calls. The function returned gives the seconds that each took, and may wait for them."""
        call = self.call
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        seconds = (time.perf_counter() - start) / calls
        return lambda: seconds


class DeviceClock:
    """Times a warm call's work on the GPU, which spins first so that the host stays ahead of it throughout."""

    def __init__(self, call: Callable[[], object]) -> None:
        self.call = call
        # One slow launch would lengthen every head start, and a GPU that rests longer runs faster.
        self.launch = min(HostClock(call).estimate for _ in range(3))
        self.estimate = 0.0
        self.estimate = self.burst(1)()

    def burst(self, calls: int) -> Callable[[], float]:
        head_start = 2 * self.launch + calls * max(0.0, 1.5 * self.launch - self.estimate)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int(min(head_start, MAX_HEAD_START) * CYCLES_A_SECOND))
        start.record()
        for _ in range(calls):
            self.call()
        end.record()

        def seconds() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1000 / calls

        return seconds


Clock = HostClock | DeviceClock


def clock_for(device: str, call: Callable[[], object]) -> Clock:
    return DeviceClock(call) if device == "cuda" else HostClock(call)


def median_seconds(clocks: Mapping[Name, Clock], seconds: float) -> dict[Name, float]:
    """Takes short turns, in a new order each round, so that all meet the same heat and clock rates."""
    samples: dict[Name, list[float]] = {name: [] for name in clocks}
    order, rounds, deadline = list(clocks), 0, time.perf_counter() + seconds
    while order and (rounds < MIN_ROUNDS or time.perf_counter() < deadline):
        random.shuffle(order)
        turn = seconds / ROUNDS / len(order)
        readings = [clocks[name].burst(max(1, min(int(turn / clocks[name].estimate), MAX_BURST))) for name in order]
        for name, reading in zip(order, readings, strict=True):
            samples[name].append(reading())
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(call: Callable[[], object], device: str) -> int:
    """The most memory that PyTorch holds during the call, beyond what it held before."""
    if device == "cuda":
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats()
        # As requested: the sizes of the blocks handed out depend on what the allocator happens to have cached.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    held = peak = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak
