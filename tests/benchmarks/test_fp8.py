import torch

from attn.backends.reference import fp8 as reference_fp8
from attn.core.bound import run
from benchmarks.fp8 import ErrorLine, SpeedLine, plain_attention, relative_error
from benchmarks.records import Options
from benchmarks.workload import Workload

WORKLOAD = Workload(2, 200, heads=2, head_dim=64, causal=True, device="cpu")
QUICK = Options(seconds=0.01)


def test_each_precision_gets_two_rates_and_an_error():
    speed = SpeedLine("speed", WORKLOAD)
    for warm_up in speed.warm_ups(QUICK):
        warm_up()
    rows = [*speed.measure(QUICK), *ErrorLine("error", WORKLOAD).measure(QUICK)]
    assert [row.backend for row in rows] == ["fp8", "fp8", "int8_fp8", "int8_fp8", "fp8", "int8_fp8"]
    assert all(row.ours.value > 0 and row.ours.kernel == "reference" for row in rows)
    assert rows[0].peers["fa3"].refusal
    assert rows[1].peers["bf16"].value > 0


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
