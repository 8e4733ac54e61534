// Masks by blocks: a rule's bitmaps, and sparse blocks. Rows are queries in the forward pass, and keys in the backward.
#pragma once
#include "common/accumulator.cuh"
#include "common/tensor.cuh"

constexpr bool SPARSE = SPARSE_GRAIN > 0, LISTED = RULE || SPARSE;
constexpr int SQUARE = 64;  // the rows and columns of a bitmap
constexpr int HIDDEN = 0, FULL = 1;

// Both are indexed by sequence, not by batch element. Reads past the last row or column borrow the last.
struct BlockMask {
  Dense rule, sparse;
  const u64* bitmaps;
  int bitmap_stride, rows, columns;
  Divisor sparse_rows, sparse_columns;

  DEV int bitmap_at(Head head, int row, int column) const {
    if constexpr (!RULE) return FULL;
    return __ldg((const int*)rule.at(head, min(row, rows - 1) / SQUARE, min(column, columns - 1) / SQUARE));
  }
  DEV bool allows(Head head, int row, int column) const {
    if constexpr (!SPARSE) return true;
    const int block_row = sparse_rows.quotient(min(row, rows - 1));
    return __ldg(sparse.at(head, block_row, sparse_columns.quotient(min(column, columns - 1))));
  }
};

// A list names the blocks of columns that a tile of rows must visit. Item n has the n-th of them, and how many lie
// before block n, so that any run of columns finds its part of the list in two reads.
struct ListItem {
  u16 entry, earlier;

  DEV int block() const { return entry >> 1; }
  DEV bool is_partial() const { return entry & 1; }
};

struct BlockLists {
  ListItem* items;
  int sequence_stride, head_stride, row_tiles, length;

  DEV int start(int sequence, int head, int row_tile) const {
    return sequence * sequence_stride + head * head_stride + min(row_tile, row_tiles - 1) * length;
  }
  DEV int earlier(int list, int block) const { return items[list + min(block, length - 1)].earlier; }
};

// What the mask hides in one block of WARPS warps' rows, on its way through shared memory.
template <int WARPS, int COLUMNS> struct alignas(16) BlockBits {
  static constexpr int SQUARES = ceil_div(COLUMNS, SQUARE);
  static_assert(WARPS * SQUARES <= LANES, "a lane fetches one warp's rows of one square");

  u64 rows[RULE ? WARPS * SQUARES : 1][WARP_ROWS];
  u32 sparse[WARPS * SQUARES];  // as `own_bits` orders them
  int partial;

  // By one warp. The bitmaps' rows come by asynchronous copies.
  DEV void fetch(const BlockMask& mask, Head head, int first_row, int from_column, bool is_partial) {
    if (lane() == 0) partial = is_partial;
    if (!is_partial || lane() >= WARPS * SQUARES) return;
    const int row = first_row + lane() / SQUARES * WARP_ROWS;
    const int column = (from_column / SQUARE + lane() % SQUARES) * SQUARE;
    if constexpr (RULE) {
      const u64* from = mask.bitmaps + (i64)mask.bitmap_at(head, row, column) * mask.bitmap_stride + row % SQUARE;
      UNROLL for (int r = 0; r < WARP_ROWS; r += 2) ptx::copy_16_bytes((uint4&)rows[lane()][r], from + r);
    }
    if constexpr (SPARSE) {
      u32 bits = 0;
      UNROLL for (int n = 0; n < 4; n++)
        if (mask.allows(head, row, column + 16 * n)) bits |= 0x3333u << n % 2 * 16 + n / 2 * 2;
      sparse[lane()] = bits;
    }
  }

  // Sets the warp's hidden scores to -inf.
  DEV void hide(Accumulator<COLUMNS>& scores, int warp, int from_column) const {
    if (!uniform(partial)) return;
    UNROLL for (int square = 0; square < SQUARES; square++) {
      const int skipped = COLUMNS < 32 ? from_column % 32 + from_column % SQUARE / 32 * 2 : from_column % SQUARE / 16;
      const u32 bits = own_bits(warp * SQUARES + square) >> (COLUMNS < SQUARE ? skipped : 0);
      UNROLL for (int i = 32 * square; i < min(32 * square + 32, scores.SIZE); i++) {
        const int column = scores.column(i) % SQUARE;
        if (!(bits >> column % 32 + column / 32 * 2 + scores.half(i) * 4 & 1)) scores[i] = -INF;
      }
    }
  }

 private:
  // A thread has two columns of every eight, so its 32 bits of a square interleave into one word: a byte holds
  // columns c, c + 1, c + 32 and c + 33 of its upper row, and then of its lower.
  DEV u32 own_bits(int n) const {
    u32 bits = RULE ? 0 : ~0u;
    if constexpr (RULE)
      UNROLL for (int half = 0; half < 2; half++) {
        const uint2 row = (const uint2&)rows[n][row_in_warp(half)];
        bits |= (row.x >> first_column() & 0x03030303 | (row.y >> first_column() & 0x03030303) << 2) << 4 * half;
      }
    return SPARSE ? bits & sparse[n] : bits;
  }
};
