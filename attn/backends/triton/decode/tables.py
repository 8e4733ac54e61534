"""Launch settings for each target. Nothing is tuned in a user's process."""

from typing import Literal, NamedTuple

from attn.core.target import Target

KB = 1024
# plain: K and V are numbers. coded: one of them is quantized. large: a tile of queries or results is over 16 x 256.
# int4: both are INT4, so that arithmetic is the limit. A table without this kind counts it as coded.
# latent: plain and large, and V is a part of K. A table without this kind counts it as large.
Kind = Literal["plain", "coded", "int4", "large", "latent"]


class Tuning(NamedTuple):
    step_bytes: int  # of K and V that a program reads in a step; this sets the keys in a tile
    warps: int
    stages: int
    # Programs launched for each multiprocessor. All must fit on it at once, by shared memory and by registers.
    resident: int
    most_keys: int = 128  # in a tile
    most_results: int = 8192  # rows of a tile times the head dimension
    options: tuple[tuple[str, int], ...] = ()  # as in `Tiles`
    least_rows: int = 16  # of a product. NVIDIA takes fewer, which saves the arithmetic on empty rows.


Table = dict[Kind, Tuning]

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
    "plain": Tuning(16 * KB, 4, 3, 2),
    "coded": Tuning(16 * KB, 4, 3, 2),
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
        from attn.backends.triton.decode.amd_tables import amd_table_for  # which imports this module

        return amd_table_for(target)
    return TABLES.get(target.arch) or TABLES.get(target.platform, SMALL)
