// The running softmax of a thread's two rows.
//
// Any number near a row's maximum serves as well as the maximum itself, so only a tile's first block looks for it.
// Later blocks go straight to the exponentials, and their sum tells whether the old maximum was still good enough.
// When it was not, the block is done again the careful way. Most blocks are spared the search and the rescaling.
#pragma once
#include "tiles.cuh"

// Up to here (in powers of two) `score * scale - offset` may be one multiply-add. Past it the rounding of the
// offset would show, and the subtraction must come first.
constexpr float FUSABLE_OFFSET = 1024.f;

struct RowTotals {
  float inverse, lse, residual;
};

// With TRANSPOSED, a row is spread over every fourth lane rather than over four neighbours.
template <bool TRANSPOSED> struct RunningSoftmax {
  static constexpr float HEADROOM = 8192.f;  // for a thread's share of a block: well inside float16
  float top[2], sum[2];

  template <int N> DEV void start(const Accumulator<N>& scores) {
    UNROLL for (int half = 0; half < 2; half++) top[half] = maximum(scores, half, -INF), sum[half] = 0.f;
  }

  // `scale` takes scores to powers of two. `kept(i, p)` gives what becomes of probability i on its way to V.
  template <int N, class Kept>
  DEV void add_carefully(Accumulator<N>& scores, Packed<N>& probs, float scale, Kept kept) {
    const float base[2] = {top[0] == -INF ? 0.f : top[0], top[1] == -INF ? 0.f : top[1]};
    exponentiate(probs, sum, kept, [&](int i) { return (scores[i] - base[scores.half(i)]) * scale; });
  }

  // With BUSY, a product may still be adding to `out`.
  template <bool BUSY, int N, class Out, class Kept>
  DEV void add(Accumulator<N>& scores, Packed<N>& probs, Out& out, float scale, Kept kept) {
    float offset[2], added[2] = {0.f, 0.f};
    // An offset of -inf fails the test below, which sends huge and still empty rows the careful way.
    UNROLL for (int half = 0; half < 2; half++)
      offset[half] = fabsf(top[half] * scale) < FUSABLE_OFFSET ? top[half] * scale : -INF;
    exponentiate(probs, added, kept, [&](int i) { return scores[i] * scale - offset[scores.half(i)]; });
    if (__builtin_expect(__all_sync(ALL_LANES, added[0] + added[1] < HEADROOM), true)) {
      sum[0] += added[0], sum[1] += added[1];
      return;
    }
    float shrink[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const float higher = maximum(scores, half, top[half]);
      shrink[half] = shrinkage(top[half], higher, scale);
      top[half] = higher, sum[half] *= shrink[half];
    }
    if constexpr (BUSY) await(out);
    out.scale_rows(shrink);
    add_carefully(scores, probs, scale, kept);
  }

  // `unit` takes scores to natural units. A sink of -inf is no sink.
  DEV RowTotals finish(int half, float unit, float sink) const {
    return totals(top[half], whole_sum(half), unit, sink);
  }
  DEV float whole_sum(int half) const { return row_sum<TRANSPOSED>(sum[half]); }
  static DEV RowTotals totals(float top, float sum, float unit, float sink) {
    const float own = __fmul_rn(top, unit), peak = fmaxf(own, sink), weight = shrinkage(own, peak, LOG2_E);
    const float total = sum * weight + (sink == -INF ? 0.f : ptx::exp2((sink - peak) * LOG2_E));
    if (total == 0.f) return {0.f, -INF, 0.f};
    const float log_total = ptx::log2(total) * LN_2, lse = peak + log_total;
    return {weight * ptx::reciprocal(total), lse, (peak - lse) + log_total};
  }

  // What becomes of a weight when the top rises. Both may be -inf.
  static DEV float shrinkage(float top, float higher, float scale) {
    return top == higher ? 1.f : ptx::exp2((top - higher) * scale);
  }

  template <int N> static DEV float maximum(const Accumulator<N>& scores, int half, float floor) {
    float even = floor, odd = -INF;
    UNROLL for (int i = 2 * half; i < scores.SIZE; i += 4)
      even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
    return row_max<TRANSPOSED>(fmaxf(even, odd));
  }

 private:
  template <int N, class Kept, class Exponent>
  static DEV void exponentiate(Packed<N>& probs, float (&sum)[2], Kept kept, Exponent exponent) {
    UNROLL for (int w = 0; w < probs.SIZE; w++) {
      const float a = ptx::exp2(exponent(2 * w)), b = ptx::exp2(exponent(2 * w + 1));
      sum[w % 2] += a + b;
      probs[w] = ptx::pack(kept(2 * w, a), kept(2 * w + 1, b));
    }
  }
};
using Softmax = RunningSoftmax<false>;
