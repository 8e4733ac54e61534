// The tile vocabulary: where a matrix lives in shared memory or in registers, and the products between them.
#pragma once
#include "common/accumulator.cuh"
#include "sm90/ptx.cuh"
#include "wgmma.cuh"

constexpr int GROUP_ROWS = 64;                // of a warpgroup's product
constexpr int CHUNK = 64, CHUNK_BYTES = 128;  // columns of one swizzled row
constexpr int WIDEST_PRODUCT = THREADS > 384 ? 192 : 256;

// ROWS x COLUMNS 16-bit elements, cut into chunks of 64 columns whose rows are swizzled as TMA and wgmma expect.
template <int ROWS_, int COLUMNS_> struct alignas(1024) SharedTile {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, CHUNKS = ceil_div(COLUMNS, CHUNK);
  static constexpr u32 BYTES = CHUNKS * ROWS * CHUNK_BYTES;
  static_assert(ROWS % 8 == 0, "the swizzle repeats every 8 rows");
  char bytes[BYTES];

  static DEV u32 offset(int row, int column) {
    return (column / CHUNK * ROWS + row) * CHUNK_BYTES + column % CHUNK * 2;
  }
  // Of the 8 columns from `column`.
  DEV u32 swizzled(int row, int column) const { return address(*this) + (offset(row, column) ^ row % 8 * 16); }
};

// What wgmma knows of an operand in shared memory. `at` counts from the `row` and `column` it was made with.
template <class Tile> struct Descriptor {
  u32 low;
  DEV Descriptor(const Tile& tile, int row = 0, int column = 0) {
    constexpr u32 CHUNK_STRIDE = Tile::ROWS * CHUNK_BYTES;
    low = ((address(tile) + Tile::offset(row, column)) & 0x3ffff) >> 4 | CHUNK_STRIDE >> 4 << 16;
  }
  DEV u64 at(int row, int column) const {
    constexpr u64 EIGHT_ROW_STRIDE = 8 * CHUNK_BYTES >> 4, SWIZZLE_128 = 1;
    return EIGHT_ROW_STRIDE << 32 | SWIZZLE_128 << 62 | low + (Tile::offset(row, column) >> 4);
  }
};

// `row` is where this warp's 16 rows start in the tile.
template <int N, class Tile> DEV void store_packed(const Packed<N>& words, Tile& tile, int row) {
  UNROLL for (int c = 0; c < N; c += 16)
    ptx::store_matrices(tile.swizzled(row + lane() % 16, c + lane() / 16 * 8), words.x + c / 4);
}

// A float for each column of a product, which the tensor cores add to it: one more step of their sum takes less time
// than reading and adding the terms. Each is cut into three bfloat16s, and the left operand is constant.
template <int COLUMNS> struct ColumnTerms {
  uint4 parts[COLUMNS];

  DEV void set(int column, float term) {
    u32 cut[3];
    UNROLL for (int n = 0; n < 3; n++) cut[n] = __float_as_uint(term) & 0xffff0000, term -= __uint_as_float(cut[n]);
    parts[column] = {cut[0], cut[1], cut[2], 0};
  }
  // Unswizzled, and with a stride of 0 along the sum. So each part counts twice, and is multiplied by a half.
  DEV u64 descriptor() const { return sizeof(uint4) * 8ull >> 4 << 32 | (address(*this) & 0x3ffff) >> 4; }
  static constexpr u32 HALVES = 0x3f003f00;
};

// Each product below is asynchronous: it is one group, which `await` completes.

