"""The decoding kernel's variants, and the rules that choose one."""

import dataclasses
from typing import NamedTuple

import torch

from attn.backends.cuda.codings import Coding
from attn.backends.cuda.variants import BOOKKEEPING_BYTES, SHARED_LIMIT, WARP_ROWS, Features, Variant
from attn.core.arithmetic import ceil_div

PAGE_RUN = 16  # pages must be a multiple of this
BYTES_IN_FLIGHT = 128 << 10  # for each block


class Outline(NamedTuple):
    """What else of a call a variant depends on."""

    out_type: torch.dtype = torch.bfloat16
    sinks: bool = False
    paged: bool = False
    key_starts: bool = False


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
    def steps(self) -> int:
        """In a stage. Rows that are too many for one warp share a step among several."""
        return self.warps // ceil_div(self.rows, WARP_ROWS)

    @property
    def mailbox_bytes(self) -> int:
        return 2 * (self.rows * partial_row_bytes(self.features.value_dim) + 16)

    @property
    def step_bytes(self) -> int:
        features = self.features
        return self.step_keys * (self.key.row_bytes(features.head_dim) + self.value.row_bytes(features.value_dim))

    @property
    def shared_bytes(self) -> int:
        head_dim, value_dim = self.features.head_dim, self.features.value_dim
        stage_row = self.key.shared_row_bytes(head_dim) + self.value.shared_row_bytes(value_dim)
        return (
            self.steps * (self.stages * self.step_keys * stage_row + self.rows * partial_row_bytes(value_dim))
            + BOOKKEEPING_BYTES
            + 1024  # the splits in hand
        )

    @property
    def product_widths(self) -> tuple[()]:
        return ()

    def constants(self) -> dict[str, object]:
        constants = super().constants() | {"mailbox_bytes": self.mailbox_bytes}
        del constants["key"], constants["value"]
        return constants | self.key.constants("key") | self.value.constants("value")


def partial_row_bytes(value_dim: int) -> int:
    return 4 * value_dim + 16


def widths(coding: Coding) -> range:
    """A warp reads 32 bytes of each row at a time."""
    step = 256 * 32 // coding.row_bytes(256)
    return range(step, 256 + 1, step)


def _is_small(head_dim: int, value_dim: int, key: Coding, value: Coding, most_bytes: int) -> bool:
    """Whether a key and its value leave a warp registers to spare, and have at most so many bytes."""
    return max(head_dim, value_dim) <= 128 and key.row_bytes(head_dim) + value.row_bytes(value_dim) <= most_bytes


def _warps(head_dim: int, value_dim: int, key: Coding, value: Coding) -> int:
    """Codes take more arithmetic for each byte, so they get more warps where registers allow."""
    return 8 if _is_small(head_dim, value_dim, key, value, 256) else 4


def most_rows(head_dim: int, value_dim: int, key: Coding, value: Coding) -> int:
    """Only codes take more rows than a warp holds, since the wide kernel is faster on 16-bit caches."""
    coded = min(key.format.itemsize, value.format.itemsize) == 1
    return 4 * WARP_ROWS if coded and _warps(head_dim, value_dim, key, value) == 8 else WARP_ROWS


def choose(features: Features, key: Coding, value: Coding, rows: int, outline: Outline) -> Decode:
    stored = features.head_dim, features.value_dim, key, value
    variant = Decode(
        features=features,
        key=key,
        value=value,
        out_type=outline.out_type,
        sinks=outline.sinks,
        paged=outline.paged,
        unaligned=outline.paged and (outline.key_starts or features.left_bound),
        rows=max(8, 1 << (rows - 1).bit_length()),
        warps=_warps(*stored),
        step_keys=32 if (_is_small(*stored, 128) and rows <= 8) or rows > WARP_ROWS else 16,
        run=PAGE_RUN if outline.paged else 64,
    )
    return with_stages(variant)


def with_stages(variant: Decode) -> Decode:
    head_dim = variant.features.head_dim
    wanted = ceil_div(BYTES_IN_FLIGHT, variant.steps * variant.step_bytes)
    if variant.step_keys == 32:
        # Long steps need few stages, which leaves L1 the room that copies of coefficients need. But a stage has at
        # most one producer warp, and pages need all four.
        wanted = 4 if variant.paged else 3
    elif variant.key.row_bytes(head_dim) % (2 * variant.key.box_columns(head_dim)):
        wanted = 3  # rolled rows share lines with the next head, whose block more stages would leave too far behind
    deeper = (dataclasses.replace(variant, stages=stages) for stages in range(max(wanted, 3), 2, -1))
    return next((each for each in deeper if each.shared_bytes <= SHARED_LIMIT), variant)
