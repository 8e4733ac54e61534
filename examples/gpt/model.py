"""A byte-level GPT that is handed its attention function, mask included, on each call."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

VOCABULARY = 256
ROTARY_BASE = 10_000

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # Q, K, V and the result are [rows, tokens, heads, head_dim]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        width = heads * head_dim
        self.qkv = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Unflatten(-1, (3, heads, head_dim))
        )
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attention: Attention) -> Tensor:
        query, key, value = self.qkv(x).unbind(2)
        x = x + self.project(attention(rotate(query, cos, sin), rotate(key, cos, sin), value).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers: int, heads: int, head_dim: int) -> None:
        super().__init__()
        width = heads * head_dim
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(heads, head_dim) for _ in range(layers))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
        self.register_buffer("frequencies", ROTARY_BASE ** -(torch.arange(0, head_dim, 2) / head_dim))

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """The logits of each next byte. Only `attention` mixes tokens, so they may be any slice of a sequence."""
        angles = positions[..., None, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, cos, sin, attention)
        return self.predict(x)
