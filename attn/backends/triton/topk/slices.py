"""A tile as a tuple of slices of its features, so that 576 of them need not be padded to 1024."""

# Triton accepts no annotation on a tuple that grows.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from attn.backends.triton.common.numerics import add_product
from attn.backends.triton.common.rows import Rows, load_tile, store_tile
from attn.backends.triton.topk.plan import SLICE, TopKPlan


@triton.jit
def zero_slices(rows: tl.constexpr, features: tl.constexpr) -> tl.tuple:
    slices = ()
    for first in tl.static_range(0, features, SLICE):
        slices += (tl.zeros([rows, min(SLICE, features - first)], tl.float32),)
    return slices


@triton.jit
def load_slices(rows: Rows, features: tl.constexpr) -> tl.tuple:
    slices = ()
    for first in tl.static_range(0, features, SLICE):
        slices += (load_tile(rows, tl.arange(0, min(SLICE, features - first)) + first),)
    return slices


@triton.jit
def store_slices(rows: Rows, slices: tl.tuple, factor: tl.tensor) -> None:
    for each in tl.static_range(len(slices)):
        store_tile(rows, tl.arange(0, slices[each].shape[1]) + each * SLICE, slices[each] * factor)


@triton.jit
def add_products(totals: tl.tuple, decay: tl.tensor, tile: tl.tensor, slices: tl.tuple, plan: TopKPlan) -> tl.tuple:
    """totals * decay + tile @ slices"""
    sums = ()
    for each in tl.static_range(len(totals)):
        sums += (add_product(totals[each] * decay, tile, slices[each], plan.precision, plan.long_sums),)
    return sums
