// From global memory to shared memory and to registers. Rows that must not be read come as zeros.
#pragma once
#include "common/mask.cuh"
#include "sm80/tiles.cuh"

// The same number, but the compiler cannot tell. Addresses that follow from it then live no longer than their tile.
DEV u32 afresh(u32 own) { return __shfl_xor_sync(ALL_LANES, own, 0); }

struct Piece {
  const char* at;  // of 16 bytes
  bool exists;
};

// A run of rows at even steps, of which those in `present` may be read.
struct Rows {
  const char* first;
  i64 stride;
  Range present;

  DEV Rows from(int row, int column = 0) const {
    return {first + row * stride + 2 * column, stride, {present.start - row, present.length}};
  }
  // A thread's `row` and `column` are fixed, and `ahead` is a constant, so that this is one addition.
  DEV Piece piece(int row, int ahead, int column) const {
    return {first + row * stride + 2 * column + ahead * stride, present.holds(row + ahead)};
  }
};
DEV Rows rows_of(const Strided& tensor, Head head, int first, Range present) {
  return {tensor.at(head, first), tensor.row_stride, present};
}

// COPIERS neighbouring threads fill a tile between `start` and `finish`, and others see it after the next barrier.
// Turing has no asynchronous copies, so there the rows wait in registers if they are STAGED, and else land at once.
template <class Tile, int COPIERS, bool STAGED = false> struct Copy {
  static constexpr int PIECES = Tile::COLUMNS / 8, STEP = COPIERS / PIECES, PASSES = ceil_div(Tile::ROWS, STEP);
  const u32 thread = afresh(threadIdx.x) % COPIERS;
  uint4 staged[PASSES] = {};

  template <class Source> DEV void start(Tile& tile, const Source& source) {
    for_each_piece(tile, [&](int pass, int row, int column, u32 to) {
      const Piece from = source.piece(row, pass * STEP, column);
      if constexpr (TURING) staged[pass] = from.exists ? __ldg((const uint4*)from.at) : uint4{};
      else ptx::copy_past_l1(to, from.at, from.exists ? 16 : 0);
    });
    if constexpr (TURING && !STAGED) land(tile);
  }
  DEV void finish(Tile& tile) const {
    if constexpr (TURING && STAGED) land(tile);
    ptx::wait_for_copies();
  }

 private:
  DEV void land(Tile& tile) const {
    for_each_piece(tile, [&](int pass, int, int, u32 to) { tile.template at<uint4>(to) = staged[pass]; });
  }
  template <class Visit> DEV void for_each_piece(const Tile& tile, Visit visit) const {
    const int row = thread / PIECES, column = thread % PIECES * 8;
    if (COPIERS % PIECES && row >= STEP) return;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const int ahead = pass * STEP;
      if (ahead + STEP > Tile::ROWS && row + ahead >= Tile::ROWS) continue;
      visit(pass, row, column, Tile::moved(tile.swizzled(row + ahead % 8, column), ahead / 8 * 8, 0));
    }
  }
};

// A bias's rows, which may end within a block. What lies past the last column in its 16 bytes is masked later.
struct BiasRows {
  Rows rows;
  int columns;

  DEV Piece piece(int row, int ahead, int column) const {
    const Piece found = rows.piece(row, ahead, column);
    return {found.at, found.exists && column < columns};
  }
};
DEV BiasRows bias_rows(const Strided& bias, Head head, const Sequence& of, int query, int key) {
  return {rows_of(bias, head, of.queries.start, {0, of.queries.length}).from(query, key), of.keys.length - key};
}

// A warp's left operand for a whole tile. Its first HELD columns stay in registers, which spares shared memory's room
// and bandwidth, and its last ones are those of `Tile`.
template <int M, int COLUMNS, int HELD, class Tile> struct Stationary {
  const Operand<true, false, Tile> rest;
  PackedRows<M, HELD ? ceil_div(HELD, 16) * 16 : 16> held;

  DEV Stationary(const Tile& tile, int first_row, const Rows& own) : rest(tile, first_row) {
    const int row = afresh(row_in_warp(0)), column = afresh(first_column());
    UNROLL for (int m = 0; m < M; m++)
      UNROLL for (int w = 0; w < HELD / 4; w++) {
        const Piece from = own.piece(row, m * WARP_ROWS + w % 2 * 8, column);
        held[m][w] = from.exists ? __ldg((const u32*)from.at + w / 2 * 4) : 0;
      }
  }
  DEV void load(Fragment& to, int row, int column) const {
    if (column < HELD) held.load(to, row, column);
    else rest.load(to, row, column - (COLUMNS - Tile::COLUMNS));
  }
};

// Starts the copy of the columns that a warp does not hold, into a tile of its own.
template <int HELD, class Tile> DEV void copy_unheld(Tile& tile, const Rows& own) {
  if constexpr (Tile::COLUMNS > 0) Copy<Tile, LANES>{}.start(tile, own.from(0, HELD));
}
