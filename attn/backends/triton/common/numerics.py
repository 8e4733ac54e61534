"""Matrix products, conversions and functions that give the same results on a GPU and in Triton's interpreter.

The interpreter holds bfloat16 as integers: it adds and multiplies them as such, and truncates when it converts.
So kernels compute in float32 only, and pass through `widen`, `narrow` and `dot`.
"""

import math

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INFINITY = tl.constexpr(math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """total + a @ b, where `total` may be None. A float32 `a` is first rounded to the dtype of `b`."""
    return _dot(a, b, total, precision, False)


@triton.jit
def add_product(
    total: tl.tensor, a: tl.tensor, b: tl.tensor, precision: tl.constexpr, long_sum: tl.constexpr
) -> tl.tensor:
    """`dot`, for a total that a loop carries. Tensor cores truncate, so a long sum is added to outside them."""
    if long_sum:
        return tl.fma(dot(a, b, None, precision), 1.0, total)  # Triton would fold a plain addition into the product
    else:
        return dot(a, b, total, precision)


@triton.jit
def dot_rows(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """total + a @ b.T. Where `b` also enters a `dot`, this lets the two share its bfloat16 terms."""
    return _dot(a, b, total, precision, True)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr, transpose: tl.constexpr) -> tl.tensor:
    if precision == "bf16x6":
        # The six largest products of three terms each. Made here, so that a tile is split before it is transposed.
        a_terms, b_terms = _bfloat16_terms(a), _bfloat16_terms(b)
        # Tensor cores truncate their sums, so the small products go first, and `total` is added outside.
        product = tl.zeros([a.shape[0], b.shape[0] if transpose else b.shape[1]], tl.float32)
        for order in tl.static_range(2, -1, -1):
            for i in tl.static_range(order + 1):
                product = _one_product(a_terms[i], b_terms[order - i], product, "ieee", transpose)
        return product if total is None else total + product
    else:
        return _one_product(a, b, total, precision, transpose)


@triton.jit
def _one_product(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr, transpose: tl.constexpr
) -> tl.tensor:
    if a.dtype != b.dtype:
        a = narrow(a, b.dtype)
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, tl.trans(b) if transpose else b, total, input_precision=precision)


@triton.jit
def _bfloat16_terms(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three tiles, the largest first, whose sum is the float32 `x`. That of an infinity is NaN."""
    high, rest = _leading_bits(x)
    middle, rest = _leading_bits(rest)
    low, _ = _leading_bits(rest)
    return high, middle, low


@triton.jit
def _leading_bits(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`x` cut to bfloat16, and the rest. Rounding would compile to slow conversions, and could overflow."""
    bits = x.to(tl.uint32, bitcast=True)
    leading = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return leading, x - (bits & 0xFFFF0000).to(tl.float32, bitcast=True)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """For integers, which `tl.clamp` refuses."""
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The form with an exponential cancels near 0, where a large softcap puts every score: there, use the series."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    near_zero = tl.fma(series * square, x, x)
    return tl.where(square < 0.09, near_zero, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))
