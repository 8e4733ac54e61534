// The device's side of MaskSpec: where a sequence lies, which blocks a tile visits, and which scores are hidden.
#pragma once
#include "tiles.cuh"

constexpr int MAX_LENGTH = 1 << 28;

struct Range {
  int start, length;
  static DEV Range within(i64 start, i64 end, int size) {
    const int first = (int)min(max(start, 0ll), (i64)size);
    return {first, (int)min(max(end, (i64)first), (i64)size) - first};
  }
};

// Row i of a tile sees the columns from i + before to i + after that are in [0, columns).
// Rows are queries in the forward pass, and keys in the backward.
struct Band {
  int rows, columns, before, after;

  DEV Band transposed() const { return {columns, rows, -after, -before}; }

  // The columns that any of `count` rows from `row` sees, starting on a multiple of ALIGNMENT.
  template <int ALIGNMENT> DEV Range reach(int row, int count) const {
    const int first = max(row + before, 0), end = min(min(row + count, rows) + after, columns);
    const int start = first / ALIGNMENT * ALIGNMENT;
    return first < end ? Range{start, end - start} : Range{0, 0};
  }

  // The columns that all of a warp's rows from `row` see. A block inside them needs no masking.
  DEV int2 interior(int row) const { return {row + WARP_ROWS - 1 + before, min(row + after + 1, columns)}; }

  // Sets hidden scores to -inf. The warp's rows start at `row` and the block's columns at `column`.
  template <bool LEFT_EDGE, bool LAST_ROWS, int N> DEV void hide(Accumulator<N>& scores, int row, int column) const {
    int first[2], end[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const int i = row + row_in_warp(half), origin = column + first_column();
      first[half] = i + before - origin;
      end[half] = LAST_ROWS && i >= rows ? 0 : min(i + after + 1, columns) - origin;
    }
    UNROLL for (int i = 0; i < scores.SIZE; i++) {
      const int half = scores.half(i), j = scores.column(i);
      if (j >= end[half] || LEFT_EDGE && j < first[half]) scores[i] = -INF;
    }
  }
};

struct Sequence {
  int index;
  Range queries, keys;
  int offset;
};

// Tables may hold anything, so each value is clamped to the tensors as it is read.
struct Mask {
  const int *q_starts, *k_starts, *k_ends, *k_lengths, *offsets;
  int sequences, query_rows, key_capacity, left, right, bottom_right, offset;

  // Packed rows before the first sequence and after the last count as sequences -1 and n, which have no keys.
  DEV Range queries(int s) const {
    if constexpr (!PACKED) return {0, query_rows};
    return Range::within(s < 0 ? 0 : q_starts[s], s < sequences ? q_starts[s + 1] : query_rows, query_rows);
  }
  DEV Range keys(int s) const {
    if constexpr (!RAGGED) return {0, key_capacity};
    if (s < 0 || s >= sequences) return {0, 0};
    const i64 start = k_starts ? k_starts[s] : 0;
    return Range::within(start, k_ends ? k_ends[s] : k_lengths ? start + k_lengths[s] : key_capacity, key_capacity);
  }
  DEV Sequence sequence(int s) const {
    const Range q = queries(s), k = keys(s);
    const int index = clamp(s, 0, sequences - 1), own = offsets ? clamp(offsets[index], -MAX_LENGTH, MAX_LENGTH) : 0;
    return {index, q, k, (bottom_right ? k.length - q.length : 0) + offset + own};
  }
  DEV Band band(const Sequence& s) const {
    return {s.queries.length, s.keys.length, s.offset - left, s.offset + right};
  }
};
