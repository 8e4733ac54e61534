import pytest
import torch

from attn.distributed import _ring
from benchmarks.check import WrongResult
from benchmarks.records import Options
from benchmarks.ring import RingLine
from benchmarks.workload import Workload

WORKLOAD = Workload(1, 48, heads=2, head_dim=16, causal=True, dtype=torch.float32, device="cpu")
LINE = RingLine("ring", WORKLOAD, ranks=3, least_seconds=0)
QUICK = Options(seconds=0.01)


def test_each_pass_gets_a_rate_and_a_ratio_for_each_rank():
    LINE.warm_up(QUICK)
    rows = list(LINE.measure(QUICK))
    assert [row.unit for row in rows] == ["TFLOP/s", "x", "x", "x"] * 2
    assert all(row.ours.value > 0 and row.ours.kernel == "reference" for row in rows)


def test_a_ring_that_loses_work_gets_no_figure(monkeypatch):
    monkeypatch.setattr(_ring._GradientSums, "add_to_keys", lambda *_: None)
    with pytest.raises(WrongResult, match="dk of rank 0"):
        LINE.steps("auto", "backward")
