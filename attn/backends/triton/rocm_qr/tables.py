"""Tile settings for each target."""

import functools

from attn.backends.triton.common.amd import Family, family_of, mfma
from attn.backends.triton.common.launch import Tiles
from attn.core.target import Target

# By the widest head that the entry serves: tiles for a plain call, and for any other.
Table = dict[int, tuple[Tiles, Tiles]]

# A wave with 32 rows reads half as much shared memory for each product as one with 16, so take that while it fits.
# fmt: off
GFX9: Table = {
    96:  (mfma(Tiles(128, 64, 4, 1), waves=2), mfma(Tiles(64, 32, 4, 1))),
    128: (mfma(Tiles(128, 32, 4, 1), waves=2), mfma(Tiles(64, 32, 4, 1))),
    256: (mfma(Tiles(64, 32, 4, 1), waves=2),  mfma(Tiles(64, 16, 4, 1))),
    512: (mfma(Tiles(64, 32, 4, 1)),           mfma(Tiles(64, 16, 4, 1, 256))),
}

GFX950: Table = GFX9 | {
    128: (mfma(Tiles(128, 64, 4, 1), rows=32, waves=2), mfma(Tiles(64, 32, 4, 1))),
}

# A lane has 256 registers, of which Q alone takes half the head dimension on gfx11, and a quarter on gfx12.
GFX11: Table = {
    512: (Tiles(128, 16, 8, 1, 128), Tiles(128, 16, 8, 1, 128)),
}

GFX12: Table = GFX11 | {
    128: (Tiles(128, 32, 8, 1), Tiles(128, 16, 8, 1)),
}

# A lane has up to 1024 registers, and a matrix instruction sums over 32 keys.
GFX125: Table = {
    256: (Tiles(64, 32, 4, 1),      Tiles(64, 32, 4, 1)),
    512: (Tiles(64, 32, 4, 1, 256), Tiles(64, 32, 4, 1, 128)),
}

# For `op="rocm_qr"` on NVIDIA, and for the interpreter.
OTHER: Table = {
    128: (Tiles(128, 64, 8, 1),     Tiles(128, 32, 8, 1)),
    256: (Tiles(64, 32, 4, 1),      Tiles(64, 32, 4, 1)),
    512: (Tiles(64, 16, 4, 1, 256), Tiles(64, 16, 4, 1, 128)),
}
# fmt: on

TABLES: dict[Family, Table] = {"gfx9": GFX9, "gfx950": GFX950, "gfx11": GFX11, "gfx12": GFX12, "gfx125": GFX125}


@functools.cache
def tiles_for(target: Target, width: int, plain: bool) -> Tiles:
    """`width` is the larger head dimension."""
    table = TABLES[family_of(target)] if target.platform == "rocm" else OTHER
    for_plain, for_others = table[min(key for key in table if key >= width)]
    return for_plain if plain else for_others
