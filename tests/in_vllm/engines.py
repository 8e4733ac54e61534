"""Tiny random models, and vLLM serving them on attn."""

import contextlib
import gc
from unittest import mock

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms import current_platform
from vllm.v1.sample.ops import topk_topp_sampler

import attn.integrations.vllm

GPU = torch.cuda.is_available()
topk_topp_sampler.HAS_TRITON = GPU  # the interpreter cannot run 0.26's kernel
VOCABULARY, NEW_TOKENS, TOKENS_PER_STEP = 128, 5, 48
# Weights large enough that attention decides the tokens.
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 64, "max_position_embeddings": 256, "initializer_range": 0.12, "pad_token_id": 0}
SETTINGS = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": TOKENS_PER_STEP,
    "block_size": 16,
    "kv_cache_memory_bytes": 1 << 23,
    "gpu_memory_utilization": 0.1,
    "enforce_eager": not GPU,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL"} if GPU else {"custom_ops": ["none"]},
}


def saved_model(folder, kind, auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    model = auto.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    model.save_pretrained(folder)
    return model


def prompts(*lengths):
    """They share their first 35 tokens."""
    tokens = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    tokens[:, :35] = tokens[0, :35]
    return [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]


@contextlib.contextmanager
def new_engine():
    gc.collect()  # an earlier engine shuts down when it is collected
    type(current_platform)._global_graph_pool = None  # 0.26 keeps it, although it died with that engine's graphs
    # vLLM would spend most of the time collecting garbage, and importing itself anew to look at each kind of model.
    in_process = mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    with in_process, mock.patch("gc.collect"):
        cleanup_dist_env_and_memory()
        yield


@contextlib.contextmanager
def engine(folder, **options):
    attn.integrations.vllm.register()
    with new_engine():
        yield LLM(str(folder), **{"attention_backend": "CUSTOM"} | SETTINGS | options)


def generate(llm, batch):
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, detokenize=False)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in batch], greedy, use_tqdm=False)


def compared(model, results):
    """vLLM's tokens and their log-probabilities, and then the same of transformers after each of vLLM's prefixes."""
    tokens, logprobs, expected = [], [], []
    for result in results:
        [answer] = result.outputs
        logits = model(torch.tensor([[*result.prompt_token_ids, *answer.token_ids]])).logits[0, -NEW_TOKENS - 1 : -1]
        tokens += answer.token_ids
        logprobs += [each[token].logprob for each, token in zip(answer.logprobs, answer.token_ids, strict=True)]
        expected.append(logits.log_softmax(-1))
    scores = torch.cat(expected)
    return tokens, torch.tensor(logprobs), scores.argmax(-1).tolist(), scores[range(len(tokens)), tokens]


def assert_greedy(model, results):
    tokens, logprobs, expected_tokens, expected_logprobs = compared(model, results)
    assert tokens == expected_tokens
    torch.testing.assert_close(logprobs, expected_logprobs, atol=2e-2 if GPU else 1e-3, rtol=0)
