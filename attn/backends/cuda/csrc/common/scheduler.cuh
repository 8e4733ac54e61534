// Shares tiles out among persistent blocks. One warp of each block claims them and queues them for the others.
#pragma once
#include "common/mask.cuh"
#include "common/tensor.cuh"

// A run of rows (queries in the forward pass, keys in the backward) of one head of one sequence.
struct Tile {
  int blocks;  // of columns to visit; 0 ends the queue
  int row;
  int column;  // of the first block; or with lists, the place of its item
  int head;    // among all query heads; in the backward pass, the first of those that the tile sums over
  Head query_head, kv_head;
  Sequence sequence;
  int split;  // of the columns
  // In the backward pass: the columns that its neighbours visit.
  int earlier_end, later_start;
  bool is_cut;  // the next tile goes on with the same keys

  // How a mask by blocks names one of its heads.
  DEV Head mask_head() const { return {sequence.index, query_head.group, query_head.index}; }
};

struct Schedule {
  u32* counters;  // tiles claimed and blocks finished, both left at zero; null for a fixed rotation
  Divisor heads, batches, heads_per_group, heads_per_kv_head;
  Divisor splits;     // of the columns, where there are too few rows to fill the GPU. `heads` counts each.
  int head_step;      // query heads that one tile covers
  int section;        // heads whose streamed operands fit in L2 together
  int tail;           // tiles in the last section: enough short ones to even out its long ones
  int batch_fastest;  // keeps the batch elements that share a bias in one section
  int spare_rows;     // packed sequences with no more get no tiles
  BlockLists lists;

  // Which blocks a tile visits has two sources: a band, and a list. This finds those within the band's `reach`, and
  // says if there are any. A tile with none visits one all the same, and so needs no path of its own.
  template <int ROWS, int COLUMNS> DEV bool find_blocks(Tile& tile, Range reach) const {
    int count = ceil_div(reach.length, COLUMNS);
    tile.column = reach.start;
    if constexpr (LISTED) {
      const int list = lists.start(tile.sequence.index, tile.head, tile.row / ROWS);
      const int first = lists.earlier(list, reach.start / COLUMNS);
      count = lists.earlier(list, ceil_div(reach.start + reach.length, COLUMNS)) - first;
      tile.column = list + first;
    }
    tile.blocks = max(count, 1);
    return count > 0;
  }
  // The same for a forward pass's tile, whose sequence then ends at the last key that it needs.
  template <int ROWS, int KEYS, int ALIGNMENT> DEV void find_keys(Tile& tile, const Mask& mask) const {
    Range reach = mask.band(tile.sequence).reach<ALIGNMENT>(tile.row, ROWS);
    if constexpr (SPLITS) {
      const int each = (splits.quotient(max(reach.length - 1, 0) / KEYS) + 1) * KEYS;
      reach = reach.meet(reach.start + tile.split * each, each);
    }
    const bool sees_keys = find_blocks<ROWS, KEYS>(tile, reach);
    tile.sequence.keys.length = sees_keys || !LISTED ? reach.start + reach.length : 0;
  }
  template <int COLUMNS> DEV int column_of(const Tile& tile, int block) const {
    return LISTED ? lists.items[tile.column + block].block() * COLUMNS : tile.column + block * COLUMNS;
  }
  DEV bool is_partial(const Tile& tile, int block) const { return lists.items[tile.column + block].is_partial(); }
};

