"""What vLLM generates on attn, against transformers' eager attention."""

import functools
import itertools
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
import vllm
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward as attention_with_sinks
from vllm.config import PoolerConfig
from vllm.model_executor.layers.attention import Attention, mla_attention

import attn
from attn.api import warming
from attn.core.target import Target
from attn.integrations.vllm import _mla
from tests.in_vllm.engines import GPU, VOCABULARY, assert_greedy, compared, engine, generate, prompts, saved_model

FIRST, SECOND = prompts(3, 70, 40, 90, 60)[:3], prompts(3, 70, 40, 90, 60)[3:]
DEEPSEEK = {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 32, "n_routed_experts": 8}


@pytest.fixture
def calls():
    """The K, V and mask of each call of attn, and on a CPU the (queries, keys) of its sequences."""
    found, attend = [], attn.memory_efficient_attention

    def noted(query, key, value, mask, **options):
        lengths = [] if GPU else list(zip(mask.cu_seqlens_q.diff().tolist(), mask.key_lengths.tolist(), strict=True))
        found.append((key, value, mask, lengths))
        return attend(query, key, value, mask, **options)

    with mock.patch.object(attn, "memory_efficient_attention", noted):
        yield found


def served(folder, **options):
    """The second round starts from pages that the first has left in the prefix cache."""
    with engine(folder, **options) as llm:
        return generate(llm, FIRST) + generate(llm, SECOND)


def test_chunked_prefill_and_prefix_caching(tmp_path, calls):
    model = saved_model(tmp_path, "llama", num_key_value_heads=2)
    results = served(tmp_path)
    assert_greedy(model, results)
    assert [result.num_cached_tokens for result in results[-2:]] == [32, 32]
    warmed, *_, last = (mask for _, _, mask, _ in calls)
    assert warmed.block_tables.shape[1] == last.block_tables.shape[1]
    steps = [lengths for *_, lengths in calls]
    assert GPU or any(1 < queries < keys for queries, keys in itertools.chain(*steps))
    assert GPU or any(min(step)[0] == 1 < max(step)[0] for step in steps)


def test_windows_and_a_softcap(tmp_path):
    options = {"sliding_window": 20, "attn_logit_softcapping": 2.0, "head_dim": 32, "query_pre_attn_scalar": 32}
    model = saved_model(tmp_path, "gemma2", num_key_value_heads=1, tie_word_embeddings=True, **options)
    assert_greedy(model, served(tmp_path))


def test_alibi(tmp_path):
    model = saved_model(tmp_path, "bloom")
    assert_greedy(model, served(tmp_path))


def test_sinks(tmp_path, monkeypatch):
    """The models that have sinks have experts too, which need compiled operators. So both sides give Llama some."""
    model, sinks = saved_model(tmp_path, "llama", num_key_value_heads=2), torch.tensor([0.0, 2.0, 4.0, 6.0])
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "eager_attention_forward", attention_with_sinks)
    for layer in model.model.layers:
        layer.self_attn.sinks = sinks
    with_sinks = functools.partialmethod(Attention.__init__, sinks=sinks.cuda() if GPU else sinks)
    monkeypatch.setattr(Attention, "__init__", with_sinks)
    assert_greedy(model, served(tmp_path))


@pytest.mark.skipif(not GPU and vllm.__version__ == "0.26.0", reason="Triton's interpreter cannot run its drafter")
def test_speculative_decoding(tmp_path, calls):
    model = saved_model(tmp_path, "qwen2", num_key_value_heads=2)
    drafts = {
        "method": "draft_model",
        "model": str(tmp_path),
        "num_speculative_tokens": 2,
        "attention_backend": "CUSTOM",
    }
    assert_greedy(model, served(tmp_path, speculative_config=drafts))
    longest = max(map(len, SECOND))
    assert GPU or any(queries > 1 and keys > longest for *_, step in calls for queries, keys in step)


@pytest.mark.parametrize(
    ("options", "formats"),
    [
        ({"kv_cache_dtype": "fp8"}, ("fp8_e4m3", "fp8_e4m3")),
        (
            {"kv_cache_dtype": "int8_per_token_head", "additional_config": {"attn_value_format": "fp8_e4m3"}},
            ("int8", "fp8_e4m3"),
        ),
    ],
)
def test_8_bit_caches(tmp_path, calls, options, formats):
    model = saved_model(tmp_path, "llama", num_key_value_heads=2)
    _, logprobs, _, expected = compared(model, served(tmp_path, **options))
    assert {(key.format, value.format) for key, value, *_ in calls} == {formats}
    assert (logprobs - expected).abs().mean() < 0.15


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_mla_with_contexts_in_several_chunks(tmp_path, monkeypatch, kv_cache_dtype):
    model = saved_model(tmp_path, "deepseek_v3", **DEEPSEEK)
    # vLLM also builds a prefill backend of its own, which attn never calls, and which 0.26 cannot import on a CPU.
    monkeypatch.setattr(mla_attention, "get_mla_prefill_backend", mock.Mock())
    if kv_cache_dtype == "auto":  # the whole warm-up, of which a CPU would take one step
        monkeypatch.setattr(warming, "target_of", lambda device: Target("cuda", "sm_90"))
    monkeypatch.setattr(_mla, "CHUNK_STEP", 24)
    monkeypatch.setattr(_mla.MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", lambda config: 48)
    with mock.patch.object(_mla, "ContextChunk", wraps=_mla.ContextChunk) as chunks:
        results = served(tmp_path, kv_cache_dtype=kv_cache_dtype, dtype="bfloat16" if GPU else "float32")
    assert chunks.call_count > 3
    if kv_cache_dtype == "auto" and not GPU:
        assert_greedy(model, results)
    _, logprobs, _, expected = compared(model, results)
    assert (logprobs - expected).abs().mean() < 0.15


def test_an_encoder_with_windows(tmp_path):
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
    model = saved_model(tmp_path, "modernbert", transformers.AutoModel, local_attention=16, **tokens)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(VOCABULARY)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    with engine(
        tmp_path,
        runner="pooling",
        pooler_config=PoolerConfig(task="token_embed"),
        skip_tokenizer_init=False,
        max_num_batched_tokens=128,
        enforce_eager=True,  # vLLM has only piecewise graphs for such a model, and they need its compiler
    ) as llm:
        batch = [{"prompt_token_ids": prompt} for prompt in FIRST]
        results = llm.encode(batch, pooling_task="token_embed", use_tqdm=False)
    for prompt, result in zip(FIRST, results, strict=True):
        expected = torch.nn.functional.normalize(model(torch.tensor([prompt])).last_hidden_state[0], dim=-1)
        torch.testing.assert_close(result.outputs.data.cpu(), expected, atol=2e-3 if GPU else 1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ({"kv_cache_dtype": "bfloat16"}, "bfloat16.*float32"),
        ({"additional_config": {"attn_value_format": "fp8_e4m3"}}, "attn_value_format takes"),
    ],
)
def test_what_is_not_covered_is_refused_at_start_up(tmp_path, options, cause):
    saved_model(tmp_path, "llama")
    with pytest.raises(ValueError, match=cause), engine(tmp_path, **options):
        pass
