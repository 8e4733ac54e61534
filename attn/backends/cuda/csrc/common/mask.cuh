// The device's side of MaskSpec: where a sequence lies, which blocks a tile visits, and which scores are hidden.
#pragma once
#include "common/block_mask.cuh"

constexpr int MAX_LENGTH = 1 << 28;

struct Range {
  int start, length;
  static DEV Range within(i64 start, i64 end, int size) {
    const int first = (int)min(max(start, 0ll), (i64)size);
    return {first, (int)min(max(end, (i64)first), (i64)size) - first};
  }
  DEV int end() const { return start + length; }
  DEV bool holds(int i) const { return (u32)(i - start) < (u32)length; }
  DEV Range meet(int from, int count) const {
    const int first = max(start, from), last = min(end(), from + count);
    return first < last ? Range{first, last - first} : Range{0, 0};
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

  // The columns that any row sees. The others may hold NaN, which a weight of 0 would not remove.
  DEV Range seen() const { return rows > 0 ? reach<1>(0, rows) : Range{0, 0}; }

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
  bool bad_tables;  // they name keys that are not there, so its rows must be NaN
};

// Tables may hold anything. Each value is clamped as it is read, so that nothing outside the tensors is touched.
struct Mask {
  const int *q_starts, *k_starts, *k_ends, *k_lengths, *offsets;  // with `k_lengths`, `k_ends` is only a limit
  int sequences, query_rows, key_capacity, left, right, bottom_right, offset, k_cumulative;
  int covered_queries, covered_keys;  // by a mask by blocks

  // Packed rows after the last sequence count as sequence n, which has no keys. When the tables are `disordered`,
  // every row is that sequence's, and NaN.
  DEV Range queries(int s, bool disordered) const {
    if constexpr (!PACKED) return {0, query_rows};
    if (disordered) return {0, s < sequences ? 0 : query_rows};
    return Range::within(q_starts[s], s < sequences ? q_starts[s + 1] : query_rows, query_rows);
  }
  DEV Sequence sequence(int s, bool disordered) const {
    Sequence found{min(s, sequences - 1), queries(s, disordered), {0, RAGGED ? 0 : key_capacity}, 0, disordered};
    if (RAGGED && s < sequences) {
      const i64 start = k_starts ? k_starts[s] : 0, given_end = k_ends ? k_ends[s] : key_capacity;
      const i64 end = k_lengths ? start + k_lengths[s] : given_end;
      const int limit = clamp(given_end, 0, key_capacity);
      found.keys = Range::within(start, end, limit);
      found.bad_tables = start < 0 || end < start || end > limit;
      if constexpr (LISTED)
        found.bad_tables |= found.queries.length > covered_queries || found.keys.length > covered_keys;
    }
    const int own = offsets ? clamp(offsets[found.index], -MAX_LENGTH, MAX_LENGTH) : 0;
    found.offset = (bottom_right ? found.keys.length - found.queries.length : 0) + offset + own;
    return found;
  }
  // So that a sequence's entries arrive while the order is being checked.
  DEV void prefetch(int s) const {
    if (!PACKED || s >= sequences) return;
    if (k_starts) ptx::prefetch_to_l1(k_starts + s);
    if (k_lengths) ptx::prefetch_to_l1(k_lengths + s);
  }
  // By the whole block: whether cumulative tables fail to cut the rows into sequences. No row can then be trusted.
  DEV bool is_disordered() const {
    if constexpr (!PACKED) return false;
    bool found = false;
#pragma unroll 1
    for (int s = threadIdx.x; s < sequences; s += THREADS) {
      const int start = q_starts[s], end = q_starts[s + 1];
      found |= (s == 0 && start != 0) | (end < start) | (end > query_rows);
      if (k_cumulative) found |= k_starts[s + 1] < k_starts[s];
    }
    return __syncthreads_or(found);
  }
  DEV Band band(const Sequence& s) const {
    return {s.queries.length, s.keys.length, s.offset - left, s.offset + right};
  }
};
