// The tile vocabulary for mma.sync: matrices in shared memory, their fragments, and a warp's products between them.
#pragma once
#include "common/accumulator.cuh"

// ROWS x COLUMNS 16-bit elements. The same 16 bytes of eight rows must lie in different banks: rows whose length is a
// power of two are swizzled for that, and the others are an odd number of 16 bytes long.
template <int ROWS_, int COLUMNS_> struct alignas(128) SharedTile {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_;
  static constexpr bool SWIZZLED = COLUMNS >= 16 && (COLUMNS & COLUMNS - 1) == 0;
  static constexpr int ROW_BYTES = SWIZZLED || COLUMNS == 0 ? 2 * COLUMNS : (COLUMNS / 8 | 1) * 16;
  // Fragments are loaded whole, so the last of a row may run past it. No product uses that part.
  char bytes[ROWS * ROW_BYTES + (SWIZZLED && COLUMNS >= 64 ? 0 : 128)];

  // Of the 8 columns from `column`.
  DEV u32 swizzled(int row, int column) const {
    constexpr u32 PIECES = ROW_BYTES < 128 && SWIZZLED ? ROW_BYTES / 16 : 8;
    return address(*this) + (row * ROW_BYTES + (2 * column ^ (SWIZZLED ? row % 8u * PIECES / 8 * 16 : 0)));
  }
  // From one such address to another. `rows` is a multiple of 8, and `columns` has no bit in common with the first's.
  static DEV u32 moved(u32 from, int rows, int columns) {
    const int flipped = SWIZZLED ? 2 * columns % 128 : 0;
    return (from ^ flipped) + (rows * ROW_BYTES + 2 * columns - flipped);
  }
  template <class T> DEV T& at(u32 own) { return *(T*)(bytes + (own - address(*this))); }
};

// Four 8 x 8 matrices. A left operand's go first along its rows, and a right operand's first along the sum.
using Fragment = u32[4];

// One side of a product, from `first` on in the dimension that is not summed over. That is the tile's rows, unless it
// is TRANSPOSED.
template <bool LEFT, bool TRANSPOSED, class Tile> struct Operand {
  u32 own;

  DEV Operand(const Tile& tile, int first = 0) {
    const int matrix = lane() / 8, outer = first + 8 * (LEFT ? matrix % 2 : matrix / 2);
    const int inner = 8 * (LEFT ? matrix / 2 : matrix % 2), row = lane() % 8;
    own = TRANSPOSED ? tile.swizzled(inner + row, outer) : tile.swizzled(outer + row, inner);
  }
  DEV void load(Fragment& to, int outer, int inner) const {
    ptx::load_matrices<TRANSPOSED>(to, TRANSPOSED ? Tile::moved(own, inner, outer) : Tile::moved(own, outer, inner));
  }
};
template <class Tile> DEV auto by_rows(const Tile& tile) { return Operand<false, false, Tile>(tile); }
template <class Tile> DEV auto by_columns(const Tile& tile, int first = 0) {
  return Operand<false, true, Tile>(tile, first);
}

// A left operand in registers: strips of 16 rows, such as an earlier product left them.
template <int M, int COLUMNS> struct PackedRows {
  Packed<COLUMNS> strips[M];

  DEV Packed<COLUMNS>& operator[](int m) { return strips[m]; }
  DEV void load(Fragment& to, int row, int column) const {
    UNROLL for (int w = 0; w < 4; w++) to[w] = strips[row / WARP_ROWS][column / 4 + w];
  }
  template <class Tile> DEV void store(Tile& tile, int first_row) const {
    const u32 own = tile.swizzled(first_row + row_in_warp(0), 0) + 2 * first_column();
    UNROLL for (int m = 0; m < M; m++)
      UNROLL for (int w = 0; w < COLUMNS / 4; w++)
        tile.template at<u32>(Tile::moved(own, m * WARP_ROWS + w % 2 * 8, w / 2 * 8)) = strips[m][w];
  }
};

// c += a b, summed over K, for M strips of 16 rows. Each fragment of b serves them all, which is what keeps shared
// memory ahead of the tensor cores.
template <int K, int M, int N, class A, class B> DEV void multiply_add(Accumulator<N> (&c)[M], const A& a, const B& b) {
  UNROLL for (int k = 0; k < K; k += 16) {
    Fragment left[M], right;
    UNROLL for (int m = 0; m < M; m++) a.load(left[m], m * WARP_ROWS, k);
    UNROLL for (int n = 0; n < N; n += 8) {
      if (n % 16 == 0) b.load(right, n, k);
      const u32* own = right + n % 16 / 4;
      UNROLL for (int m = 0; m < M; m++) {
        float* sums = c[m].x + n / 2;
        if (TURING || k + 8 == K) ptx::warp_multiply_add<ELEMENT>(sums, left[m][0], left[m][1], own[0]);
        if (k + 8 == K) continue;
        if constexpr (TURING) ptx::warp_multiply_add<ELEMENT>(sums, left[m][2], left[m][3], own[1]);
        else ptx::warp_multiply_add<ELEMENT>(sums, left[m], own[0], own[1]);
      }
    }
  }
}

template <int M, int N> DEV void clear(Accumulator<N> (&sums)[M]) {
  UNROLL for (int m = 0; m < M; m++) sums[m] = {};
}

// c = a b
template <int K, int M, int N, class A, class B> DEV void multiply(Accumulator<N> (&c)[M], const A& a, const B& b) {
  clear(c);
  multiply_add<K>(c, a, b);
}
