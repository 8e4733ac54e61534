// Eight rows' queries as the right operand of a product with K's codes. A thread has some features of row `lane() / 4`.
#pragma once
#include "sm90/codes.cuh"

// INT4 keys enter that product bare:  q . (codes * scale + shift)  =  (q . codes) * scale + sum(q) * shift
constexpr bool NIBBLE_KEYS = KEY_FORMAT == INT4;
constexpr float QUERY_SUMS_UNIT = 0x1p-8f;  // keeps a sum of 256 features inside float16

template <class KStages> struct EightQueries {
  static constexpr Dtype TYPE = KStages::CODED ? FLOAT16 : ELEMENT;  // codes are cheapest to unpack to float16

  u32 pairs[KStages::OCTETS];  // in the order of K's octets
  u32 sums[2];                 // of groups `first_column()` and the next; then what rounding left of them

  DEV void load(const char* row) {
    constexpr int PLANES = KStages::PLANES;
    struct alignas(4 * PLANES) Run { u32 pairs[PLANES]; };
    UNROLL for (int n = 0; n < KStages::OCTETS; n += PLANES) {
      const Run run = ((const Run*)row)[4 * n / PLANES + lane() % 4];
      UNROLL for (int plane = 0; plane < PLANES; plane++) {
        const u32 low = run.pairs[plane / 2], high = run.pairs[(PLANES + plane) / 2];
        pairs[n + plane] = PLANES == 1 ? low : __byte_perm(low, high, plane % 2 ? UPPER_HALVES : LOWER_HALVES);
      }
    }
    if constexpr (FITTED) fit_float16();
  }

  // From a row's products to true ones.
  DEV float scale_of(int row) const { return FITTED ? __shfl_sync(ALL_LANES, scale, 4 * row) : 1.f; }

 private:
  static constexpr bool FITTED = TYPE != ELEMENT || NIBBLE_KEYS;
  float scale;

  // Takes the row to the top of float16's range. There only features far smaller than its largest are rounded.
  DEV void fit_float16() {
    float largest = 0x1p-100f;
    UNROLL for (u32 pair : pairs)
      largest = fmaxf(largest, fmaxf(fabsf(ptx::unpack(pair, 0)), fabsf(ptx::unpack(pair, 1))));
    const int exponent = (int)(__float_as_uint(row_max(largest)) >> 23) - 127 - 14;
    const float factor = __int_as_float(127 - exponent << 23);
    scale = __int_as_float(127 + exponent << 23) / (NIBBLE_KEYS ? QUERY_SUMS_UNIT : 1.f);
    if constexpr (NIBBLE_KEYS) sum_groups(factor);
    UNROLL for (int n = 0; n < KStages::OCTETS; n++) {
      const float own = NIBBLE_KEYS ? factor * (nibble_unit(0) / nibble_unit(n)) : factor;
      pairs[n] = ptx::pack<FLOAT16>(ptx::unpack(pairs[n], 0) * own, ptx::unpack(pairs[n], 1) * own);
    }
  }

  DEV void sum_groups(float factor) {
    float own[2] = {};
    UNROLL for (int group = 0; group < KEY_GROUPS; group++) {
      float sum = 0.f;
      UNROLL for (int n = 0; n < KStages::OCTETS; n++)
        if (KStages::group(n) == group) sum += ptx::unpack(pairs[n], 0) * factor + ptx::unpack(pairs[n], 1) * factor;
      sum = row_sum(sum) * QUERY_SUMS_UNIT;
      if (group / 2 == lane() % 4) own[group % 2] = sum;
    }
    sums[0] = ptx::pack<FLOAT16>(own[0], own[1]);
    sums[1] = ptx::pack<FLOAT16>(own[0] - ptx::unpack<FLOAT16>(sums[0], 0), own[1] - ptx::unpack<FLOAT16>(sums[0], 1));
  }
};
