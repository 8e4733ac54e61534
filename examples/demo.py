"""Trains a small byte-level GPT on packed text twice: on attn, and on PyTorch's SDPA."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from tqdm import trange

import attn
from attn.bias import BlockDiagonalCausalMask
from benchmarks.meters import peak_bytes
from examples.gpt.data import Batch, Corpus
from examples.gpt.model import Attention
from examples.gpt.text import read_text, standard_library
from examples.gpt.training import ON_CPU, ON_GPU, Recipe, Trainer

LOSS_REPORTS = 5


def packed_mask(batch: Batch) -> BlockDiagonalCausalMask:
    return BlockDiagonalCausalMask.from_seqlens(batch.lengths, device=batch.tokens.device)


def with_attn(batch: Batch) -> Attention:
    """The mask is only the sequences' lengths, and the rows are laid end to end."""
    mask = packed_mask(batch)

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        packed = (x.flatten(0, 1)[None] for x in (query, key, value))
        return attn.memory_efficient_attention(*packed, mask).view_as(query)

    return attention


def with_sdpa(batch: Batch) -> Attention:
    """The same function. SDPA needs the mask spelled out, one square for each row."""
    columns = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
    first_keys = columns - batch.positions
    mask = (columns <= columns[:, None]) & (columns >= first_keys[:, None, :, None])

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (query, key, value)), mask).transpose(1, 2)

    return attention


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float
    peak_bytes: int


def train(name: str, attention_for: Callable[[Batch], Attention], corpus: Corpus, recipe: Recipe) -> Run:
    trainer, batches = Trainer(recipe, attention_for), corpus.batches(recipe.rows, recipe.device)
    losses, seconds = [], []
    progress = trange(recipe.steps, desc=name, unit="step", mininterval=0.1 if sys.stderr.isatty() else 5)
    for _ in progress:
        batch, start = next(batches), time.perf_counter()
        losses.append(trainer.step(batch))
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return Run(losses, statistics.median(seconds), peak_bytes(lambda: trainer.step(batch), recipe.device))


def print_backends(corpus: Corpus, recipe: Recipe) -> None:
    shape = (1, recipe.rows * recipe.context, recipe.heads, recipe.head_dim)
    like = torch.empty(shape, dtype=recipe.dtype, device=recipe.device, requires_grad=True)
    choice = attn.explain(like, like, like, packed_mask(next(corpus.batches(recipe.rows, recipe.device))))
    print(f"Backends: {choice.forward} forward, {choice.backward} backward", flush=True)


def print_comparison(runs: dict[str, Run], steps: int) -> None:
    def show(title: str, cell: Callable[[Run], str]) -> None:
        print(f"{title:<30}" + "".join(f"{cell(run):>10}" for run in runs.values()))

    print(f"\n{'':<30}" + "".join(f"{name:>10}" for name in runs))
    stride = -(-steps // LOSS_REPORTS)
    for start in range(0, steps, stride):
        span = slice(start, min(start + stride, steps))
        show(f"loss, steps {start + 1}-{span.stop}", lambda run, span=span: f"{statistics.fmean(run.losses[span]):.4f}")
    show("median step (ms)", lambda run: f"{run.step_seconds * 1e3:.1f}")
    show("peak memory of a step (MiB)", lambda run: f"{run.peak_bytes / 2**20:.1f}")


def main(argv: list[str] | None = None) -> None:
    recipe = ON_GPU if torch.cuda.is_available() else ON_CPU
    if recipe.device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        recipe = ON_CPU._replace(device="cuda")
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="text files or folders (default: Python's own library)")
    sizes = {"steps": "of training", "rows": "in a batch", "context": "bytes in a row"}
    for name, meaning in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=getattr(recipe, name), help=f"{meaning} (%(default)s)")
    arguments = parser.parse_intermixed_args(argv)
    recipe = recipe._replace(**{name: getattr(arguments, name) for name in sizes})
    try:
        for name in sizes:
            if getattr(recipe, name) < 1:
                raise ValueError(f"--{name} must be at least 1, not {getattr(recipe, name)}")
        text = read_text(arguments.paths or standard_library())
        corpus = Corpus(text.documents, recipe.context)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    device = torch.cuda.get_device_name() if recipe.device == "cuda" else "the CPU"
    print(f"Text:     {text.summary}")
    print(f"Model:    {recipe.layers} layers, {recipe.heads} heads of {recipe.head_dim}, {recipe.dtype} on {device}")
    print(f"Batches:  {recipe.steps} of {recipe.rows} x {recipe.context} bytes")
    print_backends(corpus, recipe)
    runs = {name: train(name, each, corpus, recipe) for name, each in (("attn", with_attn), ("SDPA", with_sdpa))}
    print_comparison(runs, recipe.steps)


if __name__ == "__main__":
    main()
