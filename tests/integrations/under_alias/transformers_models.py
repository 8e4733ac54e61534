"""transformers' FlashAttention paths against its eager attention. `test_alias.py` runs them under the alias."""

from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import modeling_flash_attention_utils as flash
from transformers.generation.continuous_batching import initialization

from attn import dispatch
from attn.integrations.flash_attn import _cache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
CONFIGS = {"llama": {}, "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0}}


@pytest.fixture(params=[2, 3])
def implementation(request):
    """transformers finds the package by itself, but also asks for a GPU, and remembers the answer."""
    checks = flash.is_flash_attn_2_available, flash.is_flash_attn_3_available
    with mock.patch("transformers.utils.import_utils.is_torch_cuda_available", return_value=True):
        for check in checks:
            check.cache_clear()
            assert check() and check(kernels_fallback_ok=False) and check(kernels_fallback_ok=True)
    torch.manual_seed(0)
    return f"flash_attention_{request.param}"


def pair(name, implementation):
    ours, eager = (
        transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(name, **SIZES, **CONFIGS[name]), attn_implementation=attention
        )
        for attention in (implementation, "eager")
    )
    ours.load_state_dict(eager.state_dict())
    assert ours.config._attn_implementation == implementation
    return ours.to(DEVICE).eval(), eager.to(DEVICE).eval()


def tokens(*shape):
    return torch.randint(3, 64, shape, device=DEVICE)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("padded", [False, True])
def test_training(implementation, name, padded):
    ids, kept = tokens(2, 9), torch.arange(9, device=DEVICE) >= torch.tensor([[0], [3 * padded]], device=DEVICE)

    def results(model):
        logits = model(ids, attention_mask=kept.long()).logits[kept]
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    with dispatch.recording() as launches:
        assert_close(*map(results, pair(name, implementation)), atol=1e-4, rtol=1e-3)
    assert [direction for direction, _ in launches].count("backward") == 2


def test_documents_packed_by_their_positions(implementation):
    (ours, eager), documents = pair("gemma2", implementation), [tokens(1, 7), tokens(1, 3)]
    positions = torch.cat([torch.arange(7), torch.arange(3)]).to(DEVICE)[None]
    logits = ours(torch.cat(documents, 1), position_ids=positions).logits
    assert_close(logits, torch.cat([eager(ids).logits for ids in documents], 1), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", CONFIGS)
def test_generation_from_left_padded_prompts(implementation, name):
    ids, mask = tokens(2, 6), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]], device=DEVICE)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    logits = [model.generate(ids, attention_mask=mask, **options).logits for model in pair(name, implementation)]
    assert_close(*logits, atol=1e-4, rtol=1e-3)


def test_continuous_batching_decodes_through_the_paged_cache(implementation):
    (ours, eager), prompts = pair("llama", implementation), [tokens(1, length) for length in (5, 2, 9)]
    generation = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    size, asks_for_a_gpu = "page_size", "ensure_block_table_is_available"
    if not hasattr(initialization, asks_for_a_gpu):  # transformers 5.17
        size, asks_for_a_gpu = "block_size", "ensure_decode_fast_path_is_available"
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=16, max_batch_tokens=32, max_blocks_per_request=2, use_cuda_graph=False, **{size: 16}
    )
    with (
        mock.patch.object(initialization, asks_for_a_gpu),
        mock.patch.object(_cache, "_checked", wraps=_cache._checked) as appended,
    ):
        results = ours.generate_batch([ids[0].tolist() for ids in prompts], generation, batching, progress_bar=False)
    expected = [eager.generate(ids, generation_config=generation)[0, -5:].tolist() for ids in prompts]
    assert [result.generated_tokens for result in results.values()] == expected and appended.called
