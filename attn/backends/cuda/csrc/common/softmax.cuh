// The online softmax of a thread's two rows.
//
// Any number near a row's maximum keeps the exponentials in range. But only under the true maximum is the largest
// probability exactly 1, and spared the rounding to 16 bits; that shows where one key holds much of a row's weight.
// So a block is exponentiated against the old maximum, with no search of the row and no rescaling, unless it holds such
// a key. One softmax below finds that out afterwards, and the other beforehand.
#pragma once
#include "common/accumulator.cuh"

// Up to here (in powers of two) `score * scale - offset` may be one multiply-add. Past it the rounding of the
// offset would show, and the subtraction must come first.
constexpr float FUSABLE_OFFSET = 1024.f;

struct RowTotals {
  float inverse, lse, residual;
};

// What the sums of P V so far must be multiplied by, because the maximum rose.
struct Rescale {
  bool needed;
  float factor[2];
};

// With TRANSPOSED, a row is spread over every fourth lane rather than over four neighbours.
// Throughout, `scale` takes scores to powers of two, and `kept(i, p)` is what becomes of probability i on its way to V.
template <bool TRANSPOSED> struct OnlineSoftmax {
  float max[2], sum[2];

  // Takes the maximum up to `highest`.
  DEV Rescale raise(const float (&highest)[2], float scale) {
    Rescale rescale{true};
    UNROLL for (int half = 0; half < 2; half++) {
      rescale.factor[half] = shrinkage(max[half], highest[half], scale);
      max[half] = highest[half], sum[half] *= rescale.factor[half];
    }
    return rescale;
  }

  // For steps so short that comparing each score costs nothing. Leaves the probabilities in `scores`.
  template <int N> DEV Rescale add_few(Accumulator<N>& scores, float scale) {
    bool rose = false;
    UNROLL for (int i = 0; i < scores.SIZE; i++) rose |= scores[i] > max[scores.half(i)];
    Rescale rescale{false};
    if (__any_sync(ALL_LANES, rose)) rescale = raise({maximum(scores, 0, max[0]), maximum(scores, 1, max[1])}, scale);
    UNROLL for (int i = 0; i < scores.SIZE; i++) {
      scores[i] = ptx::exp2((scores[i] - origin(scores.half(i))) * scale);
      sum[scores.half(i)] += scores[i];
    }
    return rescale;
  }

  // `unit` takes scores to natural units. A sink of -inf is no sink, and one of NaN makes the row NaN.
  DEV RowTotals finish(int half, float unit, float sink) const {
    return totals(max[half], whole_sum(half), unit, sink);
  }
  DEV float whole_sum(int half) const { return row_sum<TRANSPOSED>(sum[half]); }
  static DEV RowTotals totals(float max, float sum, float unit, float sink) {
    const float own = __fmul_rn(max, unit), peak = fmaxf(own, sink), weight = shrinkage(own, peak, LOG2_E);
    const float total = sum * weight + (sink == -INF ? 0.f : ptx::exp2((sink - peak) * LOG2_E));
    if (total == 0.f) return {0.f, -INF, 0.f};
    const float log_total = ptx::log2(total) * LN_2, lse = peak + log_total;
    return {weight * ptx::reciprocal(total), lse, (peak - lse) + log_total};
  }

  // What becomes of a weight when the maximum rises. Both may be -inf.
  static DEV float shrinkage(float max, float higher, float scale) {
    return max == higher ? 1.f : ptx::exp2((max - higher) * scale);
  }

  template <int N> static DEV float maximum(const Accumulator<N>& scores, int half, float floor) {
    return row_max<TRANSPOSED>(own_maximum(scores, half, floor));
  }
  template <int N> static DEV float own_maximum(const Accumulator<N>& scores, int half, float floor) {
    float even = floor, odd = -INF;
    UNROLL for (int i = 2 * half; i < scores.SIZE; i += 4)
      even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
    return fmaxf(even, odd);
  }

  // For a maximum that is not negative. Such floats are ordered like their bits, which compare three at a time.
  template <int N> static DEV float maximum_of_bits(const Accumulator<N>& scores, int half, float floor) {
    int highest[2] = {__float_as_int(floor), __float_as_int(floor)};
    UNROLL for (int i = 2 * half; i < scores.SIZE; i += 4)
      highest[i / 4 % 2] = ::max(highest[i / 4 % 2], ::max(__float_as_int(scores[i]), __float_as_int(scores[i + 1])));
    return row_max<TRANSPOSED>(__int_as_float(::max(highest[0], highest[1])));
  }

 protected:
  // What to subtract from a row's scores, avoiding -inf - -inf.
  DEV float origin(int half) const { return max[half] == -INF ? 0.f : max[half]; }

  template <int N, class Probs, class Kept>
  static DEV void exponentiate(const Accumulator<N>& scores, Probs& probs, float (&sum)[2], float scale,
                               const float (&offset)[2], Kept kept) {
    UNROLL for (int w = 0; w < probs.SIZE; w++) {
      const float a = ptx::exp2(scores[2 * w] * scale - offset[w % 2]);
      const float b = ptx::exp2(scores[2 * w + 1] * scale - offset[w % 2]);
      sum[w % 2] += a + b;
      probs[w] = ptx::pack(kept(2 * w, a), kept(2 * w + 1, b));
    }
  }
};
using Softmax = OnlineSoftmax<false>;

