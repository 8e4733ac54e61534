// The float32 sums in global memory to which the backward kernel adds, one value at a time.
#pragma once
#include "common/scores.cuh"

// dQ while it is being summed. The rows of all heads run on in groups of 8, each laid out [register][row][lane of the
// row], so that one instruction of a warp adds to 128 bytes in one piece, or in two where a sequence starts mid-group.
struct QuerySums {
  float* data;
  int rows;

  DEV float* own(i64 head, int row) const {
    const u64 flat = head * rows + row;
    return data + flat / 8 * (8 * HEAD_DIM) + flat % 8 * 4 + lane() % 4;
  }
  // Of element i of an accumulator, from where its row starts.
  static DEV constexpr int offset(int i) { return (i / 4 * 2 + i % 2) * LANES; }

  // A strip from `row` and `column`, `count` of whose rows exist.
  template <int N> DEV void add(const Accumulator<N>& dq, i64 head, int row, int column, int count) const {
    UNROLL for (int half = 0; half < 2; half++) {
      if (row_in_warp(half) >= count) continue;
      float* sums = own(head, row + row_in_warp(half)) + offset(column / 2);
      UNROLL for (int i = 0; i < dq.SIZE; i++)
        if (dq.half(i) == half && (HEAD_DIM % N == 0 || column + dq.column(i) < HEAD_DIM))
          ptx::add_to(sums + offset(i), dq[i]);
    }
  }

  // For the passes over rows.
  DEV void zero(i64 head, int row) const {
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++)
      if (Accumulator<HEAD_DIM>::half(i) == 0) own(head, row)[offset(i)] = 0.f;
  }
  DEV void read(Accumulator<HEAD_DIM>& dq, i64 head, int row) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const float* sums = own(head, min(row + row_in_warp(half), rows - 1));
      UNROLL for (int i = 0; i < dq.SIZE; i++)
        if (dq.half(i) == half) dq[i] = sums[offset(i)];
    }
  }
};

// A bias's gradient is summed in the bias's own shape: a warp's 8 neighbouring keys fill a sector.
template <int N>
DEV void add_to_bias(const Strided& sums, const Accumulator<N>& gradients, const Place<true>& place) {
  const Sequence& of = place.tile.sequence;
  UNROLL for (int i = 0; i < gradients.SIZE; i++) {
    const int2 at = place.query_and_key(gradients, i);
    float* row = (float*)sums.at(place.tile.query_head.plus(place.head), of.queries.start + at.x);
    if (at.x < of.queries.length && at.y < of.keys.length) ptx::add_to(row + of.keys.start + at.y, gradients[i]);
  }
}
