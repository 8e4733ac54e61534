from concurrent.futures import ThreadPoolExecutor

from benchmarks import in_vllm
from benchmarks.in_vllm import Load
from benchmarks.training import Llama
from tests.in_vllm.engines import SETTINGS, new_engine


def test_the_benchmark_times_prefills_and_decodes(monkeypatch):
    monkeypatch.setattr(in_vllm, "ROUNDS", 1)
    monkeypatch.setattr(in_vllm, "_engine", None)  # frees it afterwards
    with new_engine(), ThreadPoolExecutor(1) as engine:
        in_vllm.start("CUSTOM", Llama(64, 64, 2, 1, 1, 128, 128), 2, **SETTINGS)
        rates = {str(load): rate for load, [rate] in in_vllm.take_turns([engine], [Load(2, 40), Load(2, 40, 3)])}
    assert list(rates) == ["prefill, 2 x 40", "decode, 2 x 40"] and min(rates.values()) > 0
