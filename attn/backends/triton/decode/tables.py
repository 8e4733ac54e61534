"""Launch settings for each target. Nothing is tuned in a user's process."""

from attn.backends.triton.decode.amd_tables import amd_table_for
from attn.backends.triton.decode.tuning import KB, Table, Tuning
from attn.core.target import Target

# Two programs of 192 registers leave room for the combine's to start early. Three fit with 168.
HOPPER: Table = {
    "plain": Tuning(32 * KB, 4, 3, 2, options=(("maxnreg", 192),)),
    "coded": Tuning(32 * KB, 4, 3, 2, options=(("maxnreg", 192),), least_rows=8),
    "int4": Tuning(16 * KB, 4, 3, 3, options=(("maxnreg", 168),), least_rows=8),
    "large": Tuning(36 * KB, 4, 3, 2),
    "latent": Tuning(72 * KB, 8, 3, 1),  # 4 warps would spill with pages
}

# For 100 KB of shared memory on a multiprocessor.
NVIDIA: Table = {
    "plain": Tuning(16 * KB, 4, 3, 2, least_rows=8),
    "coded": Tuning(16 * KB, 4, 3, 2, least_rows=8),
    "large": Tuning(18 * KB, 4, 3, 1),
}

# For 64 KB: any GPU without a table of its own, and the interpreter.
SMALL: Table = {
    "plain": Tuning(32 * KB, 4, 1, 2, 64),
    "coded": Tuning(16 * KB, 4, 1, 2, 64),
    "large": Tuning(18 * KB, 4, 1, 1, 64),
}

# By architecture, and failing that by platform.
TABLES = {"sm_90": HOPPER, "cuda": NVIDIA}


def table_for(target: Target) -> Table:
    if target.platform == "rocm":
        return amd_table_for(target)
    return TABLES.get(target.arch) or TABLES.get(target.platform, SMALL)
