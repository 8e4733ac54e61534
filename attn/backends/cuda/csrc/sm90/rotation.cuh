// From rows of Q or K to their codes, as attn/core/blockscaled.py describes them.
//
// Hadamard's matrix acts on each bit of a feature's number by itself. One small product on the tensor cores takes the
// four bits that involve other lanes, and sums and differences within a thread take the rest.
#pragma once
#include "common/accumulator.cuh"

constexpr Dtype SCORE_CODES = INTEGER_SCORES ? INT8 : E4M3;

// q.k = scale * (the codes' product) * (the block's scale) + shift
struct alignas(8) RowTerms {
  float scale, shift;
};

// The larger magnitude, or NaN if either is.
DEV float larger(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
  return a;
}
template <int OVER_LANES> DEV float largest_of_lanes(float own) {
  UNROLL for (int gap = 1; gap < OVER_LANES; gap *= 2) own = larger(own, __shfl_xor_sync(ALL_LANES, own, gap));
  return own;
}
template <Dtype CODES> DEV float scale_for(float largest) {
  return larger(largest * (1.f / (CODES == INT8 ? LARGEST_INT8 : LARGEST_E4M3)), SMALLEST_SCALE);
}

// Rounds `number(i) * factor` to the nearest code, for four i from `first`.
template <Dtype CODES, class Number> DEV u32 four_codes(Number number, int first, float factor) {
  u32 pairs[2];
  UNROLL for (int n = 0; n < 2; n++) {
    const float low = number(first + 2 * n), high = number(first + 2 * n + 1);
    if constexpr (CODES == INT8) {
      // Adding a large number leaves only the wanted bits in the mantissa.
      const auto rounded = [&](float x) { return __float_as_uint(fmaf(x, factor, 0x1.8p23f)); };
      pairs[n] = __byte_perm(rounded(low), rounded(high), 0x40);
    } else {
      u16 pair;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high * factor), "f"(low * factor));
      pairs[n] = pair;
    }
  }
  return __byte_perm(pairs[0], pairs[1], 0x5410);
}

// A warp's 16 rows, rotated and 1 / UNIT times too large. A thread holds two rows, and 16 features out of every 64.
struct RotatedRows {
  static constexpr int OWN = HEAD_DIM / 4, WIDTH = HEAD_DIM < WIDEST_ROTATION ? HEAD_DIM : WIDEST_ROTATION;
  static constexpr float UNIT = WIDTH == 64 ? 0.125f : 0.08838834764831845f;  // WIDTH ^ -1/2
  float x[2][OWN];

  static DEV constexpr int feature(int i, int of_lane) { return i / 16 * 64 + of_lane % 4 * 16 + i % 16; }

  // `row_at(half)` is where a row starts. One that is not `present` counts as zeros.
  template <class RowAt> DEV RotatedRows(const bool (&present)[2], RowAt row_at) {
    uint4 words[2][OWN / 8] = {};
    UNROLL for (int half = 0; half < 2; half++) {
      const char* own = row_at(half) + 2 * feature(0, lane());
      UNROLL for (int i = 0; i < OWN; i += 8)
        if (present[half]) words[half][i / 8] = __ldg((const uint4*)(own + 2 * feature(i, 0)));
    }
    multiply((const u32*)words[0], (const u32*)words[1]);
    UNROLL for (int gap = 4; gap < WIDTH / 4; gap *= 2)
      UNROLL for (int half = 0; half < 2; half++)
        UNROLL for (int i = 0; i < OWN; i++)
          if (!(i & gap)) {
            const float a = x[half][i], b = x[half][i + gap];
            x[half][i] = a + b, x[half][i + gap] = a - b;
          }
  }

  // Calls `visit(half, i, the centre's feature)`.
  template <class Visit> static DEV void beside(const float* centre, Visit visit) {
    UNROLL for (int i = 0; i < OWN; i += 4) {
      const float4 four = *(const float4*)(centre + feature(i, lane()));
      UNROLL for (int n = 0; n < 8; n++) visit(n / 4, i + n % 4, ((const float*)&four)[n % 4]);
    }
  }

  DEV float own_largest(int half) const {
    float largest[2] = {};
    UNROLL for (int i = 0; i < OWN; i++) largest[i % 2] = larger(largest[i % 2], x[half][i]);
    return larger(largest[0], largest[1]);
  }

  // Calls `store(feature, sixteen codes)`.
  template <class Store> DEV void encode(int half, float factor, Store store) const {
    const auto four = [&](int i) { return four_codes<SCORE_CODES>([&](int n) { return x[half][n]; }, i, factor); };
    UNROLL for (int i = 0; i < OWN; i += 16)
      store(feature(i, lane()), uint4{four(i), four(i + 4), four(i + 8), four(i + 12)});
  }

  // As queries. Calls `store(half, feature, sixteen codes)`.
  template <class Store> DEV void quantize(const float* centre, RowTerms (&terms)[2], Store store) const {
    float shifts[2] = {};
    beside(centre, [&](int half, int i, float of_centre) { shifts[half] = fmaf(x[half][i], of_centre, shifts[half]); });
    UNROLL for (int half = 0; half < 2; half++) {
      const float scale = scale_for<SCORE_CODES>(largest_of_lanes<4>(own_largest(half)) * UNIT);
      terms[half] = {scale, row_sum(shifts[half]) * UNIT};
      encode(half, ptx::reciprocal(scale) * UNIT, [&](int first, uint4 codes) { store(half, first, codes); });
    }
  }

 private:
  static constexpr u32 SIGNS = 0x80008000, ONES = ELEMENT == BFLOAT16 ? 0x3f803f80 : 0x3c003c00;

  // Shifted left by w, it has the signs that a lane's word w is given.
  static DEV constexpr u32 signs_of(int of_lane) {
    u32 bits = 0;
    for (int i = 0; i < WIDTH / 4; i++)
      bits |= (feature(i, of_lane) * feature(i, of_lane) * SIGN_HASH >> 16 & 1) << 15 - i / 2 + i % 2 * 16;
    return bits;
  }

  // Each product takes four features from each of a row's lanes, and gives two of them back.
  DEV void multiply(const u32* upper, const u32* lower) {
    constexpr u32 OF_LANES[4] = {signs_of(0), signs_of(1), signs_of(2), signs_of(3)};
    const int own = lane() + uniform(0);  // afresh, or a caller's loop works all entries out once and spills them
    const u32 signs = own & 2 ? own & 1 ? OF_LANES[3] : OF_LANES[2] : own & 1 ? OF_LANES[1] : OF_LANES[0];
    const u32 hadamard = ONES ^ __popc(lane() & lane() / 8) % 2 * SIGNS ^ (u32)(lane() / 4) << 31;
    UNROLL for (int w = 0; w < OWN / 2; w += 2) {
      const auto entries = [&](int word) { return ptx::and_xor(signs << word % (WIDTH / 8), SIGNS, hadamard); };
      UNROLL for (int n = 0; n < 2; n++) {
        float sums[4] = {};
        ptx::warp_multiply_add<ELEMENT>(sums, {upper[w], lower[w], upper[w + 1], lower[w + 1]}, entries(w),
                                        entries(w + 1) ^ n * SIGNS);
        UNROLL for (int i = 0; i < 4; i++) x[i / 2][2 * (w + n) + i % 2] = sums[i];
      }
    }
  }
};
