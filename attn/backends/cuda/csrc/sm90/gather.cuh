// Rows from anywhere in memory into a shared tile, by a whole warpgroup.
//
// Eight threads take a row, 128 bytes at a time, and then the row ROWS_AT_ONCE further on. Beside the tensor cores an
// instruction takes several times as long as usual, so each of the eight finds the address of just one of their rows.
#pragma once
#include "sm90/codes.cuh"

constexpr int GATHERERS = 4 * LANES, ROWS_AT_ONCE = GATHERERS / 8;

// What a thread has written, and what it will have once its copies land. The reader must fence.
constexpr int GATHERED_ARRIVALS = 2;
template <int N> DEV void publish_gathered(Pipeline<N>& pipeline, u32 step) {
  ptx::arrive_after_copies(pipeline.barrier(step));
  pipeline.publish(step);
}

// Sixteen codes as the numbers that they count, in a swizzled row: at `own`, and in the piece beside it.
template <Dtype FORMAT, bool SCALED = false>
DEV void store_as_numbers(char* to, u32 own, uint4 codes, float scale = 1.f) {
  const auto pair = [&](u32 four, int n) {
    if constexpr (FORMAT == INT8 && !SCALED) return unpack_codes<INT8, ELEMENT>(__byte_perm(four, 0, 0x3120), n);
    const u32 halves = FORMAT == INT8 ? unpack_codes<INT8, FLOAT16>(__byte_perm(four, 0, 0x3120), n)
                                      : ptx::e4m3_to_float16(four >> 16 * n);
    if constexpr (ELEMENT == FLOAT16 && !SCALED) return halves;
    const float low = ptx::unpack<FLOAT16>(halves, 0), high = ptx::unpack<FLOAT16>(halves, 1);
    return SCALED ? ptx::pack(low * scale, high * scale) : ptx::pack(low, high);
  };
  (uint4&)to[own] = {pair(codes.x, 0), pair(codes.x, 1), pair(codes.y, 0), pair(codes.y, 1)};
  (uint4&)to[own ^ 16] = {pair(codes.z, 0), pair(codes.z, 1), pair(codes.w, 0), pair(codes.w, 1)};
}

// The scale that serves all of a head's codes, if there is one.
template <bool EXISTS, Dtype TYPE> DEV float scale_of_head(const Strided& scales, Head head) {
  return EXISTS ? ptx::element<TYPE>(scales.at({0, head.group, head.index}, 0)) : 1.f;
}

// Each function takes the address of the thread's `own_row`. A row whose address is null becomes zeros.
template <class Tile, Dtype FORMAT = ELEMENT> struct Gather {
  static constexpr int EACH = Tile::ROWS / ROWS_AT_ONCE;
  static constexpr int PIECE = FORMAT == ELEMENT ? 8 : 16;  // columns in 16 bytes
  static_assert(8 % EACH == 0, "eight threads share out their rows");

  static DEV int own_row() { return lane() % EACH * ROWS_AT_ONCE + first_row(); }

  static DEV void prefetch(const char* own) {
    constexpr int BYTES = Tile::COLUMNS / PIECE * 16;
    const int first = lane() % 8 / EACH * 128;
    UNROLL for (int byte = 0; byte < BYTES; byte += 8 / EACH * 128)
      if (own && first + byte < BYTES) ptx::prefetch(own + first + byte);
  }

  // Codes land where their thread's numbers will lie.
  static DEV void start(Tile& tile, const char* own) {
    UNROLL for (int n = 0; n < EACH; n++) {
      const char* row = (const char*)__shfl_sync(ALL_LANES, (u64)own, lane() / 8 * 8 + n);
      const char* from = row + lane() % 8 * 16;
      for_each_piece(tile, n, [&](int piece, u32 at) {
        ptx::copy_past_l1(address(tile) + at, from + piece * 128, row ? 16 : 0);
      });
    }
  }

  static DEV void convert(Tile& tile) {
    ptx::wait_for_copies();
#pragma unroll 1
    for (int n = 0; n < EACH; n++) {
      uint4 codes[ceil_div(Tile::COLUMNS, 8 * PIECE)];
      for_each_piece(tile, n, [&](int piece, u32 at) { codes[piece] = (const uint4&)tile.bytes[at]; });
      for_each_piece(tile, n, [&](int piece, u32 at) { store_as_numbers<FORMAT>(tile.bytes, at, codes[piece]); });
    }
  }

 private:
  static DEV int first_row() { return threadIdx.x % GATHERERS / 8; }

  // All of a thread's rows and chunks have the same swizzle.
  template <class Visit> static DEV void for_each_piece(const Tile& tile, int n, Visit visit) {
    const u32 own = tile.swizzled(first_row(), lane() % 8 * PIECE) - address(tile);
    UNROLL for (int column = 0; column < Tile::COLUMNS; column += 8 * PIECE)
      if (column + 8 * PIECE <= Tile::COLUMNS || column + lane() % 8 * PIECE < Tile::COLUMNS)
        visit(column / (8 * PIECE), own + Tile::offset(n * ROWS_AT_ONCE, column));
  }
};
