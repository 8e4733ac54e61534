// The hyperbolic tangent, for softcaps.
//
// tanh.approx is off by 2^-11, which near a cap of 50 is 2% of a probability. The closed form here is off by 2^-22, but
// absolutely, so the small arguments that a large cap makes need a polynomial.
#pragma once
#include "common/accumulator.cuh"

// Given e^2x as a power of two.
DEV float closed_tanh(float power) { return fmaf(-2.f, ptx::reciprocal(1.f + ptx::exp2(power)), 1.f); }

// For a score function, which pays for both forms at every score, and so has the shortest series.
DEV float hyperbolic_tangent(float x) {
  const float series = x - x * x * (x * (1.f / 3)), closed = closed_tanh(2 * LOG2_E * x);
  return fabsf(x) < 1.f / 16 ? series : closed;
}

// tanh(y / 4), for |y| < 2: the minimax fit, whose relative error is under 2^-20.
DEV float small_tanh_of_quarter(float y) {
  const float square = y * y;
  return __fmul_rn(y, fmaf(fmaf(fmaf(-2.7313622e-6f, square, 1.2895859e-4f), square, -5.2075251e-3f), square, 0.25f));
}

// tanh(y / 4) of a warp's whole block. Most blocks need only the polynomial, and with that range one bit tells which.
// A small score gets the same result either way, so it never depends on its neighbours, which may be hidden.
template <int N> DEV void tanh_of_quarters(Accumulator<N>& y) {
  constexpr u32 TWO_OR_MORE = 1 << 30;  // the top bit of the exponent
  u32 bits = 0;
  UNROLL for (int i = 0; i < y.SIZE; i++) bits |= __float_as_uint(y[i]);
  if (__builtin_expect(__any_sync(ALL_LANES, bits & TWO_OR_MORE), false)) {
    UNROLL for (int i = 0; i < y.SIZE; i++) {
      const float small = small_tanh_of_quarter(y[i]), closed = closed_tanh(LOG2_E / 2 * y[i]);
      y[i] = fabsf(y[i]) < 2.f ? small : closed;
    }
  } else {
    UNROLL for (int i = 0; i < y.SIZE; i++) y[i] = small_tanh_of_quarter(y[i]);
  }
}
