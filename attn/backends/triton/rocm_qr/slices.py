"""Rows held as a tuple of equally wide tiles.

A tile's width must be a power of two, so a head of 96 or 192 held whole would waste a quarter of its registers and
products. Slices also pass through shared memory one at a time, which lets a head of 512 fit.
"""

import triton
import triton.language as tl

from attn.backends.triton.common.numerics import add_product, dot
from attn.backends.triton.common.rows import Rows, load_tile, store_tile


@triton.jit
def zero_slices(rows: tl.constexpr, count: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    slices: tl.tuple = ()
    for _ in tl.static_range(count):
        slices += (tl.zeros([rows, width], tl.float32),)
    return slices


@triton.jit
def load_slices(rows: Rows, first_dim: tl.tensor, count: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    slices: tl.tuple = ()
    for index in tl.static_range(count):
        slices += (load_tile(rows, tl.arange(0, width) + first_dim + index * width),)
    return slices


@triton.jit
def store_slices(rows: Rows, first_dim: tl.tensor, slices: tl.tuple, factor: tl.tensor) -> None:
    """Stores each row times its `factor`."""
    width: tl.constexpr = slices[0].shape[1]
    for index in tl.static_range(len(slices)):
        store_tile(rows, tl.arange(0, width) + first_dim + index * width, slices[index] * factor[:, None])


@triton.jit
def sliced_products(q: tl.tuple, k: tl.tuple) -> tl.tensor:
    """q @ k.T"""
    products = None
    for index in tl.static_range(len(q)):
        products = dot(q[index], tl.trans(k[index]), products, "ieee")
    return products


@triton.jit
def add_weighted(
    totals: tl.tuple, decay: tl.tensor, weights: tl.tensor, v: tl.tuple, long_sums: tl.constexpr
) -> tl.tuple:
    """totals * decay + weights @ v"""
    updated: tl.tuple = ()
    for index in tl.static_range(len(v)):
        updated += (add_product(totals[index] * decay[:, None], weights, v[index], "ieee", long_sums),)
    return updated
