import pytest
import torch

import attn
from benchmarks.race import Entry, Race, in_turn, microseconds
from benchmarks.records import Options
from benchmarks.speed import RateLine
from benchmarks.workload import Workload

LINE = RateLine("line", Workload(1, 8, 1, 8, device="cpu"))


def giving(number):
    return lambda: Entry(lambda: None, {"out": torch.full([4], number)})


@pytest.mark.parametrize(
    ("ours", "theirs", "timed"),
    [
        (1.0, {"a": 1.01, "b": 0.99}, {"auto", "a", "b"}),
        (1.0, {"a": 2.0, "b": 1.0}, {"auto", "b"}),
        (2.0, {"a": 1.0, "b": 1.0}, {"a", "b"}),
        (torch.nan, {"a": 1.0}, {"a"}),
        (1.0, {}, {"auto"}),
    ],
)
def test_only_results_that_agree_are_timed(ours, theirs, timed):
    race = Race("forward", "us", microseconds, {"auto": giving(ours)}, {name: giving(x) for name, x in theirs.items()})
    (row,) = race.run(LINE, Options(), seconds=0)
    for name, figure in {"auto": row.ours, **row.peers}.items():
        assert (figure.value is not None) == (name in timed) == ("WrongResult" not in figure.failure)


def test_calls_take_turns():
    call = in_turn([lambda: 1, lambda: 2])
    assert [call() for _ in range(3)] == [1, 2, 1]


def test_no_call_reads_the_tensors_of_the_one_before(monkeypatch):
    (race,) = LINE.races(Options(passes=["forward"]))
    addresses, real = [], attn.memory_efficient_attention

    def spy(query, *arguments, **options):
        addresses.append(query.data_ptr())
        return real(query, *arguments, **options)

    monkeypatch.setattr(attn, "memory_efficient_attention", spy)
    entry = race.enter("auto", Options())
    addresses.clear()
    entry.call(), entry.call()
    assert len(set(addresses)) == 2
