// Products of 8-bit matrices. Two codes take the place of one 16-bit element, so tiles, descriptors and tensor maps
// are the usual ones with half as many columns.
#pragma once
#include "sm90/tiles.cuh"
#include "wgmma_fp8.cuh"

template <int ROWS, int CODES> using ByteTile = SharedTile<ROWS, CODES / 2>;
template <int CODES> using PackedBytes = Packed<CODES / 2>;

// Rounds `number(i) / BYTE_UNIT`, which must be under 256, to a byte; negative numbers give 0. A float16 that small is
// subnormal, so its bits are that quotient.
//
// A left operand wants four neighbouring columns in a word, and an Accumulator's thread holds 2t, 2t + 1, 2t + 8 and
// 2t + 9 of each 16. The rows of the right operand are stored in that order, so no lane need trade with another.
constexpr float BYTE_UNIT = 0x1p-24f;
template <int N, class Number> DEV void pack_bytes(PackedBytes<N>& to, Number number) {
  UNROLL for (int w = 0; w < to.SIZE; w++) {
    u32 pairs[2];
    UNROLL for (int pair = 0; pair < 2; pair++) {
      const int i = w / 2 * 8 + w % 2 * 2 + pair * 4;
      asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pairs[pair]) : "f"(number(i + 1)), "f"(number(i)));
    }
    to[w] = __byte_perm(pairs[0], pairs[1], 0x6420);
  }
}

// How a product starts. Told that the accumulator's old values are dead, ptxas gives the product new registers and
// runs it early. `InPlace` holds a zero that it cannot see, for when there are no registers to spare.
struct Anywhere {
  template <class Wgmma, class A> DEV void start(float* c, A a, u64 b) const { Wgmma::assign(c, a, b, 0); }
};
struct InPlace {
  int zero;
  template <class Wgmma, class A> DEV void start(float* c, A a, u64 b) const { Wgmma::add(c, a, b, zero); }
};

// c = a b^T, as one asynchronous group. `a(k)` gives the left operand from column k, and `b` is read from `row`.
// With WgmmaS8, `c` holds the bits of int32 sums.
template <template <int> class Wgmma, int N, class Left, class B, class Where>
DEV void multiply_bytes(Accumulator<N>& c, Left a, Descriptor<B> b, int row, Where where) {
  ptx::mma_fence();
  where.template start<Wgmma<N>>(c.x, a(0), b.at(row, 0));
  UNROLL for (int k = 16; k < B::COLUMNS; k += 16) Wgmma<N>::add(c.x, a(k), b.at(row, k), 1);
  ptx::mma_commit();
}

// These products take their accumulators as plain bits. Between a float sum and an integer one in the same place,
// ptxas would otherwise copy every register.
template <int LATER = 0, int N> DEV void await_bits(Accumulator<N>& c) {
  ptx::mma_wait<LATER>();
  UNROLL for (int i = 0; i < c.SIZE; i++) ptx::pin((u32&)c[i]);
}
