// Attention over some of a unit's keys, and how such results are combined: first a block's warps', then workers'.
#pragma once
#include "common/softmax.cuh"

struct alignas(16) PartialRow {
  float weighted[VALUE_DIM];
  float max, sum;  // as in Softmax
};

// A thread's four features of a row.
struct Partial {
  float4 weighted = {};
  float max = -INF, sum = 0.f;

  static DEV Partial of(const PartialRow& row, int feature) {
    return {(const float4&)row.weighted[feature], row.max, row.sum};
  }
  DEV void store(PartialRow& row, int feature) const {
    (float4&)row.weighted[feature] = weighted;
    if (feature == 0) row.max = max, row.sum = sum;
  }

  template <Dtype TYPE> DEV void write(char* row, int feature, float factor) const {
    const float4 four = {weighted.x * factor, weighted.y * factor, weighted.z * factor, weighted.w * factor};
    if constexpr (TYPE == FLOAT32) ((float4*)row)[feature / 4] = four;
    else ((uint2*)row)[feature / 4] = {ptx::pack<TYPE>(four.x, four.y), ptx::pack<TYPE>(four.z, four.w)};
  }

  // Combines `part(0)` to `part(count - 1)` in a fixed order, reading AT_ONCE at a time. `scale` is as in Softmax.
  template <int AT_ONCE, class Part> static DEV Partial combine(int count, float scale, Part part) {
    Partial combined;
    for (int first = 0; first < count; first += AT_ONCE) {
      Partial parts[AT_ONCE], next;
      UNROLL for (int n = 0; n < AT_ONCE; n++) if (first + n < count) parts[n] = part(first + n);
      next.max = combined.max;
      UNROLL for (int n = 0; n < AT_ONCE; n++) next.max = fmaxf(next.max, parts[n].max);
      next.add(combined, scale);
      UNROLL for (int n = 0; n < AT_ONCE; n++) next.add(parts[n], scale);
      combined = next;
    }
    return combined;
  }

 private:
  DEV void add(const Partial& other, float scale) {
    const float weight = Softmax::shrinkage(other.max, max, scale);
    weighted.x += weight * other.weighted.x, weighted.y += weight * other.weighted.y;
    weighted.z += weight * other.weighted.z, weighted.w += weight * other.weighted.w;
    sum += weight * other.sum;
  }
};

// Where a block leaves a split of a unit that was cut. The memory starts as garbage, so `ready` is raised by writing a
// random 64-bit key, which whoever combines the splits erases.
template <int ROWS> struct Mailbox {
  PartialRow rows[ROWS];
  u64 ready;
};
