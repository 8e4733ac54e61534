"""The decoding kernel's variants, and the rules that choose one."""

import dataclasses
from typing import NamedTuple

import torch

from attn.backends.cuda.codings import Coding
from attn.backends.cuda.variants import BOOKKEEPING_BYTES, SHARED_LIMIT, Features, Variant
from attn.core.arithmetic import ceil_div

WIDTHS = (64, 128, 256)
MOST_ROWS = 16
PAGE_RUN = 16  # pages must be a multiple of this
BYTES_IN_FLIGHT = 128 << 10  # for each block


class Outline(NamedTuple):
    """What else of a call a variant depends on."""

    out_type: torch.dtype = torch.bfloat16
    sinks: bool = False
    paged: bool = False
    key_starts: bool = False
    long_sums: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decode(Variant):
    FILE = "sm90/decode.cu"

    key: Coding
    value: Coding
    out_type: torch.dtype = torch.bfloat16
    sinks: bool = False
    paged: bool = False
    long_sums: bool = False  # a warp may take more than LONG_SUM keys of a split
    rows: int = 8
    warps: int = 4  # that compute
    step_keys: int = 16
    stages: int = 2
    run: int = PAGE_RUN  # keys that one load takes
    unaligned: bool = False  # a sequence's first key may lie inside a page's run

    @property
    def threads(self) -> int:
        return 32 * (self.warps + 4)

    @property
    def step_bytes(self) -> int:
        features = self.features
        return self.step_keys * (self.key.row_bytes(features.head_dim) + self.value.row_bytes(features.value_dim))

    @property
    def shared_bytes(self) -> int:
        head_dim, value_dim = self.features.head_dim, self.features.value_dim
        stage_row = self.key.shared_row_bytes(head_dim) + self.value.shared_row_bytes(value_dim)
        return (
            self.warps * (self.stages * self.step_keys * stage_row + self.rows * partial_row_bytes(value_dim))
            + BOOKKEEPING_BYTES
            + 1024  # the splits in hand
        )

    @property
    def product_widths(self) -> tuple[()]:
        return ()

    def constants(self) -> dict[str, object]:
        constants = super().constants() | {"mailbox_bytes": mailbox_bytes(self.features.value_dim)}
        del constants["key"], constants["value"]
        return constants | self.key.constants("key") | self.value.constants("value")


def partial_row_bytes(value_dim: int) -> int:
    return 4 * value_dim + 16


def mailbox_bytes(value_dim: int) -> int:
    return 2 * (MOST_ROWS * partial_row_bytes(value_dim) + 16)


def choose(features: Features, key: Coding, value: Coding, rows: int, outline: Outline) -> Decode:
    """Codes take more arithmetic for each byte, so they get more warps where registers allow."""
    key_bytes = key.row_bytes(features.head_dim) + value.row_bytes(features.value_dim)
    narrow = max(features.head_dim, features.value_dim) <= 128
    variant = Decode(
        features=features,
        key=key,
        value=value,
        out_type=outline.out_type,
        sinks=outline.sinks,
        paged=outline.paged,
        long_sums=outline.long_sums,
        unaligned=outline.paged and (outline.key_starts or features.left_bound),
        rows=8 if rows <= 8 else MOST_ROWS,
        warps=8 if narrow and key_bytes <= 256 else 4,
        step_keys=32 if narrow and key_bytes <= 128 and rows <= 8 else 16,
        run=PAGE_RUN if outline.paged else 64,
    )
    return with_stages(variant)


def with_stages(variant: Decode) -> Decode:
    wanted = ceil_div(BYTES_IN_FLIGHT, variant.warps * variant.step_bytes)
    if variant.step_keys == 32:
        # Copies of coefficients pass through L1, which has only what shared memory leaves. But a stage has at most
        # one producer warp, and pages need all four.
        wanted = 4 if variant.paged else 3
    deeper = (dataclasses.replace(variant, stages=stages) for stages in range(max(wanted, 3), 2, -1))
    return next((each for each in deeper if each.shared_bytes <= SHARED_LIMIT), variant)
