"""`python -m benchmarks.in_vllm`: vLLM's tokens a second on attn and on its own FlashAttention backend.

vLLM keeps a process's GPU memory, so each backend gets a process of its own. Weights are random.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.table import markdown
from benchmarks.training import Llama
from benchmarks.workers import SPAWN

BACKENDS = {"attn": "CUSTOM", "FlashAttention": "FLASH_ATTN"}
SHAPE = Llama(num_hidden_layers=8, max_position_embeddings=1 << 15)
ROUNDS = 3
OFFLINE = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


class Load(NamedTuple):
    """Prompts range from half of `longest` to all of it. With one new token, it is they that count."""

    requests: int
    longest: int
    new_tokens: int = 1

    def __str__(self) -> str:
        return f"{'prefill' if self.new_tokens == 1 else 'decode'}, {self.requests} x {self.longest}"


LOADS = [Load(4, 30000, 64), Load(32, 4096, 64), Load(256, 512, 64), Load(2, 30000), Load(16, 4096), Load(128, 512)]


def tokens_a_second(llm: Any, load: Load, vocabulary: int, seed: int) -> float:
    from vllm import SamplingParams

    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(load.longest // 2, load.longest, (load.requests,), generator=generator).tolist()
    prompts = [{"prompt_token_ids": torch.randint(vocabulary, (n,), generator=generator).tolist()} for n in lengths]

    def seconds(new_tokens: int) -> float:
        greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        llm.generate(prompts, greedy, use_tqdm=False)
        return time.perf_counter() - start

    prefill = seconds(1)
    if load.new_tokens == 1:
        return sum(lengths) / prefill
    return load.requests * load.new_tokens / seconds(load.new_tokens)  # the prompts are in the prefix cache now


def measure(backend: str, shape: Llama, loads: list[Load], **options: Any) -> dict[str, float]:
    os.environ.update(OFFLINE)
    from transformers import LlamaConfig
    from vllm import LLM

    from attn.integrations.vllm import register

    register()
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(**shape._asdict(), architectures=["LlamaForCausalLM"]).save_pretrained(folder)
        settings = {"dtype": "bfloat16", "load_format": "dummy", "skip_tokenizer_init": True}
        settings["max_num_seqs"] = max(load.requests for load in loads)
        settings["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        llm = LLM(folder, attention_backend=backend, **settings | options)
    rates = {}
    for number, load in enumerate(loads):
        seeds = range(number * (ROUNDS + 1), (number + 1) * (ROUNDS + 1))
        _, *warm = (tokens_a_second(llm, load, shape.vocab_size, seed) for seed in seeds)
        rates[str(load)] = statistics.median(warm)
    return rates


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.in_vllm", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/vllm.json"), help="(default: %(default)s)")
    out = parser.parse_args(argv).out
    if not torch.cuda.is_available():
        parser.error("needs a GPU, and PyTorch finds none")
    rates = {}
    for title, backend in BACKENDS.items():
        with ProcessPoolExecutor(1, SPAWN) as pool:
            rates[title] = pool.submit(measure, backend, SHAPE, LOADS).result()
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(rates, indent=1))
    ours, theirs = rates.values()
    rows = [[load, f"{ours[load]:.0f}", f"{theirs[load]:.0f}", f"{ours[load] / theirs[load]:.2f}"] for load in ours]
    print(markdown([["Tokens a second", *BACKENDS, "Ratio"], *rows]))


if __name__ == "__main__":
    main(sys.argv[1:])
