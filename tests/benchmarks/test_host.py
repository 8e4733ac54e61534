import dataclasses

import pytest
import torch

import attn
from benchmarks import host
from benchmarks.check import WrongResult
from benchmarks.generation import GenerationLine
from benchmarks.records import Options
from benchmarks.soak import STATM, SoakLine
from benchmarks.training import Llama

QUICK = Options(seconds=0.01)


@pytest.mark.parametrize("line", host.LINES[1:], ids=lambda line: line.name)
def test_a_line_repeats_no_call_and_is_checked(line, monkeypatch):
    monkeypatch.setattr(host, "FIRST_LENGTH", 20)
    line = dataclasses.replace(line, steps=3, device="cpu")
    keys = [key for _, key, *_ in line.operands(torch.randn, 3)]
    assert len({(key.data_ptr(), key.shape) for key in keys}) == 3
    assert len({key.stride(2) for key in keys}) == (3 if line.name == "host-head-major" else 1)
    (row,) = line.measure(QUICK)
    assert row.ours.kernel == "reference" and row.ratios()["sdpa"] > 0

    right = attn.memory_efficient_attention
    monkeypatch.setattr(attn, "memory_efficient_attention", lambda *operands, op: right(*operands, scale=1.0))
    with pytest.raises(WrongResult):
        list(line.measure(QUICK))


@pytest.mark.parametrize("batch", [1, 3])
def test_generation_is_checked_and_timed(batch):
    pytest.importorskip("transformers")
    (row,) = GenerationLine(batch, Llama(32, 32, 4, 2, 1, 64, 200), prompt=12, new_tokens=2, device="cpu").measure(
        QUICK
    )
    assert row.ours.kernel == "reference" and row.ratios()["sdpa"] > 0


@pytest.mark.skipif(not STATM.exists(), reason="needs Linux")
def test_the_soak_reports_memory_kernels_and_launches():
    values = {(row.line, row.metric): row.ours.value for row in SoakLine("soak", 100, 320, "cpu").measure(QUICK)}
    assert len(values) == 6
    assert values["soak, the rest", "kernels compiled or loaded"] == 0
    assert values["soak, the rest", "launches prepared"] < 20
