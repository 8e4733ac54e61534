"""Tile settings for each target. Nothing is tuned in a user's process."""

import functools
from typing import Literal, NamedTuple

import torch

from attn.backends.triton.common.launch import Tiles, dot_precision
from attn.core.target import Target

Kernel = Literal["output", "dq", "dkv", "dbias", "tangent"]


class Entry(NamedTuple):
    output: Tiles
    dq: Tiles
    dkv: Tiles


# Keyed by the bytes of an element and the widest head that the entry serves.
Table = dict[tuple[int, int], Entry]

# A tile that passes through registers, as float32 does to be split, is loaded ahead only with three stages or more.
# fmt: off
HOPPER: Table = {
    (2, 64):  Entry(Tiles(128, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(64, 64, 4, 3)),
    (2, 128): Entry(Tiles(128, 128, 8, 3), Tiles(128, 64, 8, 3), Tiles(64, 128, 8, 3)),
    (2, 256): Entry(Tiles(128, 64, 8, 2), Tiles(128, 32, 8, 2), Tiles(32, 64, 8, 2)),
    (2, 512): Entry(Tiles(128, 32, 8, 2, 256), Tiles(128, 64, 8, 3, 256, 64), Tiles(128, 64, 8, 3, 256, 64)),
    (4, 64):  Entry(Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(64, 128, 8, 3)),
    (4, 512): Entry(Tiles(128, 32, 8, 2, 128, 32), Tiles(128, 32, 8, 2, 128, 32), Tiles(32, 128, 8, 2, 64, 32)),
}

# For 99 KB of shared memory.
NVIDIA: Table = {
    (2, 64):  Entry(Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    (2, 128): Entry(Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 3), Tiles(32, 64, 4, 2)),
    (2, 256): Entry(Tiles(64, 32, 4, 2), Tiles(64, 64, 4, 2, 128, 64), Tiles(32, 64, 4, 2, 128, 64)),
    (2, 512): Entry(Tiles(64, 32, 4, 2, 256, 64), Tiles(64, 64, 4, 2, 128, 64), Tiles(32, 64, 4, 2, 128, 64)),
    (4, 64):  Entry(Tiles(64, 32, 4, 2), Tiles(64, 16, 4, 2), Tiles(16, 64, 4, 2)),
    (4, 512): Entry(Tiles(64, 32, 4, 2, 128, 32), Tiles(64, 32, 4, 2, 64, 32), Tiles(16, 64, 4, 2, 64, 32)),
}

# Here the limit is tensor memory, which holds the accumulators.
BLACKWELL: Table = NVIDIA | {
    (2, 128): Entry(Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(64, 128, 8, 2)),
}

# For 64 KB: any GPU without a table of its own, and the interpreter.
SMALL: Table = {
    (2, 128): Entry(Tiles(64, 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(32, 64, 4, 1)),
    (2, 512): Entry(Tiles(64, 32, 4, 1, 128, 128), Tiles(64, 32, 4, 1, 128, 128), Tiles(32, 64, 4, 1, 128, 128)),
    (4, 64):  Entry(Tiles(64, 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(32, 64, 4, 1)),
    (4, 512): Entry(Tiles(64, 32, 4, 1, 128, 64), Tiles(64, 32, 4, 1, 128, 64), Tiles(32, 64, 4, 1, 128, 64)),
}

# Forward mode holds two tiles of queries, and loads four at each step.
HOPPER_TANGENT = {
    (2, 64):  Tiles(128, 64, 8, 3),
    (2, 128): Tiles(128, 32, 8, 4),  # with two stages, loads would overlap only the last product
    (2, 512): Tiles(128, 32, 8, 2, 256, 64),
    (4, 512): Tiles(128, 32, 8, 2, 64, 32),
}
SMALL_TANGENT = {
    (2, 64):  Tiles(64, 32, 4, 2),
    (2, 128): Tiles(64, 32, 4, 1),
    (2, 512): Tiles(64, 32, 4, 1, 128, 64),
    (4, 512): Tiles(64, 32, 4, 1, 64, 32),
}
# fmt: on

# By architecture, and failing that by platform.
TABLES = {"sm_90": HOPPER, "sm_100": BLACKWELL, "sm_103": BLACKWELL, "cuda": NVIDIA}


@functools.cache
def tiles_for(kernel: Kernel, target: Target, itemsize: int, width: int, dense_bytes: int) -> Tiles:
    """`width` is the larger head dimension, and `dense_bytes` what a bias and a boolean mask hold for one score."""
    if kernel == "dbias":
        room = 128 if target.arch == "sm_90" else 64  # for three stages, in the bytes of a row
        ahead = target.is_gpu and itemsize * width <= room and dense_bytes <= 4
        return Tiles(64, 64, 4, 3 if ahead else 1, block_sum=0 if itemsize * width <= 256 else 128 // itemsize)
    if kernel == "tangent":
        column = HOPPER_TANGENT if target.arch == "sm_90" else SMALL_TANGENT
        dense_bytes *= 2  # a bias may have a tangent
    else:
        table = TABLES.get(target.arch) or TABLES.get(target.platform, SMALL)
        column = {key: getattr(entry, kernel) for key, entry in table.items()}
    tiles = column[min(key for key in column if key >= (itemsize, width))]
    return _with_room_for_bias(tiles, kernel, dense_bytes) if dense_bytes and tiles.stages > 1 else tiles


def no_larger_than(tiles: Tiles, kernel: Kernel, queries: int, keys: int) -> Tiles:
    """Cuts to 64 each side that is longer than is useful. Four warps hold 64 of the rows that a program owns."""
    cut = tiles._replace(
        block_m=64 if tiles.block_m > max(queries, 64) else tiles.block_m,
        block_n=64 if tiles.block_n > max(keys, 64) else tiles.block_n,
    )
    fewer_rows = cut.block_n < tiles.block_n if kernel == "dkv" else cut.block_m < tiles.block_m
    return cut._replace(warps=4) if fewer_rows else cut


def precision_for(dtype: torch.dtype, target: Target, width: int) -> str:
    """Hopper's tensor cores transpose bfloat16 and not TF32, so one split of a whole tile serves both its products."""
    precision = dot_precision(dtype, target)
    return "bf16x6" if precision == "tf32x3" and target.arch == "sm_90" and width <= 64 else precision


def _with_room_for_bias(tiles: Tiles, kernel: Kernel, dense_bytes: int) -> Tiles:
    """Each stage of the pipeline now holds a tile of the bias too, so take shorter steps, and fewer at once."""
    stages = tiles.stages if dense_bytes <= 2 else 2 if dense_bytes <= 5 else 1
    if kernel == "dkv":
        return tiles._replace(block_m=max(16, tiles.block_m // 2), stages=stages)
    return tiles._replace(block_n=max(16, tiles.block_n // 2), stages=stages)
