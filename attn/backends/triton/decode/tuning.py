"""What a table of launch settings holds."""

from typing import Literal, NamedTuple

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