// ROWS is the height of a tile. With BY_KEYS tiles run over keys, and otherwise over queries.
// The first block of a cluster claims for all, and tells the others through `Claims`.
// IN_ORDER, the last rows come first. Even the first tile is claimed, so that every tile before a claimed one belongs
// to a running block.
template <int ROWS, bool BY_KEYS, class Claims, bool IN_ORDER = false> struct Scheduler {
  const Schedule& schedule;
  const Mask& mask;
  Claims& claims;
  const bool disordered;
  int round = 0;
  int sequence = 0, passed = 0;  // a packed batch: where the search stands, and the tiles before it

  // All but `blocks` and `column`. False when no tile is left.
  DEV bool next(Tile& tile) {
    int id = claim(), row_blocks, heads = schedule.heads.value;
    if constexpr (PACKED) {
      if (!find_sequence(id, row_blocks)) return finish();
    } else {
      row_blocks = ceil_div(BY_KEYS ? mask.key_capacity : mask.query_rows, ROWS);
      heads *= mask.sequences;
      if (id >= heads * row_blocks) return finish();
    }
    // Section by section, and unless IN_ORDER, inside each the rows that a causal mask makes longest first.
    const int before_tail = max(heads - (int)((schedule.tail + row_blocks - 1u) / row_blocks), 0);
    const bool in_tail = id >= before_tail * row_blocks;
    const int first = in_tail ? before_tail : (u32)id / (u32)(schedule.section * row_blocks) * schedule.section;
    const u32 rest = id - first * row_blocks;
    const u32 width = in_tail ? heads - first : min(schedule.section, before_tail - first);
    const int rank = rest / width;
    tile.row = (BY_KEYS && !IN_ORDER ? rank : row_blocks - 1 - rank) * ROWS;
    name_heads(tile, first + rest - rank * width);
    tile.sequence = mask.sequence(PACKED ? sequence : tile.query_head.batch, disordered);
    return true;
  }

 private:
  DEV int claim() {
    const int me = blockIdx.x / CLUSTER_SIZE, all = gridDim.x / CLUSTER_SIZE, lap = round++;
    // The fixed rotation runs back and forth, which evens out tiles that come longest first.
    if (!IN_ORDER && lap == 0 || !schedule.counters) return lap * all + (lap % 2 ? all - 1 - me : me);
    const int claimed = uniform(lane() == 0 && cta_rank() == 0 ? atomicAdd(schedule.counters, 1) : 0);
    return IN_ORDER ? claims.share(lap, claimed) : all + claims.share(lap - 1, claimed);
  }

  DEV bool finish() {
    if (schedule.counters && lane() == 0 && atomicInc(schedule.counters + 1, gridDim.x - 1) == gridDim.x - 1)
      atomicExch(schedule.counters, 0);
    return false;
  }

  // Ids only grow, so the search goes on from where it stopped, 32 sequences at a time. Leaves `id` relative.
  DEV bool find_sequence(int& id, int& row_blocks) {
    for (const int end = mask.sequences + !BY_KEYS; sequence < end; sequence += LANES) {
      const int s = sequence + lane();
      const int length = s < end ? (BY_KEYS ? mask.sequence(s, false).keys : mask.queries(s, disordered)).length : 0;
      const int own = length > schedule.spare_rows ? ceil_div(length, ROWS) : 0;
      const int through = running_total(own);
      const int skipped = __popc(__ballot_sync(ALL_LANES, passed + through * (int)schedule.heads.value <= id));
      if (skipped > 0) passed += __shfl_sync(ALL_LANES, through, skipped - 1) * schedule.heads.value;
      if (skipped < LANES) {
        sequence += skipped, id -= passed, row_blocks = __shfl_sync(ALL_LANES, own, skipped);
        return true;
      }
    }
    return false;
  }

  DEV void name_heads(Tile& tile, int flat) const {
    const Schedule& s = schedule;
    const int batch = s.batch_fastest ? s.batches.remainder(flat) : s.heads.quotient(flat);
    const int in_batch = s.batch_fastest ? s.batches.quotient(flat) : s.heads.remainder(flat);
    tile.split = SPLITS ? s.splits.remainder(in_batch) : 0;
    tile.head = (SPLITS ? s.splits.quotient(in_batch) : in_batch) * s.head_step;
    tile.query_head = {batch, s.heads_per_group.quotient(tile.head), s.heads_per_group.remainder(tile.head)};
    tile.kv_head = {batch, tile.query_head.group, s.heads_per_kv_head.quotient(tile.query_head.index)};
  }
};