// c = a b^T, and with ADDS, plus `terms`. Those come last, since each later step would truncate a sum of their size.
// The first HELD columns of `a` are taken from registers, which spares shared memory's bandwidth.
template <int HELD = 0, bool ADDS = false, int N, class A, class B>
DEV void multiply_transposed(Accumulator<N>& c, Descriptor<A> a, Descriptor<B> b, const u32* held = nullptr,
                             const ColumnTerms<N>* terms = nullptr) {
  constexpr u32 HALVES = ColumnTerms<N>::HALVES;
  Packed<16> halves = {HALVES, HALVES, HALVES, HALVES};
  if constexpr (ADDS) halves.pin();
  ptx::mma_fence();
  if constexpr (HELD > 0) Wgmma<N>::template assign<0>(c.x, held, b.at(0, 0));
  else Wgmma<N>::template assign<0, 0>(c.x, a.at(0, 0), b.at(0, 0));
  UNROLL for (int k = 16; k < A::COLUMNS; k += 16) {
    if (k < HELD) Wgmma<N>::template add<0>(c.x, held + k / 4, b.at(0, k));
    else Wgmma<N>::template add<0, 0>(c.x, a.at(0, k), b.at(0, k));
  }
  if constexpr (ADDS) Wgmma<N>::template add_bfloat16<0>(c.x, halves.x, terms->descriptor());
  ptx::mma_commit();
}

// c = a b^T, for a `b` that arrives in pieces of WIDTH columns, the last first. `await_piece(n)` waits for the nth.
// The columns of `b` are rolled left by ROLL.
template <int WIDTH, int ROLL, int N, class A, class B, class Await>
DEV void multiply_by_pieces(Accumulator<N>& c, Descriptor<A> a, Descriptor<B> b, Await await_piece) {
  constexpr int LAST = (A::COLUMNS - 1) / WIDTH * WIDTH;
  UNROLL for (int first = LAST; first >= 0; first -= WIDTH) {
    await_piece(first / WIDTH);
    ptx::mma_fence();
    UNROLL for (int k = first; k < min(first + WIDTH, A::COLUMNS); k += 16) {
      const u64 left = a.at(0, (k + ROLL) % A::COLUMNS);
      if (k == LAST) Wgmma<N>::template assign<0, 0>(c.x, left, b.at(0, k));
      else Wgmma<N>::template add<0, 0>(c.x, left, b.at(0, k));
    }
    ptx::mma_commit();
  }
}

// c = a^T b
template <int N, class A, class B> DEV void transposed_multiply(Accumulator<N>& c, Descriptor<A> a, Descriptor<B> b) {
  ptx::mma_fence();
  UNROLL for (int k = 0; k < A::ROWS; k += 16) {
    if (k == 0) Wgmma<N>::template assign<1, 1>(c.x, a.at(k, 0), b.at(k, 0));
    else Wgmma<N>::template add<1, 1>(c.x, a.at(k, 0), b.at(k, 0));
  }
  ptx::mma_commit();
}

// c += a^T b
template <int N, class A, class B>
DEV void transposed_multiply_add(Accumulator<N>& c, Descriptor<A> a, Descriptor<B> b) {
  c.pin();
  ptx::mma_fence();
  UNROLL for (int k = 0; k < A::ROWS; k += 16) Wgmma<N>::template add<1, 1>(c.x, a.at(k, 0), b.at(k, 0));
  ptx::mma_commit();
}

// c = a b + (keep ? c : 0)
template <int N, int K, class B> DEV void multiply_add(Accumulator<N>& c, Packed<K>& a, Descriptor<B> b, bool keep) {
  static_assert(K % 16 == 0, "a product consumes 16 columns at a time");
  a.pin(), c.pin();
  ptx::mma_fence();
  // ptxas wants any one instruction to fit the registers that a thread is launched with.
  constexpr int FIRST = N > WIDEST_PRODUCT ? 2 * CHUNK : N;
  UNROLL for (int k = 0; k < K; k += 16) {
    Wgmma<FIRST>::template add<1>(c.x, a.x + k / 4, b.at(k, 0), keep || k > 0);
    if constexpr (FIRST < N)
      Wgmma<N - FIRST>::template add<1>(c.x + FIRST / 2, a.x + k / 4, b.at(k, FIRST), keep || k > 0);
  }
  ptx::mma_commit();
}

// Waits for the product into `c`, and all before it. LATER products, issued since, may still be running.
template <int LATER = 0, int N> DEV void await(Accumulator<N>& c) {
  ptx::mma_wait<LATER>();
  c.pin();
}