// The softmax of a tile's blocks, which guesses that the maximum still serves, and does a block again if it did not.
// Rows that keep missing are peaked, and search first for the rest of their tile.
struct SpeculativeSoftmax : Softmax {
  static constexpr float HEADROOM = 8192.f;  // for a thread's share of a block: well inside float16
  static constexpr float HEAVY = 8.f;        // a block that outweighs all before it so many times is searched
  static constexpr float DOMINANT = 0.4f;    // a key with this much of its row's weight must be the maximum
  static constexpr int MOST_MISSES = 20;     // lanes that have met such a key: five rows' worth
  static constexpr int UNFUSABLE = 1 << 30;

  int misses;  // with UNFUSABLE while the maximum is no use for guessing; one register is all there is to spare

  template <int N> DEV void start(const Accumulator<N>& scores) {
    UNROLL for (int half = 0; half < 2; half++) max[half] = maximum(scores, half, -INF), sum[half] = 0.f;
    misses = 0;
  }

  // A block whose maximum has been taken in.
  template <int N, class Probs, class Kept>
  DEV void add_exactly(Accumulator<N>& scores, Probs& probs, float scale, Kept kept) {
    float offset[2] = {max[0] * scale, max[1] * scale};
    const bool fusable = __all_sync(ALL_LANES, fmaxf(fabsf(offset[0]), fabsf(offset[1])) < FUSABLE_OFFSET);
    if (__builtin_expect(!fusable, false)) {  // huge rows, and those that have seen no key yet
      UNROLL for (int i = 0; i < scores.SIZE; i++) scores[i] -= origin(scores.half(i));
      offset[0] = offset[1] = 0.f;
    }
    misses = fusable ? misses & ~UNFUSABLE : misses | UNFUSABLE;
    exponentiate(scores, probs, sum, scale, offset, kept);
  }

  // Any later block. The `first_keys` of a sequence are where trained models keep their attention sinks.
  template <int N, class Probs, class Kept>
  DEV Rescale add(Accumulator<N>& scores, Probs& probs, float scale, Kept kept, bool first_keys) {
    const bool guessing = misses < MOST_MISSES && !first_keys;
    float added[2] = {0.f, 0.f};
    if (guessing) {
      exponentiate(scores, probs, added, scale, {max[0] * scale, max[1] * scale}, kept);
      const bool light = added[0] < 1.f + HEAVY * sum[0] && added[1] < 1.f + HEAVY * sum[1];
      if (__builtin_expect(__all_sync(ALL_LANES, light && added[0] + added[1] < HEADROOM), true)) return accept(added);
    }
    float highest[2];
    if (__all_sync(ALL_LANES, fminf(max[0], max[1]) >= 0.f))
      UNROLL for (int half = 0; half < 2; half++) highest[half] = maximum_of_bits(scores, half, max[half]);
    else
      UNROLL for (int half = 0; half < 2; half++) highest[half] = maximum(scores, half, max[half]);
    if (guessing) {
      bool diffuse = true;
      UNROLL for (int half = 0; half < 2; half++) {
        const float largest = ptx::exp2((highest[half] - max[half]) * scale), total = row_sum(sum[half] + added[half]);
        diffuse &= highest[half] == max[half] || largest < DOMINANT * total;
      }
      const u32 missed = __ballot_sync(ALL_LANES, !(diffuse && added[0] + added[1] < HEADROOM));
      if (missed == 0) return accept(added);
      misses += __popc(missed);
    }
    const bool rose = __any_sync(ALL_LANES, highest[0] > max[0] || highest[1] > max[1]);
    Rescale rescale = raise(highest, scale);
    rescale.needed = rose;
    add_exactly(scores, probs, scale, kept);
    return rescale;
  }

