"""Answers several prompts at once, with continuous batching over a paged KV cache."""

import argparse
import sys
import time

import torch
from transformers import LlamaForCausalLM, PreTrainedTokenizerBase

from attn.cache import OutOfPages
from examples.serving.engine import Engine
from examples.serving.model import PagedLlama, add_model_arguments, count, load

PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Explain in two sentences why the sky is blue.",
    "Give me three tips for a good night's sleep.",
    "Write a haiku about autumn.",
    "What is a cache, in computing?",
]


def encode(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    if tokenizer.chat_template is None:
        return tokenizer(prompt).input_ids
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True).input_ids


def stop_tokens(llama: LlamaForCausalLM) -> list[int]:
    stops = llama.generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else stops or []


def transformers_reply(llama: LlamaForCausalLM, prompt: list[int], new_tokens: int) -> list[int]:
    tokens = torch.tensor([prompt], device=llama.device)
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": new_tokens}
    return llama.generate(tokens, attention_mask=torch.ones_like(tokens), **greedy)[0, len(prompt) :].tolist()


def parser_of_arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.generate", description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="(default: six questions)")
    add_model_arguments(parser)
    parser.add_argument("--new-tokens", type=count, default=64, help="the longest reply (%(default)s)")
    parser.add_argument("--batch", type=count, default=4, help="requests that run at once (%(default)s)")
    parser.add_argument("--pages", type=count, default=256, help="of 16 tokens each (%(default)s)")
    for name in ("keys", "values"):
        parser.add_argument(f"--{name}", choices=["int8", "fp8_e4m3", "int4"], help=f"quantize the {name}, by token")
    parser.add_argument("--no-graphs", action="store_true", help="decode without CUDA graphs")
    parser.add_argument("--check", action="store_true", help="fail unless transformers gives the same tokens")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = parser_of_arguments()
    arguments = parser.parse_intermixed_args(argv)
    try:
        llama, tokenizer = load(arguments)
        formats = {"key_format": arguments.keys, "value_format": arguments.values}
        model = PagedLlama(llama, pages=arguments.pages, max_batch=arguments.batch, **formats)
        engine = Engine(model, graphs=not arguments.no_graphs)
        prompts = [encode(tokenizer, prompt) for prompt in arguments.prompts]
        replies, start = {}, time.perf_counter()
        for request in engine.generate(prompts, arguments.new_tokens, stop_tokens(llama)):
            replies[request.number] = request.reply
            text = tokenizer.decode(request.reply, skip_special_tokens=True)
            print(f"> {arguments.prompts[request.number]}\n{text}\n", flush=True)
    except (ValueError, OSError, OutOfPages) as error:
        parser.error(str(error))

    seconds, read, written = time.perf_counter() - start, sum(map(len, prompts)), sum(map(len, replies.values()))
    print(f"{read} prompt tokens and {written} new ones in {seconds:.1f} s on {llama.device}, start-up included")
    print("; ".join(f"{name}: {number}" for name, number in engine.tally.items()))
    if arguments.check:
        expected = [transformers_reply(llama, prompt, arguments.new_tokens) for prompt in prompts]
        if different := [number + 1 for number, reply in enumerate(expected) if replies[number] != reply]:
            sys.exit(f"The replies to prompts {different} differ from transformers'.")
        print("Every token equals transformers'.")


if __name__ == "__main__":
    main()
