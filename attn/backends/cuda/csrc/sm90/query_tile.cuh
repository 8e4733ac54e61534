// What the forward kernels share: the shape of a tile of queries, and how a warp stores its rows of one.
#pragma once
#include "common/scores.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/tile_queue.cuh"

constexpr int BLOCK_QUERIES = GROUPS * GROUP_ROWS, CONSUMER_WARPS = 4 * GROUPS;
constexpr bool STAGED = STAGING_COLUMNS > 0;

using StagingTile = SharedTile<WARP_ROWS, STAGED ? STAGING_COLUMNS : CHUNK>;
using Staging = Buffers<StagingTile, STAGED ? CONSUMER_WARPS : 0>;

// The warp's rows start at `row` of `queries`, which the caller has read from the tile once for all its stores.
DEV void store_output(const Accumulator<VALUE_DIM>& out, const float (&factor)[2], StagingTile& staging,
                      const Operand& to, const Tile& tile, Range queries, int row) {
  if constexpr (STAGED) {
    store_staged<OUT_TYPE>(out, factor, staging, to.slice(tile.query_head, queries.start, queries.length), row);
  } else {
    const int split = SPLITS ? tile.split : 0;  // whose results lie side by side
    char* first = to.tensor.at(tile.query_head, queries.start + row) + split * VALUE_DIM * sizeof(float);
    store_direct<OUT_TYPE>(out, factor, first, to.tensor.row_stride, queries.length - row);
  }
}

// A number for each of a thread's two rows, into a tensor laid out as the LSE is, unless that is null.
DEV void store_by_row(float* to, float upper, float lower, const Scoring& scoring, const Mask& mask,
                      const Tile& tile, Range queries, int row) {
  const int half = lane() % 2, own_row = row + row_in_warp(half);
  const i64 index = scoring.flat_head(tile) * mask.query_rows + queries.start + own_row;
  float* own = to + (SPLITS ? index * MOST_SPLITS + tile.split : index);
  ptx::store(to && lane() % 4 < 2 && own_row < queries.length, own, half ? lower : upper);
}

// A tile's sink as `Softmax::finish` takes it. That is also the way by which bad tables make its rows NaN.
template <bool PAGED> DEV float sink_of(const float* sinks, const Tile& tile) {
  if ((RAGGED || PAGED) && tile.sequence.bad_tables) return NOT_A_NUMBER;
  return SINKS && (!SPLITS || tile.split == 0) ? sinks[tile.head] : -INF;
}
