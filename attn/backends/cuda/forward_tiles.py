"""The forward kernel's variants, and the rules that choose one from a problem's shape."""

import dataclasses
import functools
import math

import torch

from attn.backends.cuda.codings import Coding
from attn.backends.cuda.key_splits import Shape
from attn.backends.cuda.variants import (
    BOOKKEEPING_BYTES,
    CHUNK,
    GROUP_ROWS,
    SHARED_LIMIT,
    Bias,
    Features,
    Variant,
    tile_bytes,
)
from attn.core.arithmetic import ceil_div
from attn.core.bound import later

WIDEST = 256  # of Q and K, or of V, that one block takes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forward(Variant):
    """When `clustered`, the widths in `features` are those of one block's half."""

    FILE = "sm90/forward.cu"

    out_type: torch.dtype = torch.bfloat16
    combined_type: torch.dtype = torch.float32  # of the output, where tiles write only splits
    sinks: bool = False
    paged: bool = False
    page_run: int = 0  # rows that one load takes from a page
    codings: tuple[Coding, ...] = ()  # K's and V's, where TMA cannot bring them
    copied: bool = False  # they are gathered once, by a kernel before this one
    groups: int = 2  # of consumer warps
    block_keys: int = 128
    stages: int = 2
    staging_columns: int = 0
    long_sums: bool = False  # a row may see more than LONG_SUM keys
    overlap: bool = False  # a group's softmax runs under its own P V too
    held_columns: int = 0  # of Q, in registers

    @property
    def gathered(self) -> bool:
        return bool(self.codings) and not self.copied

    @property
    def block_queries(self) -> int:
        return self.groups * GROUP_ROWS

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @property
    def shared_bytes(self) -> int:
        head_dim, value_dim = self.features.head_dim, self.features.value_dim
        own = tile_bytes(self.block_queries, head_dim) + tile_bytes(self.block_queries, self.staging_columns)
        streamed = self.stages * (tile_bytes(self.block_keys, head_dim) + tile_bytes(self.block_keys, value_dim))
        bias = 2 * tile_bytes(self.block_queries, self.block_keys) if self.features.bias is Bias.TILED_BIAS else 0
        mailboxes = self.clustered * 4 * self.block_queries * self.block_keys
        key_terms = self.features.key_keep or self.features.bias is Bias.KEY_BIAS
        facts = 2 * (self.features.bits_bytes(self.block_queries, self.block_keys) + key_terms * 4 * self.block_keys)
        return own + streamed + bias + mailboxes + facts + BOOKKEEPING_BYTES

    @property
    def product_widths(self) -> tuple[int, int]:
        return self.block_keys, self.features.value_dim

    def constants(self) -> dict[str, object]:
        key, value = self.codings or [Coding(self.features.element)] * 2
        constants = super().constants() | {"gathered": self.gathered}
        del constants["codings"]
        return constants | key.constants("key") | value.constants("value")


def half_of(width: int) -> int:
    """Rounded up to the 16 bytes that TMA needs."""
    return ceil_div(width, 16) * 8


def choose(
    features: Features,
    groups: int,
    out_type: torch.dtype,
    sinks: bool,
    page_size: int,
    long_sums: bool,
    codings: tuple[Coding, ...] = (),
    few_keys: bool = False,
) -> Forward:
    run = 0 if codings else page_size
    clustered = features.head_dim > WIDEST
    if clustered:
        head_dim, value_dim = half_of(features.head_dim), half_of(features.value_dim)
        features = dataclasses.replace(features, head_dim=head_dim, value_dim=value_dim)
    block_keys = min(_block_keys(features), 64 if few_keys or clustered or 0 < features.sparse_grain < 128 else 128)
    variant = Forward(
        features=features,
        clustered=clustered,
        out_type=out_type,
        sinks=sinks,
        paged=page_size > 0,
        page_run=run and math.gcd(run, block_keys),
        codings=codings,
        groups=groups,
        block_keys=block_keys,
        long_sums=long_sums,
        overlap=_overlaps(features),
        held_columns=_held_columns(features, groups),
    )
    if variant.shared_bytes > SHARED_LIMIT:
        variant = dataclasses.replace(
            variant, block_keys=block_keys // 2, page_run=run and math.gcd(run, block_keys // 2)
        )
    return with_staging(variant)


def _block_keys(features: Features) -> int:
    width = max(features.head_dim, features.value_dim)
    tiled = features.bias is Bias.TILED_BIAS
    if features.gathers and features.value_dim > 128:
        return 32
    if width > 192:
        return 32 if tiled or features.gathers else 64
    return 64 if features.gathers or (width > 128 and (tiled or features.value_dim > 128)) else 128


def _is_light(features: Features) -> bool:
    """Whether the work on scores leaves registers to spare."""
    functions = features.softcap or features.score_mod is not None
    return not (features.gathers or features.dropout or functions or features.bias is Bias.TILED_BIAS)


def _held_columns(features: Features, groups: int) -> int:
    """What registers are free go to Q, which spares shared memory. At head dim 128 the overlap has them."""
    if features.alibi or not _is_light(features):
        return 0
    return 96 if min(features.head_dim, features.value_dim) > 2 * CHUNK else 16 if groups == 3 else 0


def _overlaps(features: Features) -> bool:
    """Narrow heads do better with a third group, and at 256 the products hide the softmax anyway."""
    return CHUNK < features.value_dim <= 2 * CHUNK and _is_light(dataclasses.replace(features, dropout=False))


def groups_for(features: Features, shape: Shape) -> int:
    """Narrow heads leave the tensor cores waiting on the softmax, which a third group helps to hide."""
    if max(features.head_dim, features.value_dim) > CHUNK or features.value_dim <= 8 or not _is_light(features):
        return 2
    if features.listed:  # masks' blocks line up with tiles of 128 rows
        return 2
    return later(_quicker_groups, shape)


@functools.lru_cache(maxsize=256)
def _quicker_groups(shape: Shape) -> int:
    def cost(groups: int, rate: float) -> float:
        rows = groups * GROUP_ROWS
        rounds = ceil_div(ceil_div(shape.queries, rows) * shape.heads, shape.multiprocessors)
        # Under a band the diagonal wastes more of a taller tile, and the half-empty last tile is the longest.
        waste = 2 * rows + -shape.queries % rows if shape.banded else 0
        return rounds * rows * (shape.keys + waste) / rate

    return 3 if cost(3, 1.19) < cost(2, 1.0) else 2


def with_splits(variant: Forward) -> Forward:
    return dataclasses.replace(
        variant, splits=True, out_type=torch.float32, combined_type=variant.out_type, staging_columns=0
    )


def with_staging(variant: Forward) -> Forward:
    """Gives the output as wide a way through shared memory as there is room for.

    The widest values go without: beside their accumulator, staging's addresses would spill.
    """
    if variant.out_type is not torch.float32 and variant.features.value_dim <= 3 * CHUNK:
        for columns in (ceil_div(variant.features.value_dim, CHUNK) * CHUNK, 2 * CHUNK, CHUNK):
            staged = dataclasses.replace(variant, staging_columns=columns)
            if staged.shared_bytes <= SHARED_LIMIT:
                return staged
    return variant
