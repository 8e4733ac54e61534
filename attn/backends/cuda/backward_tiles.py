"""The backward kernel's variants, and the rules that choose one."""

import dataclasses
import functools

import torch

from attn.backends.cuda.variants import (
    CHUNK,
    GROUP_ROWS,
    SHARED_LIMIT,
    Bias,
    Features,
    Variant,
    tile_bytes,
)
from attn.core.arithmetic import ceil_div


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backward(Variant):
    FILE = "sm90/backward.cu"

    out_type: torch.dtype = torch.bfloat16
    shared_keys: bool = False  # several tiles add to the same rows of dK and dV, which are float32
    dbias: bool = False
    ordered: bool = False  # tiles add to dQ one after the other
    rounds: bool = False  # and the last of them rounds the sum
    split: bool = False
    folds_lse: bool = False  # into the product before it
    folds_delta: bool = False
    block_queries: int = 64
    query_columns: int = 64  # of dQ at a time
    query_registers: int = 72
    producer_registers: int = 40
    k_stages: int = 1
    v_stages: int = 1
    q_stages: int = 2
    dout_stages: int = 2
    ds_stages: int = 2

    @property
    def block_keys(self) -> int:
        return GROUP_ROWS if self.split else 2 * GROUP_ROWS

    @property
    def tile_keys(self) -> int:
        return (1 + self.clustered) * self.block_keys

    @property
    def dq_columns(self) -> int:
        """That one block makes."""
        return ceil_div(self.features.head_dim, 32) * 16 if self.clustered else self.features.head_dim

    @property
    def summed_columns(self) -> int:
        """Of dQ's float32 sums, which lie in strips of 16."""
        return (1 + self.clustered) * ceil_div(self.dq_columns, 16) * 16

    @property
    def can_round(self) -> bool:
        """Or a wide head's dQ would spill from the registers that its owners have left."""
        return not self.split or self.query_registers >= Backward.query_registers

    @property
    def threads(self) -> int:
        return 4 * 128

    @property
    def shared_bytes(self) -> int:
        head_dim, value_dim = self.features.head_dim, self.features.value_dim
        keys, queries = self.block_keys, self.block_queries
        bias_stages = 2 if self.features.bias is Bias.TILED_BIAS else 0
        bits = 2 * self.features.bits_bytes(keys, queries)
        facts = 4 * (2 + _has_huge_terms(self.features) + self.features.dropout) + 16 * (
            self.folds_lse + self.folds_delta
        )
        facts_and_barriers = ceil_div(self.q_stages * (facts * queries + 48) + bits + 944, 1024) * 1024
        return (
            tile_bytes(self.k_stages * keys + self.q_stages * queries, head_dim)
            + tile_bytes(self.v_stages * keys + self.dout_stages * queries, value_dim)
            + tile_bytes(self.ds_stages * self.tile_keys + bias_stages * keys, queries)
            + self.clustered * tile_bytes(self.tile_keys, self.dq_columns)
            + facts_and_barriers
        )

    def constants(self) -> dict[str, object]:
        return super().constants() | {"dq_columns": self.dq_columns}

    @property
    def product_widths(self) -> tuple[int, ...]:
        dq_widths = min(self.query_columns, self.dq_columns), (self.dq_columns - 1) % self.query_columns + 1
        sums = self.features.head_dim, self.features.value_dim
        pieces = [piece for width in sums if width > 2 * CHUNK for piece in (2 * CHUNK, width - 2 * CHUNK)]
        return self.block_queries, *sums, *pieces, *dq_widths


def _has_huge_terms(features: Features) -> bool:
    return features.bias is not Bias.NO_BIAS or features.score_mod is not None


def splits(features: Features, dbias: bool) -> bool:
    """Whether dK and dV together are too much for one warpgroup's registers."""
    learns = features.score_mod is not None and features.score_mod.learned_loads > 0
    room = (
        256 if learns else 256 - 64 * (features.gathers + features.softcap + dbias)
    )  # a split would part its scores and dP
    return features.head_dim + features.value_dim > room


@functools.cache
def choose(
    features: Features,
    out_type: torch.dtype,
    shared_keys: bool,
    dbias: bool = False,
    ordered: bool = False,
    rounds: bool = False,
) -> Backward:
    functions = features.softcap or features.score_mod is not None
    plain = features.bias in (Bias.NO_BIAS, Bias.KEY_BIAS) and not (features.gathers or functions or features.dropout)
    plain = plain and not 0 < features.sparse_grain < 128
    narrow = max(features.head_dim, features.value_dim) <= CHUNK
    variant = Backward(
        features=features,
        out_type=out_type,
        shared_keys=shared_keys,
        splits=shared_keys,
        dbias=dbias,
        ordered=ordered,
        rounds=rounds,
        split=splits(features, dbias),
        block_queries=128 if narrow and plain else 64,
    )
    variant = _folding(variant, narrow)
    crowded = features.value_dim > 3 * CHUNK and features.gathers and features.softcap
    if crowded or not (variant.split or narrow):  # the owners of keys need every register that can be spared
        variant = dataclasses.replace(variant, query_registers=64, producer_registers=32)
    if not _fits(variant):
        variant = dataclasses.replace(variant, dout_stages=1)
    clustered = with_fewest_stages(dataclasses.replace(variant, clustered=True))
    variant = clustered if features.head_dim > 2 * CHUNK and variant.split and _fits(clustered) else variant
    if variant.clustered and features.packed and ordered and not rounds:  # the scheduler needs what dQ can then spare
        variant = dataclasses.replace(variant, query_registers=64, producer_registers=48)
    has_room = variant.split or features.head_dim + features.value_dim <= 3 * CHUNK
    if rounds and has_room and variant.dq_columns > CHUNK and variant.dq_columns % CHUNK:  # products of two widths
        variant = dataclasses.replace(variant, query_registers=variant.query_registers + 16)
    return with_stages(variant)


def _folding(variant: Backward, narrow: bool) -> Backward:
    """Folding the LSE lengthens the one product that a narrow head waits for, which pays only for the narrowest.

    A wide one has few registers.
    """
    features = variant.features
    raw = features.positive_scale and not (_has_huge_terms(features) or features.softcap or features.alibi)
    folding = dataclasses.replace(
        variant,
        folds_lse=raw and (not narrow or features.head_dim <= CHUNK // 2),
        folds_delta=(raw or narrow) and not features.dropout,
    )
    return folding if not variant.split and _fits(folding) else variant


def _fits(variant: Backward) -> bool:
    return variant.shared_bytes <= SHARED_LIMIT


def with_fewest_stages(variant: Backward) -> Backward:
    """A cluster finds its room in dO's pipeline, whose buffers are held most briefly."""
    fewest = {name: getattr(Backward, name) for name in vars(variant) if name.endswith("_stages")}
    variant = dataclasses.replace(variant, **fewest)
    return dataclasses.replace(variant, dout_stages=1) if variant.clustered else variant


def with_stages(variant: Backward) -> Backward:
    """Spends the shared memory that is left on more buffers, the most useful first."""
    second = ("dout_stages",) if variant.dout_stages == 1 else ()
    for pipeline in (*second, "q_stages", "k_stages", "dout_stages", "v_stages", "ds_stages"):
        deeper = dataclasses.replace(variant, **{pipeline: getattr(variant, pipeline) + 1})
        if _fits(deeper):
            variant = deeper
    return variant
