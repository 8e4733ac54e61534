"""The forward kernel's variants, and the rule that chooses one for a card."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from attn.backends.cuda.sm80.tiles import (
    BOOKKEEPING_BYTES,
    held_choices,
    register_room,
    shared_room,
    staging_registers,
    tile_bytes,
    work_on_scores,
)
from attn.backends.cuda.variants import WARP_ROWS, Bias, Features, Variant

FEW_QUERIES = WARP_ROWS
# Warps, strips and resident blocks, the best first. Two strips halve the reads of K and V from shared memory, and two
# blocks cover each other's softmax. One strip needs 8 warps, or its tiles would read more than L2 can give.
_SHAPES = ((4, 2, 2), (8, 2, 1), (8, 1, 1), (4, 1, 1))
_DECODING_SHAPES = ((4, 1, 2), (4, 1, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forward(Variant):
    FILE = "sm80/forward.cu"

    out_type: torch.dtype = torch.bfloat16
    combined_type: torch.dtype = torch.float32  # of the output, where tiles write only splits
    sinks: bool = False
    paged: bool = False
    long_sums: bool = False  # a row may see more than LONG_SUM keys
    warps: int = 4
    strips: int = 2  # of 16 queries, for each warp
    heads: int = 1  # of a tile
    block_keys: int = 64
    held_columns: int = 0  # of Q, in registers
    staged: bool = False  # on Turing, the next K or V waits in registers
    crowded: bool = False  # guessing the maximum holds scores and probabilities at once, so only the last strip does

    @property
    def block_queries(self) -> int:
        return self.warps // self.heads * self.strips * WARP_ROWS

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def shared_bytes(self) -> int:
        features, keys = self.features, self.block_keys
        own = self.warps * tile_bytes(self.strips * WARP_ROWS, features.head_dim - self.held_columns)
        streamed = tile_bytes(keys, features.head_dim) + tile_bytes(keys, features.value_dim)
        bias = tile_bytes(self.block_queries, keys) if features.bias is Bias.TILED_BIAS else 0
        facts = features.has_key_facts * (features.bits_bytes(self.block_queries, keys) + 8 * keys + 128)
        return own + streamed + bias + facts + BOOKKEEPING_BYTES

    @property
    def registers(self) -> float:
        """An estimate, for matrices alone."""
        features, keys = self.features, self.block_keys
        own = self.strips * (features.value_dim / 2 + keys / 2 + self.held_columns / 4)
        staging = staging_registers(keys, max(features.head_dim, features.value_dim), self.threads)
        lookups = 8 * (self.paged + self.long_sums)
        work = keys / 4 * (not self.crowded) + keys / 2 * work_on_scores(features)
        return own + work + self.staged * staging + lookups


class Outline(NamedTuple):
    """What a variant is compiled for, besides its features."""

    out_type: torch.dtype
    sinks: bool = False
    paged: bool = False
    long_sums: bool = False


@functools.cache
def choose(features: Features, capability: int, outline: Outline, decoding_heads: int | None = None) -> Forward:
    """`decoding_heads` is the query heads for each KV head, where sequences have no more than FEW_QUERIES."""
    return next(fitting(features, capability, outline, decoding_heads))


def fitting(features: Features, capability: int, outline: Outline, decoding_heads: int | None) -> Iterator[Forward]:
    """Every variant that the card has room for, the best first."""
    one_head = features.has_key_facts or features.bias is Bias.TILED_BIAS
    heads = 1 if one_head or decoding_heads is None else math.gcd(decoding_heads, 4)
    shapes = _SHAPES if decoding_heads is None else _DECODING_SHAPES
    stagings = (True, False) if capability < 80 else (False,)
    for (warps, strips, blocks), staged, keys in itertools.product(shapes, stagings, (64, 32)):
        tiles = {"warps": warps, "strips": strips, "resident_blocks": blocks, "staged": staged, "block_keys": keys}
        variant = Forward(features=features, capability=capability, heads=heads, **tiles, **outline._asdict())
        for crowded, held in itertools.product((False, True)[:strips], held_choices(features.head_dim)):
            variant = dataclasses.replace(variant, crowded=crowded, held_columns=held)
            if variant.registers <= register_room(capability) and variant.shared_bytes <= shared_room(capability, blocks):
                yield variant


def with_splits(variant: Forward) -> Forward:
    return dataclasses.replace(variant, splits=True, out_type=torch.float32, combined_type=variant.out_type)
