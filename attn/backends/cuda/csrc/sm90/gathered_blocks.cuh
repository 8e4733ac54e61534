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
  static constexpr int ARRIVALS = (CODED ? 1 : GATHERED_ARRIVALS) * GATHERING_WARPS * LANES;  // that fill a buffer
  // Columns in 16 bytes, and the lanes that take a row. Codes need fewer, or two would meet in the same banks.
  static constexpr int PIECE = CODED ? 16 : 8, ABREAST = CODED ? 4 : 8;
  static constexpr int PIECES = ceil_div(KvTile::COLUMNS, ABREAST * PIECE);  // of each lane in a row

  const Strided &rows, &scales;
  Tile& tile;
  const int part;
  // Of rows `lane()`, `lane() + LANES` and so on: their pages two blocks ahead, and from those their places one ahead.
  int ids[EACH];
  const char* sources[EACH];  // null for a row that must not be read
  float factors[EACH];

  // A scale for a whole head is left to the consumers, so that the codes stay exact.
  static DEV float left_over(const Strided& scales, const Tile& of) {
    return scale_of_head<BY_HEAD, COEFFICIENT>(scales, of.kv_head);
  }

  // Calls `before(block)` and `after(block)` around each.
  template <int STAGES, class Before, class After>
  DEV void fill(Pipeline<STAGES>& pipeline, KvTile* tiles, u32& step, Before before, After after) {
    int block = uniform(tile.blocks) - 1;
    look_up(block), find_rows(block);
    for (; block >= 0; block--, step++) {
      before(block);
      KvTile& to = tiles[pipeline.reserve(step)];
      float own_factors[EACH];
      UNROLL for (int n = 0; n < EACH; n++) start_copies(to, n), own_factors[n] = factors[n];
      if constexpr (!CODED) publish_gathered(pipeline, step);
      if (block > 0) find_rows(block - 1);
      if constexpr (CODED) {
        ptx::wait_for_copies();
        UNROLL for (int n = 0; n < EACH; n++) convert(to, n, own_factors[n]);
        ptx::fence_async();
        pipeline.publish(step);
      }
      after(block);
    }
  }

 private:
  // Calls `visit(n, column, is_seen)`. The keys that are not may hold NaN, or lie on pages that have been freed.
  template <class Visit> DEV void for_each_key(int block, Visit visit) const {
    const Range seen = mask.band(tile.sequence).seen();
    const int first = schedule.column_of<KvTile::ROWS>(tile, block) + part * ROWS + lane();
    UNROLL for (int n = 0; n < EACH; n++) {
      const int key = first + n * LANES;
      visit(n, tile.sequence.keys.start + key, (ROWS >= LANES || lane() < ROWS) && seen.holds(key));
    }
  }

  DEV void look_up(int block) {
    if constexpr (PAGED)
      for_each_key(block, [&](int n, int column, bool is_seen) {
        ids[n] = is_seen ? pages.id(tile.sequence.index, column) : 0;
      });
  }

  DEV void find_rows(int block) {
    const Head head = {PAGED ? 0 : tile.kv_head.batch, tile.kv_head.group, tile.kv_head.index};
    const char *first = rows.at(head, 0), *first_scale = scales.at(head, 0);
    bool missing = false;
    for_each_key(block, [&](int n, int column, bool is_seen) {
      const u32 page = PAGED ? ids[n] : 0, row = PAGED ? pages.size.remainder(column) : column;
      const bool present = is_seen && (!PAGED || pages.exists(page));
      missing |= is_seen && !present;
      sources[n] = present ? first + page * rows.batch_stride + row * rows.row_stride : nullptr;
      if constexpr (BY_KEY) {
        const char* scale = first_scale + page * scales.batch_stride + row * scales.row_stride;
        factors[n] = present ? ptx::element<COEFFICIENT>(scale) : 0.f;
      }
    });
    if (missing) tile.sequence.bad_tables = true;
    if (block > 0) look_up(block - 1);
  }

  // Of the 32 rows in `sources[n]`.
  DEV void start_copies(KvTile& to, int n) const {
    UNROLL for (int row = 0; row < min(ROWS, LANES); row += LANES / ABREAST) {
      const char* source = (const char*)__shfl_sync(ALL_LANES, (u64)sources[n], row + own_row());
      const char* from = source + lane() % ABREAST * 16;
      UNROLL for (int piece = 0; piece < PIECES; piece++)
        if (is_in(piece, ceil_div(KvTile::COLUMNS, 16) * 16))  // a product sums over 16 columns, which must be zeros
          ptx::copy_past_l1(address(to) + offset(to, n, row, piece), from + piece * ABREAST * 16,
                            source && is_in(piece, KvTile::COLUMNS) ? 16 : 0);
    }
  }

  // Each piece is read while the one before it is converted.
  DEV void convert(KvTile& in, int n, float own_factor) const {
    constexpr int LAST_ROW = (ROWS < LANES ? ROWS : LANES) - 8;
    const auto read = [&](int row, int piece) { return (const uint4&)in.bytes[offset(in, n, row, piece)]; };
    uint4 next = read(0, 0);
#pragma unroll 1
    for (int row = 0; row <= LAST_ROW; row += 8) {
      const float factor = BY_KEY ? __shfl_sync(ALL_LANES, own_factor, row + own_row()) : 1.f;
      UNROLL for (int piece = 0; piece < PIECES; piece++) {
        const uint4 codes = next;
        next = piece + 1 < PIECES ? read(row, piece + 1) : read(min(row + 8, LAST_ROW), 0);
        if (is_in(piece, KvTile::COLUMNS))
          store_as_numbers<FORMAT, BY_KEY>(in.bytes, offset(in, n, row, piece), codes, factor);
      }
    }
  }

  // Among those that a warp takes at once. The swizzles of rows r and r ^ 5 keep eight lanes in different banks.
  static DEV int own_row() { return CODED ? lane() / 8 ^ lane() / 4 % 2 * 5 : lane() / 8; }
  static DEV bool is_in(int piece, int columns) {
    return (piece + 1) * ABREAST * PIECE <= columns || (piece * ABREAST + lane() % ABREAST) * PIECE < columns;
  }
  DEV u32 offset(const KvTile& in, int n, int row, int piece) const {
    const int column = piece * ABREAST * PIECE, odd_rows = CODED ? 0 : row % 8;
    const u32 first = in.swizzled(part * ROWS + own_row(), lane() % ABREAST * PIECE) - address(in);
    return (first ^ column % CHUNK * 2 ^ odd_rows * 16) + KvTile::offset(n * LANES + row, column / CHUNK * CHUNK);
  }
};
