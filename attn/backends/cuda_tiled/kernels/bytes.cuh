// Products of 8-bit matrices. Two codes take the place of one 16-bit element, so tiles, descriptors and tensor maps
// are the usual ones with half as many columns.
#pragma once
#include "tiles.cuh"
#include "wgmma8.cuh"

template <int ROWS, int CODES> using ByteTile = SharedTile<ROWS, CODES / 2>;
template <int CODES> using PackedBytes = Packed<CODES / 2>;

// A left operand wants four neighbouring columns in a word, and an Accumulator's thread holds 2t, 2t + 1, 2t + 8 and
// 2t + 9 of each 16. The rows of the right operand are stored in that order, so no lane need trade with another.
template <int N, class Value> DEV void pack_e4m3(PackedBytes<N>& to, Value value) {
  UNROLL for (int w = 0; w < to.SIZE; w++) {
    const int i = w / 2 * 8 + w % 2 * 2;
    const float a = value(i), b = value(i + 1), c = value(i + 4), d = value(i + 5);
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "mov.b32 %0, {low, high};}" : "=r"(to[w]) : "f"(a), "f"(b), "f"(c), "f"(d));
  }
}

// c = a b^T, as one asynchronous group. With INTEGERS the codes are int8, and `c` holds the bits of int32 sums.
template <bool INTEGERS, int N, class A, class B> DEV void multiply_bytes(Accumulator<N>& c, Descriptor<A> a, Descriptor<B> b) {
  ptx::mma_fence();
  UNROLL for (int k = 0; k < A::COLUMNS; k += 16) {
    if constexpr (INTEGERS) k == 0 ? WgmmaS8<N>::assign(c.x, a.at(0, k), b.at(0, k)) : WgmmaS8<N>::add(c.x, a.at(0, k), b.at(0, k));
    else k == 0 ? WgmmaE4m3<N>::assign(c.x, a.at(0, k), b.at(0, k)) : WgmmaE4m3<N>::add(c.x, a.at(0, k), b.at(0, k));
  }
  ptx::mma_commit();
}

// The same in e4m3, with the N rows of `b` from `row`.
template <int N, int K, class B> DEV void multiply_bytes(Accumulator<N>& c, Packed<K>& a, Descriptor<B> b, int row) {
  a.pin();
  ptx::mma_fence();
  UNROLL for (int k = 0; k < K; k += 16)
    k == 0 ? WgmmaE4m3<N>::assign(c.x, a.x, b.at(row, k)) : WgmmaE4m3<N>::add(c.x, a.x + k / 4, b.at(row, k));
  ptx::mma_commit();
}
