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
class MmaForward(Variant):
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
    stages: int = 1  # of K and V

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
        streamed = self.stages * (tile_bytes(keys, features.head_dim) + tile_bytes(keys, features.value_dim))
        bias = tile_bytes(self.block_queries, keys) if features.bias is Bias.TILED_BIAS else 0
        facts = features.has_key_facts * (features.bits_bytes(self.block_queries, keys) + 8 * keys + 128)
        return own + streamed + bias + facts + self.paged * 16 * keys + BOOKKEEPING_BYTES

    @property
    def registers(self) -> float:
        """An estimate, for matrices alone."""
        features, keys = self.features, self.block_keys
        own = self.strips * (features.value_dim / 2 + keys / 2 + self.held_columns / 4)
        staging = staging_registers(keys, max(features.head_dim, features.value_dim), self.threads)
        uneven = (features.head_dim * features.value_dim).bit_count() > 1  # so some threads sit a copy out
        lookups = 8 * (self.paged + self.long_sums + (uneven and features.head_dim > 128))
        work = 48 * work_on_scores(features)
        # On Turing even rows that land at once pass through registers.
        copies = staging + 20 if self.staged else (self.capability < 80) * max(staging - 8, 0)
        return own + work + copies + lookups


class MmaOutline(NamedTuple):
    """What a variant is compiled for, besides its features."""

    out_type: torch.dtype
    sinks: bool = False
    paged: bool = False
    long_sums: bool = False


@functools.cache
def choose(features: Features, capability: int, outline: MmaOutline, decoding_heads: int | None = None) -> MmaForward:
    """`decoding_heads` is the query heads for each KV head, where sequences have no more than FEW_QUERIES."""
    variants = functools.partial(fitting, features, capability, outline, decoding_heads)
    roomy = (each for each in variants() if each.registers <= register_room(capability))
    return next(roomy, None) or min(variants(), key=lambda each: each.registers)


def fitting(
    features: Features, capability: int, outline: MmaOutline, decoding_heads: int | None
) -> Iterator[MmaForward]:
    """Every variant that the card has shared memory for, the best first."""
    one_head = features.has_key_facts or features.bias is Bias.TILED_BIAS
    heads = 1 if one_head or decoding_heads is None else math.gcd(decoding_heads, 4)
    shapes = _SHAPES if decoding_heads is None else _DECODING_SHAPES
    depths = (1,) if one_head or outline.paged or capability < 80 else (2, 1)
    # Turing gains more from staging than from any shape, even where that leaves room for only 16 keys.
    stagings = [(True, (64, 32)), (True, () if one_head else (16,))] if capability < 80 else []
    ways = [
        (staged, *rest) for staged, keys in (*stagings, (False, (64, 32))) for rest in itertools.product(shapes, keys)
    ]
    first = MmaForward(features=features, capability=capability, heads=heads, **outline._asdict())
    for staged, (warps, strips, blocks), keys in ways:
        shaped = dataclasses.replace(first, warps=warps, strips=strips, resident_blocks=blocks, block_keys=keys)
        for stages, held in itertools.product(depths, held_choices(features.head_dim)):
            variant = dataclasses.replace(shaped, staged=staged, stages=stages, held_columns=held)
            if variant.shared_bytes <= shared_room(capability, blocks):
                yield variant


def with_splits(variant: MmaForward) -> MmaForward:
    return dataclasses.replace(variant, splits=True, out_type=torch.float32, combined_type=variant.out_type)
