// Attention over some of a unit's keys, and how such partial results are joined: first a block's warps', then workers'.
#pragma once
#include "softmax.cuh"

struct alignas(16) PartialRow {
  float weighted[VALUE_DIM];
  float top, sum;  // as in Softmax
};

// A thread's four features of a row.
struct Partial {
  float4 weighted = {};
  float top = -INF, sum = 0.f;

  static DEV Partial of(const PartialRow& row, int feature) {
    return {(const float4&)row.weighted[feature], row.top, row.sum};
  }
  DEV void store(PartialRow& row, int feature) const {
    (float4&)row.weighted[feature] = weighted;
    if (feature == 0) row.top = top, row.sum = sum;
  }

  // Joins `part(0)` to `part(count - 1)` in a fixed order, reading AT_ONCE at a time. `scale` is as in Softmax.
  template <int AT_ONCE, class Part> static DEV Partial join(int count, float scale, Part part) {
    Partial joined;
    for (int first = 0; first < count; first += AT_ONCE) {
      Partial parts[AT_ONCE], next;
      UNROLL for (int n = 0; n < AT_ONCE; n++) if (first + n < count) parts[n] = part(first + n);
      next.top = joined.top;
      UNROLL for (int n = 0; n < AT_ONCE; n++) next.top = fmaxf(next.top, parts[n].top);
      next.add(joined, scale);
      UNROLL for (int n = 0; n < AT_ONCE; n++) next.add(parts[n], scale);
      joined = next;
    }
    return joined;
  }

 private:
  DEV void add(const Partial& other, float scale) {
    const float weight = Softmax::shrinkage(other.top, top, scale);
    weighted.x += weight * other.weighted.x, weighted.y += weight * other.weighted.y;
    weighted.z += weight * other.weighted.z, weighted.w += weight * other.weighted.w;
    sum += weight * other.sum;
  }
};

// Where a block leaves the pieces of its share: the one that closes an earlier worker's unit, and the one left open.
// The memory starts as garbage. So `ready` is raised by writing a random 64-bit key, which its reader then erases.
template <int ROWS> struct Mailbox {
  PartialRow closing[ROWS], open[ROWS];
  u64 ready;

  DEV void post(u64 key) { ptx::store_release(&ready, key); }
  DEV void collect(u64 key) {
    while (ptx::load_acquire(&ready) != key) {}
    ready = 0;
  }
};
