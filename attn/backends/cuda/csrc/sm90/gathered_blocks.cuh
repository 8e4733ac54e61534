// Blocks of K or V that TMA cannot bring: from pages of any size, or as 8-bit codes that must become numbers first.
//
// Two warps fill each block, half the rows each. Codes land where their own thread's numbers will lie, so they need no
// buffer of their own, and no thread waits for another's.
#pragma once
#include "common/scheduler.cuh"
#include "sm90/gather.cuh"

constexpr int GATHERING_WARPS = 2;

struct KeyTables {
  const Schedule& schedule;
  const Mask& mask;
  const Pages& pages;
};

// One warp's part in a tile's blocks. With GROUPS, each key has a scale of its own.
template <class KvTile, Dtype FORMAT, int GROUPS, Dtype COEFFICIENT> struct BlockGatherer : KeyTables {
  static constexpr int ROWS = KvTile::ROWS / GATHERING_WARPS, EACH = ceil_div(ROWS, LANES);
  static constexpr bool CODED = FORMAT != ELEMENT, BY_KEY = GROUPS > 0, BY_HEAD = CODED && !BY_KEY;
  static constexpr int PIECE = CODED ? 16 : 8;  // columns in 16 bytes

  const Strided &rows, &scales;
  Tile& tile;
  const int part;
  int ids[EACH];  // of the pages that hold rows `lane()`, `lane() + LANES` and so on

  // A scale for a whole head is left to the consumers, so that the codes stay exact.
  static DEV float left_over(const Strided& scales, const Tile& of) {
    return scale_of_head<BY_HEAD, COEFFICIENT>(scales, of.kv_head);
  }

  // Calls `before(block)` and `after(block)` around each.
  template <int STAGES, class Before, class After>
  DEV void fill(Pipeline<STAGES>& pipeline, KvTile* tiles, u32& step, Before before, After after) {
    int block = uniform(tile.blocks) - 1;
    look_up(block);
    for (; block >= 0; block--, step++) {
      before(block);
      KvTile& to = tiles[pipeline.reserve(step)];
      float factors[EACH];
      UNROLL for (int n = 0; n < EACH; n++) factors[n] = start_copies(to, block, n);
      if (block > 0) look_up(block - 1);
      ptx::wait_for_copies();
      if constexpr (CODED) {
        if (block > 0) prefetch(block - 1);
        UNROLL for (int n = 0; n < EACH; n++) convert(to, n, factors[n]);
      }
      ptx::fence_async();
      pipeline.publish(step);
      after(block);
    }
  }

 private:
  DEV int own_key(int block, int n) const {
    return schedule.column_of<KvTile::ROWS>(tile, block) + part * ROWS + n * LANES + lane();
  }
  // The other keys may hold NaN, or lie on pages that have been freed.
  DEV bool is_seen(int key) const {
    return (ROWS >= LANES || lane() < ROWS) && mask.band(tile.sequence).seen().holds(key);
  }

  DEV void look_up(int block) {
    UNROLL for (int n = 0; n < EACH; n++) {
      const int key = own_key(block, n);
      ids[n] = PAGED && is_seen(key) ? pages.id(tile.sequence.index, tile.sequence.keys.start + key) : 0;
    }
  }

  DEV bool has_page(int n) const { return !PAGED || pages.exists(ids[n]); }
  DEV const char* own_row(const Strided& of, int block, int n) const {
    const int column = tile.sequence.keys.start + own_key(block, n);
    const Head head = {PAGED ? ids[n] : tile.kv_head.batch, tile.kv_head.group, tile.kv_head.index};
    return of.at(head, PAGED ? pages.size.remainder(column) : column);
  }

  // To L2, while the block before it is converted.
  DEV void prefetch(int block) const {
    UNROLL for (int n = 0; n < EACH; n++)
      if (has_page(n) && is_seen(own_key(block, n)))
        UNROLL for (int byte = 0; byte < KvTile::COLUMNS; byte += 128) ptx::prefetch(own_row(rows, block, n) + byte);
  }

  // Of the 32 rows whose pages are in `ids[n]`. Gives the scale of this lane's.
  DEV float start_copies(KvTile& to, int block, int n) {
    const bool present = has_page(n) && is_seen(own_key(block, n));
    if (!has_page(n)) tile.sequence.bad_tables = true;
    const float scale = BY_KEY && present ? ptx::element<COEFFICIENT>(own_row(scales, block, n)) : 0.f;
    const u64 own = present ? (u64)own_row(rows, block, n) : 0;
    for_each_row(to, n, [&](int lane_of_row, u32 offset) {
      const char* row = (const char*)__shfl_sync(ALL_LANES, own, lane_of_row);
      const char* from = (row ? row : rows.data) + lane() % 4 * 16;
      for_each_piece(offset, [&](int piece, u32 at, bool exists) {
        ptx::copy_past_l1(address(to) + at, from + piece * 4 * 16, row && exists ? 16 : 0);
      });
    });
    return scale;
  }

  DEV void convert(KvTile& in, int n, float own_factor) {
    for_each_row(in, n, [&](int lane_of_row, u32 offset) {
      const float factor = BY_KEY ? __shfl_sync(ALL_LANES, own_factor, lane_of_row) : 1.f;
      for_each_piece(offset, [&](int, u32 at, bool) {
        store_as_numbers<FORMAT, BY_KEY>(in.bytes, at, (const uint4&)in.bytes[at], factor);
      });
    });
  }

  // Four lanes take a row. The swizzles of rows r and r ^ 5 keep eight lanes in different banks, with codes or without.
  template <class Visit> DEV void for_each_row(const KvTile& in, int n, Visit visit) const {
    const int own = lane() / 8 ^ lane() / 4 % 2 * 5;
    const u32 first = in.swizzled(part * ROWS + n * LANES + own, lane() % 4 * PIECE) - address(in);
#pragma unroll 1
    for (int row = 0; row < min(ROWS, LANES); row += 8) visit(row + own, first + row * CHUNK_BYTES);
  }
  // A product sums over 16 columns at a time, so a row may end in a piece that does not exist and must be zeros.
  template <class Visit> static DEV void for_each_piece(u32 first, Visit visit) {
    UNROLL for (int column = 0; column < KvTile::COLUMNS; column += 4 * PIECE) {
      const int own = column + lane() % 4 * PIECE;
      const bool whole = column + 4 * PIECE <= KvTile::COLUMNS;
      const u32 at = (first ^ column % CHUNK * 2) + KvTile::offset(0, column / CHUNK * CHUNK);
      if (whole || own < ceil_div(KvTile::COLUMNS, 16) * 16)
        visit(column / (4 * PIECE), at, whole || own < KvTile::COLUMNS);
    }
  }
};
