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

// A row that is not `present` reads nothing, and becomes zeros. Numbers come by asynchronous copies. 8-bit codes pass
// through registers, where they become the numbers that they count.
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
      const uint4 codes = present ? __ldg((const uint4*)(row + column)) : uint4{};
      const auto pair = [](u32 four, int n) {
        const u32 halves = unpack_codes<FORMAT, FLOAT16>(__byte_perm(four, 0, 0x3120), n);
        if constexpr (ELEMENT == FLOAT16) return halves;
        else return ptx::pack(ptx::unpack<FLOAT16>(halves, 0), ptx::unpack<FLOAT16>(halves, 1));
      };
      char* to = tile.bytes + offset;
      (uint4&)to[own] = {pair(codes.x, 0), pair(codes.x, 1), pair(codes.y, 0), pair(codes.y, 1)};
      (uint4&)to[own ^ 16] = {pair(codes.z, 0), pair(codes.z, 1), pair(codes.w, 0), pair(codes.w, 1)};
    }
  }
}
