"""The dropout rule that every backend follows, so that any forward pairs with any backward.

All arithmetic is on unsigned 32-bit words, and `head` counts query heads across groups:

    mix(x)     = x ^= x >> 16; x *= MIX_1; x ^= x >> 15; x *= MIX_2; x ^= x >> 16
    stream     = batch * heads + head
    row_key    = mix(mix(low word of seed + stream) ^ query row) | 1
    column_key = mix(mix(high word of seed + stream) + column) | 1
    kept       = row_key * column_key >= threshold << 16

This is multiply-shift hashing: the mixing is paid once a row and once a column, and each score costs one
multiplication whichever way a kernel lays out its tile.
"""

from typing import NamedTuple

from torch import Tensor

from attn.core.bound import later

MIX_1 = 0x7FEB352D
MIX_2 = 0x846CA68B
RESOLUTION = 1 << 16
# Added to a caller's seed before any backend sees it. A seed whose two words are equal, as in 0 and -1, would give
# rows and columns the same keys, and so a symmetric mask.
SEED_OFFSET = 0x1E3779B9_7F4A7C15


class Dropout(NamedTuple):
    p: float
    seed: Tensor  # one int64 on the call's device; kernels read it by pointer, so graphs replay with a new one

    @property
    def threshold(self) -> int:
        """`p` in units of 1/65536. It stays inside 16 bits: `keep_scale` is what drops everything at p = 1."""
        return later(_threshold, self.p)

    @property
    def keep_scale(self) -> float:
        return later(_keep_scale, self.p)


def _threshold(p: float) -> int:
    return min(round(p * RESOLUTION), RESOLUTION - 1)


def _keep_scale(p: float) -> float:
    return 0.0 if p == 1 else RESOLUTION / (RESOLUTION - _threshold(p))
