"""The variants of the forward kernel on 8-bit operands."""

import dataclasses

import torch

from attn.backends.cuda import wgmma
from attn.backends.cuda.quantize import FORMAT_CONSTANTS
from attn.backends.cuda.variants import (
    BOOKKEEPING_BYTES,
    CHUNK,
    GROUP_ROWS,
    Features,
    Variant,
    tile_bytes,
)
from attn.core.blockscaled import BLOCK
from attn.jit import compiler

WIDEST_RAW = 128  # of Q and of V. Beside wider ones, the kernel has no registers to quantize Q.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardFp8(Variant):
    FILE = "sm90/forward_fp8.cu"

    integer_scores: bool = False
    raw_queries: bool = False  # it quantizes Q itself
    out_type: torch.dtype = torch.bfloat16
    sinks: bool = False
    groups: int = 2  # of consumer warps
    ping_pong: bool = True
    block_keys: int = BLOCK
    stages: int = 4
    staging_columns: int = 0

    @property
    def block_queries(self) -> int:
        return self.groups * GROUP_ROWS

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @property
    def shared_bytes(self) -> int:
        head_words, value_dim = self.features.head_dim // 2, self.features.value_dim
        queries = 2 * (tile_bytes(self.block_queries, head_words) + 8 * self.block_queries)
        streamed = self.stages * (tile_bytes(self.block_keys, head_words) + (value_dim + 8) * self.block_keys)
        return queries + streamed + tile_bytes(self.block_queries, self.staging_columns) + BOOKKEEPING_BYTES

    @property
    def product_widths(self) -> tuple[()]:
        return ()

    def constants(self) -> dict[str, object]:
        return super().constants() | FORMAT_CONSTANTS

    def source(self) -> compiler.Source:
        plain = super().source()
        value_dim = self.features.value_dim
        widths = 8, self.block_keys, min(value_dim, self.block_keys) + 8
        return plain._replace(files={**plain.files, "wgmma_fp8.cuh": wgmma.fp8_header(widths)})


def choose(
    features: Features, integer_scores: bool, out_type: torch.dtype, sinks: bool, raw_queries: bool = False
) -> ForwardFp8:
    widest = max(features.head_dim, features.value_dim)
    return ForwardFp8(
        features=features,
        integer_scores=integer_scores,
        raw_queries=raw_queries,
        out_type=out_type,
        sinks=sinks,
        groups=3 if widest == 64 and not features.softcap else 2,
        ping_pong=widest == 128,
        stages=2 if widest > 128 else 4,
        staging_columns=0 if out_type is torch.float32 else CHUNK if widest > 128 else features.value_dim,
    )
