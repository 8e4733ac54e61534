// Rows from anywhere in memory into a shared tile, by a whole warpgroup. Eight threads take a row, 128 bytes at a time.
#pragma once
#include "sm90/codes.cuh"

constexpr int GATHERERS = 4 * LANES, ROWS_AT_ONCE = GATHERERS / 8;

// The rows of a tile that fall to this thread are `gathered_row(0)`, `gathered_row(1)` and so on.
DEV int gathered_row(int n) { return n * ROWS_AT_ONCE + threadIdx.x % GATHERERS / 8; }

template <Dtype FORMAT, int COLUMNS> DEV void prefetch_row(const char* row) {
  constexpr int BYTES = COLUMNS * (FORMAT == ELEMENT ? 2 : 1);
  UNROLL for (int first = 0; first < BYTES; first += 8 * 128)
    if (const int byte = first + lane() % 8 * 128; byte < BYTES) ptx::prefetch(row + byte);
}

// Sixteen codes as the numbers that they count, in a swizzled row: at `own`, and in the piece beside it.
template <Dtype FORMAT, bool SCALED = false>
DEV void store_as_numbers(char* to, u32 own, uint4 codes, float scale = 1.f) {
  const auto pair = [&](u32 four, int n) {
    const u32 halves = unpack_codes<FORMAT, FLOAT16>(__byte_perm(four, 0, 0x3120), n);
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

// A row that is not `present` reads nothing, and becomes zeros. Numbers come by asynchronous copies, and 8-bit codes
// pass through registers.
template <Dtype FORMAT, class Tile> DEV void gather_row(Tile& tile, int n, const char* row, bool present) {
  constexpr int EACH = FORMAT == ELEMENT ? 8 : 16;
  // All of a thread's rows and chunks have the same swizzle.
  const u32 own = tile.swizzled(gathered_row(0), lane() % 8 * EACH) - address(tile);
  UNROLL for (int first = 0; first < Tile::COLUMNS; first += 8 * EACH) {
    const int column = first + lane() % 8 * EACH;
    if (first + 8 * EACH > Tile::COLUMNS && column >= Tile::COLUMNS) continue;
    const u32 offset = Tile::offset(n * ROWS_AT_ONCE, first);
    if constexpr (FORMAT == ELEMENT) {
      ptx::copy_past_l1(address(tile) + own + offset, row + 2 * column, present ? 16 : 0);
    } else {
      store_as_numbers<FORMAT>(tile.bytes + offset, own, present ? __ldg((const uint4*)(row + column)) : uint4{});
    }
  }
}
