"""Launch settings for AMD GPUs. With one stage, other programs are what hides a load: so, many small ones."""

from attn.backends.triton.common.amd import Family, family_of, mfma_options
from attn.backends.triton.decode.tuning import KB, Table, Tuning
from attn.core.target import Target

# Each warp computes all the scores of a 16-row tile, so such a tile gets few warps.
CDNA: Table = {
    "plain": Tuning(16 * KB, 2, 1, 4, 32, options=mfma_options()),
    "coded": Tuning(8 * KB, 2, 1, 4, 32, options=mfma_options()),
    "large": Tuning(16 * KB, 4, 1, 1, 32, options=mfma_options()),
}

# A lane has 256 registers.
RDNA: Table = {
    "plain": Tuning(16 * KB, 4, 1, 4, 32, 4096),
    "coded": Tuning(8 * KB, 4, 1, 4, 32, 4096),
    "large": Tuning(8 * KB, 4, 1, 2, 16, 4096),
}

# A matrix instruction sums over 32 keys, so even a step over the widest head takes that many.
GFX125: Table = {
    "plain": Tuning(32 * KB, 4, 1, 2, 32),
    "coded": Tuning(32 * KB, 4, 1, 2, 32),
    "large": Tuning(72 * KB, 4, 1, 1, 32),
}

TABLES: dict[Family, Table] = {"gfx9": CDNA, "gfx950": CDNA, "gfx11": RDNA, "gfx12": RDNA, "gfx125": GFX125}


def amd_table_for(target: Target) -> Table:
    return TABLES[family_of(target)]
