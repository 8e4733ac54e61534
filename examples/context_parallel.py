"""Trains the demo's GPT with each batch spread over all processes, then again on one, and prints both loss curves.

torchrun --standalone --nproc-per-node 2 -m examples.context_parallel
"""

import argparse
import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from attn.distributed import context_parallel_attention, shard_sequence
from examples.demo import packed_mask, with_attn
from examples.gpt.data import Batch, Corpus
from examples.gpt.model import Attention
from examples.gpt.text import read_text, standard_library
from examples.gpt.training import ON_CPU, ON_GPU, Recipe, Trainer

LOSS_REPORTS = 10


def with_context_parallelism(strategy: str, batch: Batch) -> Attention:
    """`batch.lengths` still describes the whole batch, and so does the mask."""
    return partial(context_parallel_attention, attn_bias=packed_mask(batch), strategy=strategy)


class ShardedTrainer(Trainer):
    """Every rank has the whole model, and a shard of the batch's rows laid end to end."""

    def differentiate(self, batch: Batch, weight: float = 1.0) -> Tensor:
        shard = Batch(*(shard_sequence(tensor.view(1, -1)) for tensor in batch[:3]), batch.lengths)
        loss = super().differentiate(shard, weight * shard.tokens.numel() / batch.tokens.numel())
        for tensor in (loss, *(parameter.grad for parameter in self.model.parameters())):
            dist.all_reduce(tensor)
        return loss


def losses_of(trainer: Trainer, corpus: Corpus) -> list[float]:
    recipe = trainer.recipe
    batches = corpus.batches(recipe.rows, recipe.device)
    return [trainer.step(next(batches)) for _ in range(recipe.steps)]


def print_curves(sharded: list[float], alone: list[float], title: str) -> None:
    print(f"{'step':>5}{title:>20}{'one process':>14}")
    for step in reversed(range(len(alone), 0, -max(1, len(alone) // LOSS_REPORTS))):
        print(f"{step:>5}{sharded[step - 1]:>20.5f}{alone[step - 1]:>14.5f}")
    print(f"Largest difference: {max(abs(a - b) for a, b in zip(sharded, alone, strict=True)):.1e}")


def parse(recipe: Recipe) -> tuple[Recipe, str, Corpus]:
    parser = argparse.ArgumentParser(prog="torchrun -m examples.context_parallel", description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="text files or folders (default: Python's own library)")
    parser.add_argument("--strategy", choices=["ring", "ulysses"], default="ring")
    sizes = {"steps": 30, "rows": recipe.rows, "context": recipe.context, "heads": recipe.heads}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    arguments = parser.parse_intermixed_args()
    for name in sizes:
        if getattr(arguments, name) < 1:
            parser.error(f"--{name} must be at least 1, not {getattr(arguments, name)}")
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")
    try:
        corpus = Corpus(read_text(arguments.paths or standard_library()).documents, arguments.context)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return recipe._replace(**{name: getattr(arguments, name) for name in sizes}), arguments.strategy, corpus


def main() -> None:
    gpu_for_each = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    recipe, strategy, corpus = parse(ON_GPU if gpu_for_each else ON_CPU)
    if gpu_for_each:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpu_for_each else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    sharded = losses_of(ShardedTrainer(recipe, partial(with_context_parallelism, strategy)), corpus)
    dist.destroy_process_group()
    if rank == 0:
        print_curves(sharded, losses_of(Trainer(recipe, with_attn), corpus), f"{strategy}, {ranks} ranks")


if __name__ == "__main__":
    main()
