"""Measures what each KV cache format costs in perplexity."""

import argparse
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import LlamaForCausalLM

from attn.cache import Quantization
from examples.gpt.text import read_text
from examples.serving.model import PagedLlama, add_model_arguments, count, load

Formats = tuple[Quantization | None, Quantization | None]

INT8, FP8, INT4 = Quantization("int8"), Quantization("fp8_e4m3"), Quantization("int4", groups=4)
FORMATS: dict[str, Formats] = {
    "unquantized": (None, None),
    "int8+fp8-layer": (Quantization("int8", per="layer"), Quantization("fp8_e4m3", per="layer")),
    "int8+fp8-head": (Quantization("int8", per="head"), Quantization("fp8_e4m3", per="head")),
    "int8+fp8-token": (INT8, FP8),
    "int8-layer": (Quantization("int8", per="layer"),) * 2,
    "int8-token": (INT8, INT8),
    "fp8-layer": (Quantization("fp8_e4m3", per="layer"),) * 2,
    "fp8-token": (FP8, FP8),
    "int8+int4": (INT8, INT4),
    "int4": (INT4, INT4),
}


class Result(NamedTuple):
    name: str
    perplexity: float
    bits: float  # for each stored number, scales included


def predict(model: PagedLlama, window: Tensor) -> tuple[int, Tensor]:
    """Returns the window's sequence and its mean loss. Each token reads the others, and itself, from the cache."""
    sequence = model.cache.allocate()
    logits = model.logits(window, model.cache.reserve({sequence: len(window)}), slice(-1))
    return sequence, torch.nn.functional.cross_entropy(logits.float(), window[1:])


def measure(llama: LlamaForCausalLM, windows: Tensor, formats: Mapping[str, Formats]) -> Iterator[Result]:
    """The first of `windows`, [windows, tokens], calibrates the fixed scales, and the others are scored."""
    pages = math.ceil(windows.shape[1] / 16)
    plain = PagedLlama(llama, pages=pages, page_size=16)
    sample, _ = predict(plain, windows[0])
    numbers = plain.cache.nbytes // llama.dtype.itemsize
    for name, (keys, values) in formats.items():
        model = PagedLlama(llama, pages=pages, page_size=16, key_format=keys, value_format=values)
        for layer in range(model.cache.layers):
            model.cache.calibrate(layer, *plain.cache.gather(layer, sample))
        losses = []
        for window in windows[1:]:
            sequence, loss = predict(model, window)
            model.cache.free(sequence)
            losses.append(loss)
        yield Result(name, torch.stack(losses).mean().exp().item(), 8 * model.cache.nbytes / numbers)


def spread_windows(tokens: list[int], windows: int, length: int) -> Tensor:
    """Evenly spaced over the text."""
    if len(tokens) < windows * length:
        raise ValueError(f"the text has {len(tokens)} tokens, too few for {windows} windows of {length}")
    stride = len(tokens) // windows
    return torch.tensor([tokens[number * stride : number * stride + length] for number in range(windows)])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.perplexity", description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="text files or folders (default: Python's reference)")
    add_model_arguments(parser)
    parser.add_argument("--windows", type=count, default=8, help="to score; one more calibrates (%(default)s)")
    parser.add_argument("--context", type=count, default=512, help="predicted tokens in a window (%(default)s)")
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=list(FORMATS), metavar="NAME")
    arguments = parser.parse_intermixed_args(argv)
    try:
        text = "\n".join(topics.values())
        if arguments.paths:
            text = b"".join(read_text(arguments.paths).documents).decode(errors="replace")
        llama, tokenizer = load(arguments)
        tokens = tokenizer(text, verbose=False).input_ids
        windows = spread_windows(tokens, arguments.windows + 1, arguments.context + 1).to(llama.device)
        print(f"{'keys+values':<16}{'bits':>6}{'perplexity':>12}{'change':>10}", flush=True)
        baseline = None
        for result in measure(llama, windows, {name: FORMATS[name] for name in ["unquantized", *arguments.formats]}):
            baseline = baseline or result.perplexity
            change = result.perplexity / baseline - 1
            print(f"{result.name:<16}{result.bits:>6.1f}{result.perplexity:>12.3f}{change:>+10.2%}", flush=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