 private:
  DEV Rescale accept(const float (&added)[2]) {
    sum[0] += added[0], sum[1] += added[1];
    return {false};
  }
};

// The softmax of a tile's blocks, which first checks that the maximum still serves. That costs a comparison for each
// score. But scores need not outlive their probabilities, and no branch parts the exponentials from P V.
struct CheckedSoftmax : Softmax {
  static constexpr float LIGHT = 0.5f;      // of a thread's sum so far, and so at most a third of the row's weight
  static constexpr float HEADROOM = 256.f;  // for one probability: well inside float16

  DEV void clear() { max[0] = max[1] = -INF, sum[0] = sum[1] = 0.f; }

  // For this thread's scores. Unless it does for the whole warp's, `search` must come before `add`.
  template <int N> DEV bool serves(const Accumulator<N>& scores, float scale) const {
    bool found = true;
    UNROLL for (int half = 0; half < 2; half++) {
      const float largest = ptx::exp2((own_maximum(scores, half, max[half]) - max[half]) * scale);
      found &= is_fusable(half, scale) & largest <= fminf(fmaxf(LIGHT * sum[half], 1.f), HEADROOM);
    }
    return found;
  }

  template <int N> DEV Rescale search(Accumulator<N>& scores, float scale) {
    const Rescale rescale = raise({maximum(scores, 0, max[0]), maximum(scores, 1, max[1])}, scale);
    // Huge rows, and those that have seen no key yet.
    if (__builtin_expect(!__all_sync(ALL_LANES, is_fusable(0, scale) && is_fusable(1, scale)), false))
      UNROLL for (int i = 0; i < scores.SIZE; i++)
        scores[i] -= is_fusable(scores.half(i), scale) ? 0.f : origin(scores.half(i));
    return rescale;
  }

  template <int N, class Probs, class Kept>
  DEV void add(const Accumulator<N>& scores, Probs& probs, float scale, Kept kept) {
    const auto offset = [&](int half) { return is_fusable(half, scale) ? max[half] * scale : 0.f; };
    exponentiate(scores, probs, sum, scale, {offset(0), offset(1)}, kept);
  }

 private:
  DEV bool is_fusable(int half, float scale) const { return fabsf(max[half] * scale) < FUSABLE_OFFSET; }
};

// Tensor cores truncate each addition to an accumulator, so a sum of many more than LONG_SUM terms drifts toward zero.
// Such a sum is set aside now and then, in local memory, and the accumulator starts again.
template <int N> struct SetAside {
  volatile float sums[N / 2], max[2];

  DEV void take(const Accumulator<N>& from, const Softmax& softmax) {
    UNROLL for (int i = 0; i < from.SIZE; i++) sums[i] = from[i];
    max[0] = softmax.max[0], max[1] = softmax.max[1];
  }
  DEV void add_to(Accumulator<N>& to, const Softmax& softmax, float scale) const {
    const float factor[2] = {Softmax::shrinkage(max[0], softmax.max[0], scale),
                             Softmax::shrinkage(max[1], softmax.max[1], scale)};
    UNROLL for (int i = 0; i < to.SIZE; i++) to[i] += sums[i] * factor[to.half(i)];
  }
};
