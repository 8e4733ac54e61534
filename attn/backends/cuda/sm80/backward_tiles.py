"""The backward kernel's variants, and the rule that chooses one for a card."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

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
from attn.core.arithmetic import ceil_div

# Pairs, strips and queries, the best first. More keys mean fewer additions to dQ, and more queries fewer barriers.
_SHAPES = ((4, 2, 64), (4, 2, 32), (4, 1, 64), (4, 1, 32), (4, 1, 16), (2, 1, 16))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MmaBackward(Variant):
    FILE = "sm80/backward.cu"

    out_type: torch.dtype = torch.bfloat16
    shared_keys: bool = False  # several tiles add to the same rows of dK and dV, which are float32
    dbias: bool = False
    pairs: int = 4  # of warps
    strips: int = 2  # of 16 keys, for each pair
    block_queries: int = 64
    held_keys: int = 0  # columns of K, in registers as well
    held_values: int = 0  # columns of V, in registers alone
    dout_stages: int = 2
    dq_strips: int = 2  # by `dq_columns`: the part of dQ that a warp makes at a time
    dq_columns: int = 32
    staged: bool = False  # on Turing, the next Q and dO wait in registers

    @property
    def block_keys(self) -> int:
        return self.pairs * self.strips * WARP_ROWS

    @property
    def threads(self) -> int:
        return 2 * 32 * self.pairs

    @property
    def shared_bytes(self) -> int:
        features, keys, queries = self.features, self.block_keys, self.block_queries
        own = tile_bytes(keys, features.head_dim)
        own += self.pairs * tile_bytes(keys // self.pairs, features.value_dim - self.held_values)
        streamed = 2 * tile_bytes(queries, features.head_dim) + self.dout_stages * tile_bytes(
            queries, features.value_dim
        )
        scores = tile_bytes(keys, queries) + keys * queries * (8 if self._learns else 2)
        bias = tile_bytes(queries, keys) if features.bias is Bias.TILED_BIAS else 0
        facts = 2 * (16 * max(queries, 32) + 16) + features.bits_bytes(keys, queries)
        return own + streamed + scores + bias + facts + BOOKKEEPING_BYTES

    @property
    def value_registers(self) -> float:
        """An estimate for a value warp, of matrices alone."""
        features, queries = self.features, self.block_queries
        own = self.strips * (features.value_dim / 2 + queries / 2 + self.held_keys / 4)
        work = queries / 2 * (work_on_scores(features) + 1.5 * self._learns)
        return own + max(work, self._staging(features.head_dim) - self.strips * queries / 4) + self._bounds

    @property
    def key_registers(self) -> float:
        features, queries = self.features, self.block_queries
        own = self.strips * (features.head_dim / 2 + self.held_values / 4)
        work = self.strips * queries / 2 + queries / 2 * (self.dbias + 3 * self._learns)
        return own + max(work, self.dq_strips * self.dq_columns / 2 + self._staging(features.value_dim)) + self._bounds

    @property
    def _bounds(self) -> int:
        """Registers for the ends of a sequence, of a window, or of a part of a sum."""
        return 4 * (self.features.packed or self.features.left_bound or self.shared_keys)

    @property
    def _learns(self) -> bool:
        return self.features.score_mod is not None and self.features.score_mod.learned_loads > 0

    def _staging(self, columns: int) -> int:
        """Rows that land at once pass through registers too, which matters where so few threads copy them."""
        return (self.staged or self.pairs < 4) * staging_registers(self.block_queries, columns, 32 * self.pairs)

    def constants(self) -> dict[str, object]:
        return super().constants() | {"ordered": False, "rounds": False}


@functools.cache
def choose(features: Features, capability: int, dbias: bool, shared_keys: bool) -> MmaBackward | None:
    return next(fitting(features, capability, dbias, shared_keys), None)


def fitting(features: Features, capability: int, dbias: bool, shared_keys: bool) -> Iterator[MmaBackward]:
    """The variants that the card has room for, the best first."""
    stagings = (True, False) if capability < 80 else (False,)
    room = register_room(capability)
    first = MmaBackward(
        features=features, capability=capability, dbias=dbias, shared_keys=shared_keys, splits=shared_keys
    )
    shapes = _SHAPES[:-1] if features.listed else _SHAPES  # bitmaps cover 64 keys
    for (pairs, strips, queries), staged, stages in itertools.product(shapes, stagings, (2, 1)):
        if staged and pairs < 4:
            continue
        shaped = dataclasses.replace(first, pairs=pairs, strips=strips, block_queries=queries)
        variant = dataclasses.replace(shaped, staged=staged, dout_stages=stages)
        holding = (dataclasses.replace(variant, held_keys=held) for held in held_choices(features.head_dim))
        if (found := next((each for each in holding if each.value_registers <= room), None)) is None:
            continue
        for (dq_strips, dq_columns), held in itertools.product(_dq_parts(found), held_choices(features.value_dim)):
            variant = dataclasses.replace(found, dq_strips=dq_strips, dq_columns=dq_columns, held_values=held)
            if variant.key_registers <= room and variant.shared_bytes <= shared_room(capability, 1):
                yield variant


def _dq_parts(variant: MmaBackward) -> list[tuple[int, int]]:
    """Ways to cut a block of dQ, by the time that the busiest key warp takes."""
    head_dim, all_strips = variant.features.head_dim, variant.block_queries // WARP_ROWS

    def cost(part: tuple[int, int]) -> int:
        """In products, and loads of fragments, which take about as long."""
        strips, columns = part
        rounds = ceil_div(all_strips // strips * ceil_div(head_dim, columns), variant.pairs)
        return rounds * (strips * columns // 8 + strips + ceil_div(columns, 16))

    widths = {ceil_div(head_dim, 8 * count) * 8 for count in (1, 2, 4, 8, 16)}
    parts = itertools.product(range(1, min(all_strips, 2) + 1), sorted(widths))
    return sorted(((strips, columns) for strips, columns in parts if strips * columns <= 128), key=cost)
