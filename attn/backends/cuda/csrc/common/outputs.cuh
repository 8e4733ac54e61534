// What a tiled forward kernel writes for a warp's 16 rows.
#pragma once
#include "common/epilogue.cuh"
#include "common/scores.cuh"

// The warp's rows start at `row` of `queries`.
DEV void store_output(const Accumulator<VALUE_DIM>& out, const float (&factor)[2], const Strided& to, const Tile& tile,
                      Range queries, int row, int head = 0) {
  const int split = SPLITS ? tile.split : 0;  // whose results lie side by side
  char* first = to.at(tile.query_head.plus(head), queries.start + row) + split * VALUE_DIM * sizeof(float);
  store_direct<OUT_TYPE>(out, factor, first, to.row_stride, queries.length - row);
}

// A number for each of a thread's two rows, into a tensor laid out as the LSE is, unless that is null.
DEV void store_by_row(float* to, float upper, float lower, const Scoring& scoring, const Mask& mask,
                      const Tile& tile, Range queries, int row, int head = 0) {
  const int half = lane() % 2, own_row = row + row_in_warp(half);
  const i64 index = scoring.flat_head(tile, head) * mask.query_rows + queries.start + own_row;
  float* own = to + (SPLITS ? index * MOST_SPLITS + tile.split : index);
  ptx::store(to && lane() % 4 < 2 && own_row < queries.length, own, half ? lower : upper);
}

// A tile's sink as `Softmax::finish` takes it. That is also the way by which bad tables make its rows NaN.
template <bool PAGED> DEV float sink_of(const float* sinks, const Tile& tile, int head = 0) {
  if ((RAGGED || PAGED) && tile.sequence.bad_tables) return NOT_A_NUMBER;
  return SINKS && (!SPLITS || tile.split == 0) ? sinks[tile.head + head] : -INF;
}
