// How the tensor cores spread a product over the threads of a warp.
#pragma once
#include "common/ptx.cuh"

constexpr int WARP_ROWS = 16;

// A warp's 16 x COLUMNS float32 matrix. Each thread holds two rows, 8 apart, and two columns out of every 8.
template <int COLUMNS_> struct Accumulator {
  static constexpr int COLUMNS = COLUMNS_, SIZE = COLUMNS / 2;
  float x[SIZE];

  // Element i lies in the thread's row `half(i)`, and `column(i)` columns after the thread's first.
  static DEV constexpr int half(int i) { return i / 2 % 2; }
  static DEV constexpr int column(int i) { return i / 4 * 8 + i % 2; }
  DEV float& operator[](int i) { return x[i]; }
  DEV float operator[](int i) const { return x[i]; }
  DEV void scale_rows(const float (&factor)[2]) { UNROLL for (int i = 0; i < SIZE; i++) x[i] *= factor[half(i)]; }
  DEV void roll_right(int columns) {  // by a constant multiple of 8, which only renames registers
    const Accumulator before = *this;
    UNROLL for (int i = 0; i < SIZE; i++) x[(i + columns / 2) % SIZE] = before[i];
  }
  DEV void pin() { UNROLL for (int i = 0; i < SIZE; i++) ptx::pin(x[i]); }
};
DEV int row_in_warp(int half) { return lane() / 4 + 8 * half; }
DEV int first_column() { return lane() % 4 * 2; }

// An Accumulator's matrix in 16 bits: word w holds elements 2w and 2w + 1. A product takes its left operand so.
template <int COLUMNS_> struct Packed {
  static constexpr int COLUMNS = COLUMNS_, SIZE = COLUMNS / 4;
  u32 x[SIZE];

  DEV u32& operator[](int w) { return x[w]; }
  DEV u32 operator[](int w) const { return x[w]; }
  DEV float element(int i) const { return ptx::unpack(x[i / 2], i % 2); }
  DEV void pin() { UNROLL for (int w = 0; w < SIZE; w++) ptx::pin(x[w]); }

  // `row` is where this warp's 16 rows start in the tile.
  template <class Tile> DEV void load(const Tile& tile, int row) {
    UNROLL for (int c = 0; c < COLUMNS; c += 16)
      ptx::load_matrices(x + c / 4, tile.swizzled(row + lane() % 16, c + lane() / 16 * 8));
  }
  template <class Tile> DEV void load_transposed(const Tile& tile, int row) {
    UNROLL for (int c = 0; c < COLUMNS; c += 16)
      ptx::load_matrices<true>(x + c / 4, tile.swizzled(c + lane() / 16 * 8 + lane() % 8, row + (lane() & 8)));
  }
};

template <int N> DEV void operator+=(Accumulator<N>& sums, const Packed<N>& terms) {
  UNROLL for (int i = 0; i < sums.SIZE; i++) sums[i] += terms.element(i);
}

// Over the lanes that share a row: four neighbours, or every fourth lane where a product gave the matrix TRANSPOSED.
template <bool TRANSPOSED = false> DEV float row_max(float x) {
  UNROLL for (int gap = TRANSPOSED ? 4 : 1; gap < (TRANSPOSED ? 32 : 4); gap *= 2)
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, gap));
  return x;
}
template <bool TRANSPOSED = false> DEV float row_sum(float x) {
  UNROLL for (int gap = TRANSPOSED ? 4 : 1; gap < (TRANSPOSED ? 32 : 4); gap *= 2)
    x += __shfl_xor_sync(ALL_LANES, x, gap);
  return x;
}
