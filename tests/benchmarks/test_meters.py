from typing import NamedTuple

import pytest
import torch

from benchmarks.meters import DeviceClock, median_seconds, peak_bytes


class ScriptedClock(NamedTuple):
    readings: list
    log: list
    estimate: float = 1.0

    def burst(self, calls):
        self.log.append(self.readings[0])
        return self.readings.pop


def test_candidates_take_turns_and_the_median_counts():
    log = []
    clocks = {"a": ScriptedClock([1, 100, 2], log), "b": ScriptedClock([7, 6, 5], log)}
    assert median_seconds(clocks, seconds=0) == {"a": 2, "b": 6}
    assert [sorted(log[turn : turn + 2]) for turn in (0, 2, 4)] == [[1, 7]] * 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_peak_counts_what_is_held_at_once(device):
    def allocate():
        held = [torch.empty(size, dtype=torch.uint8, device=device) for size in (4096, 8192)]
        held.pop()
        held.append(torch.empty(1024, dtype=torch.uint8, device=device))

    assert peak_bytes(allocate, device) == 4096 + 8192


@pytest.mark.gpu
def test_the_device_clock_makes_the_calls_that_it_times():
    count = torch.zeros((), device="cuda")
    clock = DeviceClock(lambda: count.add_(1))
    count.zero_()
    assert clock.burst(5)() > 0
    assert count.item() == 5
