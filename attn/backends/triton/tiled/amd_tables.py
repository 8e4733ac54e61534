"""Tile settings for AMD GPUs: for each family, a table for plain calls and one for all others.

Every tile has one stage, and a warp for each 16 or 32 of the rows that its program owns.
"""

import functools

from attn.backends.triton.common.amd import Family, family_of, mfma
from attn.backends.triton.common.launch import Tiles
from attn.backends.triton.tiled.tables import Entry, Kernel, Table
from attn.core.target import Target


def _cdna(table: Table, waves: int = 0) -> Table:
    return {key: Entry(*(mfma(tiles, waves=waves) for tiles in entry)) for key, entry in table.items()}


# fmt: off
# These have 512 registers for each lane, or more.
ROOMY: Table = {
    (2, 128): Entry(Tiles(64, 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(32, 64, 4, 1)),
    (2, 512): Entry(Tiles(64, 32, 4, 1, 256, 64), Tiles(64, 32, 4, 1, 128, 64), Tiles(32, 64, 4, 1, 128, 64)),
    (4, 64):  Entry(Tiles(64, 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(16, 64, 4, 1)),
    (4, 512): Entry(Tiles(64, 32, 4, 1, 128, 32), Tiles(64, 32, 4, 1, 128, 32), Tiles(16, 64, 4, 1, 128, 32)),
}

# A plain call fits these in half of that, so that a SIMD runs two waves.
TWO_WAVES: Table = {
    (2, 64):  Entry(Tiles(128, 64, 4, 1), Tiles(128, 32, 4, 1), Tiles(32, 64, 4, 1)),
    (2, 128): Entry(Tiles(128, 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(16, 64, 4, 1)),
}
WHOLE_ROWS: Table = {
    (2, 256): Entry(Tiles(64, 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(16, 64, 4, 1)),
}

# 256 registers, in waves of 32 lanes. No matrix instruction takes float32.
GFX12: Table = {
    (2, 64):  Entry(Tiles(128, 32, 8, 1), Tiles(128, 32, 8, 1), Tiles(16, 128, 8, 1)),
    (2, 128): Entry(Tiles(128, 32, 8, 1), Tiles(128, 16, 8, 1), Tiles(16, 128, 8, 1, 128, 32)),
    (2, 512): Entry(Tiles(128, 16, 8, 1, 128, 32), Tiles(128, 16, 8, 1, 128, 32), Tiles(16, 128, 8, 1, 64, 32)),
    (4, 512): Entry(Tiles(32, 16, 8, 1, 64, 16), Tiles(32, 16, 8, 1, 64, 16), Tiles(16, 32, 8, 1, 64, 16)),
}

# The same, but each half of a wave holds its own copy of a product's operands.
GFX11: Table = GFX12 | {
    (2, 64):  Entry(Tiles(128, 32, 8, 1), Tiles(128, 16, 8, 1), Tiles(16, 128, 8, 1, 64, 32)),
    (2, 128): Entry(Tiles(128, 16, 8, 1), Tiles(128, 16, 8, 1, 128, 32), Tiles(16, 128, 8, 1, 64, 32)),
}
# fmt: on

CDNA = _cdna(ROOMY | WHOLE_ROWS) | _cdna(TWO_WAVES, waves=2), _cdna(ROOMY)
TABLES: dict[Family, tuple[Table, Table]] = {
    "gfx9": CDNA,
    "gfx950": CDNA,
    "gfx11": (GFX11, GFX11),
    "gfx12": (GFX12, GFX11),
    "gfx125": (ROOMY, ROOMY),
}


@functools.cache
def amd_tiles_for(kernel: Kernel, target: Target, itemsize: int, width: int, plain: bool) -> Tiles:
    """`width` is the larger head dimension."""
    for_plain, for_others = TABLES[family_of(target)]
    table = for_plain if plain else for_others
    entry = table[min(key for key in table if key >= (itemsize, width))]
    # dBias takes dQ's two products with no accumulator, so it fits wherever dQ does.
    return getattr(entry, "dq" if kernel == "dbias" else kernel)
