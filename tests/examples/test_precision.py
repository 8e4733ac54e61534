import pytest
import torch

transformers = pytest.importorskip("transformers")

from examples import precision  # noqa: E402


def test_the_study_sees_every_layer_and_leaves_the_model_causal():
    config = transformers.LlamaConfig(
        vocab_size=100, hidden_size=128, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1,
    )  # fmt: skip
    torch.manual_seed(0)
    llama, windows = transformers.LlamaForCausalLM(config).eval(), torch.randint(100, (2, 150))
    expected = llama(windows, labels=windows).loss.exp().item()
    assert precision.perplexity(llama, windows, precision.METHODS["unquantized"]) == pytest.approx(expected, 1e-4)
    errors = precision.layer_errors(llama, windows[0])
    for exact, int8, fp8 in zip(errors["unquantized"], errors["int8_fp8"], errors["fp8"], strict=True):
        assert exact < 1e-5 < int8 < fp8 < 0.1
    assert len(errors["fp8"]) == 2
