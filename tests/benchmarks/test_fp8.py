import torch

from attn.backends.reference import fp8 as reference_fp8
from attn.core.bound import run
from benchmarks.fp8 import OutlierLine, SpeedLine, plain_attention, relative_error
from benchmarks.records import Options
from benchmarks.workload import Workload
from tests.benchmarks import stand_ins

WORKLOAD = Workload(2, 200, heads=2, head_dim=64, causal=True, device="cpu")
QUICK = Options(seconds=0.01)


def test_each_precision_gets_two_rates_and_an_error(monkeypatch):
    stand_ins.install(monkeypatch)
    speed = SpeedLine("speed", WORKLOAD, ["fa3-fwd"])
    speed.warm_up(QUICK)
    rows = [*speed.measure(QUICK), *OutlierLine("error", WORKLOAD).measure(QUICK)]
    assert [row.backend for row in rows] == ["fp8", "int8_fp8"] * 3
    assert all(row.ours.value > 0 and row.ours.kernel == "reference" for row in rows)
    assert rows[0].peers["fa3-fwd"].value > 0
    assert rows[2].peers["bf16"].value > 0


def test_a_wrong_result_gets_no_figure(monkeypatch):
    monkeypatch.setattr(
        reference_fp8, "attend", lambda problem, rows, blocks, outputs: run(torch.Tensor.zero_, outputs.out)
    )
    for row in SpeedLine("speed", WORKLOAD).measure(QUICK):
        assert row.ours.value is None
        assert "WrongResult" in row.ours.failure


def test_plain_attention_is_attention(monkeypatch):
    monkeypatch.setattr("benchmarks.fp8.ROWS_AT_ONCE", 16)
    inputs = [torch.randn(1, heads, 40, 8, dtype=torch.float64) for heads in (4, 2, 2)]
    exact = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    result = plain_attention(*(tensor.transpose(1, 2) for tensor in inputs), causal=True)
    assert relative_error(result.transpose(1, 2), exact) < 1e-12
