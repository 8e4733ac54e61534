// Copies by TMA between tensors and shared tiles.
#pragma once
#include "common/tensor.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tiles.cuh"
#include "sm90/timeline.cuh"

// The rows of one head of one sequence. TMA reads zeros past the last, and writes nothing there.
struct Slice {
  const ptx::TensorMap& map;
  int first_row, low, high;
  bool once = false;  // these rows are used only once, and may leave L2 first

  DEV int4 box(int row, int column) const { return {column, first_row + row, low, high}; }
  DEV Slice used_once(bool is = true) const { return {map, first_row, low, high, is}; }
  // A load whose operands differ from lane to lane takes several times as long to issue.
  DEV Slice of_lane(int n) const {
    const auto its = [&](int own) { return __shfl_sync(ALL_LANES, own, n); };
    return {map, its(first_row), its(low), its(high), once};
  }

  // Rows from `row` and columns from `column` go to the tile's rows from `to_row`: as many as the map's box has.
  template <class Tile> DEV void load(Tile& tile, u32 barrier, int row, int column = 0, int to_row = 0) const {
    UNROLL for (int c = 0; c < Tile::COLUMNS; c += CHUNK)
      ptx::tma_load(map, box(row, column + c), address(tile) + Tile::offset(to_row, c), barrier, once);
  }
  // The same for the tile's columns from `first` to `end`, in boxes of BOX columns. A box that reaches past its rows'
  // ends costs a fifth of memory's bandwidth. So rows that are not whole boxes are rolled left by what is left over:
  // the tile starts with their column ROLL, and its last box starts again from their first.
  template <int ROLL, int BOX = CHUNK, class Tile>
  DEV void load_rolled(Tile& tile, u32 barrier, int to_row, int first = 0, int end = Tile::COLUMNS) const {
    UNROLL for (int c = first; c < end; c += BOX)
      ptx::tma_load(map, box(0, (c + ROLL) % Tile::COLUMNS), address(tile) + Tile::offset(to_row, c), barrier, once);
  }
  template <class Tile> DEV void prefetch(int row, int column = 0) const {
    UNROLL for (int c = 0; c < Tile::COLUMNS; c += CHUNK) ptx::tma_prefetch(map, box(row, column + c), once);
  }
  template <class Tile> DEV void store(const Tile& tile, int row, int column) const {
    UNROLL for (int c = 0; c < Tile::COLUMNS; c += CHUNK)
      ptx::tma_store(map, box(row, column + c), address(tile) + Tile::offset(0, c), once);
    ptx::tma_commit();
  }
};

// A tensor that TMA can reach. Its map is a window of WINDOW rows, with two more dimensions that slide it by any
// multiple of 16 bytes. Sliding the window's end to a sequence's end has the hardware bound that sequence, so a
// neighbour's NaN never meets a zero probability. And one map serves every address, length, head and page.
// A slide backwards wraps around 2^64. The map itself must start at mapped memory, its `anchor`, or loads fault.
// CUDA promises neither overlapping strides nor the wrap. They hold on Hopper: check before using them elsewhere.
struct Operand {
  ptx::TensorMap map;
  Strided tensor;
  const char* anchor;

  DEV Slice slice(Head head, int start, int length) const {
    const u64 slide = tensor.data - anchor + tensor.offset(head, start + length - WINDOW);
    return {map, WINDOW - length, (int)(slide >> 4 & (1 << 30) - 1), (int)(slide >> 34)};
  }
};

// One step of a producer warp.
template <int STAGES, class Tile>
DEV void fill(Pipeline<STAGES>& pipeline, Tile* tiles, u32 step, const Slice& from, int row, int column = 0,
              Timeline* timeline = nullptr) {
  Tile& tile = tiles[pipeline.reserve(step)];
  if (timeline) timeline->mark(LOAD);
  if (ptx::elect_one()) from.load(tile, pipeline.expect(step, Tile::BYTES), row, column);
  if (timeline) timeline->mark(WAIT);
}

// TMA bounds only the end of a slice, so a tile may start with keys behind every query's window. Such a tile lands on
// a barrier of its own, and the producer zeroes those rows before it hands the tile on.
struct RowEraser {
  u64& landed;
  u32 parity = 0;

  // `load(tile, barrier)` is called by the whole warp, and must ask for the whole tile.
  template <int STAGES, class Tile, class Load>
  DEV void fill(Pipeline<STAGES>& pipeline, Tile* tiles, u32 step, int rows, Load load) {
    Tile& tile = tiles[pipeline.reserve(step)];
    const bool erases = LEFT_BOUND && rows > 0;
    const u32 barrier = erases ? address(landed) : pipeline.barrier(step);
    ptx::barrier_expect(lane() == 0, barrier, Tile::BYTES);
    load(tile, barrier);
    __syncwarp();
    if (!erases) return;
    ptx::barrier_wait(barrier, parity++ % 2);
#pragma unroll 1
    for (int byte = 16 * lane(); byte < min(rows, Tile::ROWS) * CHUNK_BYTES; byte += 16 * LANES)
      UNROLL for (int column = 0; column < Tile::COLUMNS; column += CHUNK)
        (uint4&)tile.bytes[Tile::offset(0, column) + byte] = {};
    ptx::fence_async();
    __syncwarp();
    ptx::barrier_arrive(lane() == 0, pipeline.barrier(step));
  }
};
