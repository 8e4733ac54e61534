import pytest

from benchmarks import overheads
from benchmarks.check import WrongResult
from benchmarks.records import Options
from benchmarks.workload import Workload

WORKLOAD = Workload(2, 200, heads=2, head_dim=64, causal=True, device="cpu")
QUICK = Options(seconds=0.01)


def test_each_way_in_is_timed_beside_the_forward_call():
    rows = [
        *overheads.AliasLine("alias", WORKLOAD).measure(QUICK),
        *overheads.TangentLine("jvp", WORKLOAD).measure(QUICK),
    ]
    assert [list(row.ratios()) for row in rows] == [["native"], ["native"], ["forward"], []]
    assert rows[-1].ours.value > 1


def test_a_wrong_result_gets_no_figure(monkeypatch):
    monkeypatch.setattr(overheads, "flash_attn_func", lambda query, key, value, causal: query)
    for row in overheads.AliasLine("alias", WORKLOAD).measure(QUICK):
        assert row.ours.value is None
        assert "WrongResult" in row.ours.failure


def test_second_derivatives_are_checked_and_weighed():
    [row] = overheads.PenaltyLine("penalty", WORKLOAD).measure(QUICK)
    assert row.ours.value > 1 and row.ours.errors["second derivatives"] > 0


def test_wrong_second_derivatives_get_no_figure(monkeypatch):
    attend = overheads.attn.memory_efficient_attention
    monkeypatch.setattr("attn.memory_efficient_attention", lambda *qkv, attn_bias, op: attend(*qkv, op and attn_bias))
    with pytest.raises(WrongResult, match="a second derivative"):
        list(overheads.PenaltyLine("penalty", WORKLOAD).measure(QUICK))
