// What the forward kernels share: the shape of a tile of queries, and how a warp stores its rows of one.
#pragma once
#include "common/outputs.cuh"
#include "sm90/operand.cuh"
#include "sm90/tile_queue.cuh"

constexpr int BLOCK_QUERIES = GROUPS * GROUP_ROWS, CONSUMER_WARPS = 4 * GROUPS;
constexpr bool STAGED = STAGING_COLUMNS > 0;

using StagingTile = SharedTile<WARP_ROWS, STAGED ? STAGING_COLUMNS : CHUNK>;
using Staging = Buffers<StagingTile, STAGED ? CONSUMER_WARPS : 0>;

// Through the warp's own staging tile, a tile's width at a time. TMA drops the rows past the sequence.
template <Dtype TYPE, int N, class Staging>
DEV void store_staged(const Accumulator<N>& values, const float (&factor)[2], Staging& staging,
                      const Slice& to, int row) {
  UNROLL for (int column = 0; column < N; column += Staging::COLUMNS) {
    Packed<Staging::COLUMNS> words;
    UNROLL for (int w = 0; w < words.SIZE; w++) words[w] = scaled_word<TYPE>(values, factor, column / 4 + w);
    ptx::tma_wait_until_read();
    __syncwarp();
    store_packed(words, staging, 0);
    ptx::fence_async();
    __syncwarp();
    if (ptx::elect_one()) to.store(staging, row, column);
  }
}

// The warp's rows start at `row` of `queries`, which the caller has read from the tile once for all its stores.
DEV void store_output(const Accumulator<VALUE_DIM>& out, const float (&factor)[2], StagingTile& staging,
                      const Operand& to, const Tile& tile, Range queries, int row) {
  if constexpr (STAGED) {
    store_staged<OUT_TYPE>(out, factor, staging, to.slice(tile.query_head, queries.start, queries.length), row);
  } else {
    store_output(out, factor, to.tensor, tile, queries, row);
  }
}
