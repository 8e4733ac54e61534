"""`python -m benchmarks.in_vllm`: vLLM's tokens a second on attn and on its own FlashAttention backend.

Each backend has a process of its own. They start together and then take turns, so that both meet the same clocks.
Weights are random.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.table import markdown
from benchmarks.training import Llama
from benchmarks.workers import SPAWN

BACKENDS = {"attn": "CUSTOM", "FlashAttention": "FLASH_ATTN"}
SHAPE = Llama(num_hidden_layers=8, max_position_embeddings=1 << 15)
ROUNDS = 11
CACHE_BYTES = 4 << 30  # holds the largest load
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

_engine: Any = None  # of this process


def start(backend: str, shape: Llama, most_requests: int, **options: Any) -> None:
    global _engine
    os.environ.update(OFFLINE)
    from transformers import LlamaConfig
    from vllm import LLM

    from attn.integrations.vllm import register

    register()
    settings = {
        "dtype": "bfloat16",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_num_seqs": most_requests,
        # vLLM would otherwise size its cache by the free memory, which the other engine is changing.
        "kv_cache_memory_bytes": CACHE_BYTES,
        "gpu_memory_utilization": 0.1,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    }
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(**shape._asdict(), architectures=["LlamaForCausalLM"]).save_pretrained(folder)
        _engine = LLM(folder, attention_backend=backend, **settings | options).llm_engine


def tokens_a_second(load: Load) -> float:
    """A decoding load is right from its second call, when the prefix cache lets all its requests start together."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    generator, vocabulary = torch.Generator().manual_seed(0), _engine.model_config.get_vocab_size()
    lengths = torch.randint(load.longest // 2, load.longest, (load.requests,), generator=generator).tolist()
    greedy = SamplingParams(temperature=0, max_tokens=load.new_tokens, ignore_eos=True, detokenize=False)
    greedy.output_kind = RequestOutputKind.FINAL_ONLY
    if load.new_tokens == 1:
        _engine.reset_prefix_cache()
    for number, length in enumerate(lengths):
        prompt = torch.randint(vocabulary, (length,), generator=generator).tolist()
        _engine.add_request(str(number), {"prompt_token_ids": prompt}, greedy.clone())
    ends = [time.perf_counter()]
    while _engine.has_unfinished_requests():
        _engine.step()
        ends.append(time.perf_counter())
    if load.new_tokens == 1:
        return sum(lengths) / (ends[-1] - ends[0])
    steps = load.new_tokens - 1  # the first token comes from a prefill
    return load.requests * steps / (ends[-1] - ends[-1 - steps])


def take_turns(engines: list[ProcessPoolExecutor], loads: list[Load]) -> Iterator[tuple[Load, list[float]]]:
    """Each engine's median, after a round that warms up."""
    for load in loads:
        _, *rounds = ([each.submit(tokens_a_second, load).result() for each in engines] for _ in range(ROUNDS + 1))
        yield load, [statistics.median(rates) for rates in zip(*rounds, strict=True)]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.in_vllm", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/vllm.json"), help="(default: %(default)s)")
    out = parser.parse_args(argv).out
    if not torch.cuda.is_available():
        parser.error("needs a GPU, and PyTorch finds none")
    out.parent.mkdir(parents=True, exist_ok=True)
    rates, rows = {}, [["Tokens a second", *BACKENDS, "Ratio"]]
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(ProcessPoolExecutor(1, SPAWN)) for _ in BACKENDS]
        most = max(load.requests for load in LOADS)
        pairs = zip(engines, BACKENDS.values(), strict=True)
        for started in [engine.submit(start, backend, SHAPE, most) for engine, backend in pairs]:
            started.result()
        for load, (ours, theirs) in take_turns(engines, LOADS):
            rates[str(load)] = dict(zip(BACKENDS, (ours, theirs), strict=True))
            out.write_text(json.dumps(rates, indent=1))  # an interrupted run keeps what it has
            rows.append([str(load), f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"])
        print(markdown(rows))


if __name__ == "__main__":
    main(sys.argv[1:])
