"""The sizes of a run, and its training step."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import cross_entropy

from examples.gpt.data import Batch
from examples.gpt.model import GPT, Attention

WARM_UP = 0.15  # the share of the steps over which the learning rate rises


class Recipe(NamedTuple):
    device: str
    dtype: torch.dtype  # of the activations; the weights are float32
    layers: int
    heads: int
    head_dim: int
    rows: int
    context: int
    steps: int
    learning_rate: float


ON_CPU = Recipe(
    "cpu", torch.float32, layers=2, heads=2, head_dim=64, rows=4, context=512, steps=200, learning_rate=5e-3
)
ON_GPU = Recipe(
    "cuda", torch.bfloat16, layers=6, heads=6, head_dim=128, rows=4, context=4096, steps=120, learning_rate=1e-3
)


class Trainer:
    """Two trainers with one recipe start from the same weights."""

    def __init__(self, recipe: Recipe, attention_for: Callable[[Batch], Attention]) -> None:
        torch.manual_seed(0)
        self.recipe = recipe
        self.attention_for = attention_for
        with torch.device(recipe.device):
            self.model = GPT(recipe.layers, recipe.heads, recipe.head_dim)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), recipe.learning_rate, (0.9, 0.95), fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / (WARM_UP * recipe.steps), 1 - step / recipe.steps)
        )

    def step(self, batch: Batch) -> float:
        """Learns from one batch, and returns its loss in nats a byte."""
        loss = self.differentiate(batch)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        return loss.item()

    def differentiate(self, batch: Batch, weight: float = 1.0) -> torch.Tensor:
        """Leaves the gradients of `weight` times the mean loss in the model, and returns that loss."""
        device, dtype = self.recipe.device, self.recipe.dtype
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            logits = self.model(batch.tokens, batch.positions, self.attention_for(batch))
            loss = weight * cross_entropy(logits.flatten(0, 1), batch.targets.flatten())
        loss.backward()
        return loss.detach()
