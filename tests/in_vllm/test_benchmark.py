from benchmarks.in_vllm import Load, measure
from benchmarks.training import Llama
from tests.in_vllm.engines import SETTINGS, new_engine


def test_the_benchmark_times_prefills_and_decodes():
    with new_engine():
        rates = measure("CUSTOM", Llama(64, 64, 2, 1, 1, 128, 128), [Load(2, 40), Load(2, 40, 3)], **SETTINGS)
    assert list(rates) == ["prefill, 2 x 40", "decode, 2 x 40"] and min(rates.values()) > 0
