// Shares tiles out among persistent blocks. One warp of each block claims them and queues them for the others.
#pragma once
#include "common/mask.cuh"
#include "sm90/operand.cuh"
#include "sm90/pair.cuh"

// Division by a number that the host knows, as a multiplication.
struct Divisor {
  u32 value, magic, shift;
  DEV int quotient(int n) const { return (__umulhi(n, magic) + n) >> shift; }
  DEV int remainder(int n) const { return n - quotient(n) * value; }
};

struct Pages {
  const int* table;
  i64 stride;
  Divisor size;
  int count;

  // By a whole warp, for each lane that `wants` one. Sets `missing` if any of their ids names no page.
  DEV int holding(int sequence, int column, bool wants, bool& missing) const {
    const int id = wants ? table[sequence * stride + size.quotient(column)] : 0;
    missing = __any_sync(ALL_LANES, (u32)id >= (u32)count);
    return missing ? 0 : id;
  }
};

// A run of rows (queries in the forward pass, keys in the backward) of one head of one sequence.
struct Tile {
  int blocks;  // of columns to visit; 0 ends the queue
  int row, column;
  int head;    // among all query heads; in the backward pass, the first of those that the tile sums over
  Head query_head, kv_head;
  Sequence sequence;
};

struct Schedule {
  u32* counters;  // tiles claimed and blocks finished, both left at zero; null for a fixed rotation
  Divisor heads, batches, heads_per_group, heads_per_kv_head;
  int head_step;      // query heads that one tile covers
  int section;        // heads whose streamed operands fit in L2 together
  int tail;           // tiles in the last section: enough short ones to even out its long ones
  int batch_fastest;  // keeps the batch elements that share a bias in one section
  int spare_rows;     // packed sequences with no more get no tiles
};

using Claims = Buffers<TwinMailbox<int, 1>, PAIRED>;  // one block of a pair claims for both

// ROWS is the height of a tile. With BY_KEYS tiles run over keys, and otherwise over queries.
template <int ROWS, bool BY_KEYS> struct Scheduler {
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
    // Section by section, and inside each the rows that a causal mask makes longest first.
    const int before_tail = max(heads - (int)((schedule.tail + row_blocks - 1u) / row_blocks), 0);
    const bool in_tail = id >= before_tail * row_blocks;
    const int first = in_tail ? before_tail : (u32)id / (u32)(schedule.section * row_blocks) * schedule.section;
    const u32 rest = id - first * row_blocks;
    const u32 width = in_tail ? heads - first : min(schedule.section, before_tail - first);
    const int rank = rest / width;
    tile.row = (BY_KEYS ? rank : row_blocks - 1 - rank) * ROWS;
    name_heads(tile, first + rest - rank * width);
    tile.sequence = mask.sequence(PACKED ? sequence : tile.query_head.batch, disordered);
    return true;
  }

 private:
  DEV int claim() {
    const int me = blockIdx.x / SIDES, all = gridDim.x / SIDES, lap = round++;
    // The fixed rotation runs back and forth, which evens out tiles that come longest first.
    if (lap == 0 || !schedule.counters) return lap * all + (lap % 2 ? all - 1 - me : me);
    int claimed = uniform(lane() == 0 && side() == 0 ? atomicAdd(schedule.counters, 1) : 0);
    if constexpr (PAIRED) {  // the other side sends 0: a mailbox keeps in step only if both use it
      claims[0].invite(), claims[0].send(lap - 1, [&](int) { return claimed; });
      claims[0].receive(lap - 1, [&](int, int twins) { claimed += uniform(twins); });
    }
    return all + claimed;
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
    tile.head = (s.batch_fastest ? s.batches.quotient(flat) : s.heads.remainder(flat)) * s.head_step;
    tile.query_head = {batch, s.heads_per_group.quotient(tile.head), s.heads_per_group.remainder(tile.head)};
    tile.kv_head = {batch, tile.query_head.group, s.heads_per_kv_head.quotient(tile.query_head.index)};
  }
};

// Readers look at a tile in place, which spares their registers, and say when they are done with it.
struct TileQueue {
  static constexpr int DEPTH = 4;
  Ring<DEPTH> ring;
  Tile tiles[DEPTH];
  Claims claims;

  DEV void init(int reading_warps) {
    ring.init(LANES, LANES * reading_warps);
    if constexpr (PAIRED) claims[0].init();
  }
  DEV Tile& post(u32 round, const Tile& tile) {
    Tile& slot = tiles[ring.reserve(round)];
    if (lane() == 0) slot = tile;
    ring.publish(round);
    return take(round);  // the other lanes must wait for lane 0's write too
  }
  DEV void close(u32 round) { post(round, Tile{}); }
  DEV Tile& take(u32 round) { return tiles[ring.acquire(round)]; }
  DEV const Tile& taken(u32 round) const { return tiles[ring.stage(round)]; }
  DEV void done(u32 round) { ring.release_after_reads(round); }

  template <class Visit> DEV void for_each(Visit visit) {
    for (u32 round = 0;; done(round++)) {
      const Tile& tile = take(round);
      if (tile.blocks == 0) return;
      visit(tile, round);
    }
  }
};

// Claims a forward pass's tiles of ROWS queries, finds their blocks of keys, and queues each before it visits it.
template <int ROWS, int KEYS, int ALIGNMENT, class Visit>
DEV void queue_query_tiles(const Schedule& schedule, const Mask& mask, bool disordered, TileQueue& queue, Visit visit) {
  Scheduler<ROWS, false> scheduler{schedule, mask, queue.claims, disordered};
  u32 round = 0;
  for (Tile tile; scheduler.next(tile); round++) {
    const Range reach = mask.band(tile.sequence).reach<ALIGNMENT>(tile.row, ROWS);
    // Later keys are not read. Rows that see nothing visit one block of no keys, and need no path of their own.
    tile.sequence.keys.length = reach.start + reach.length;
    tile.column = reach.start, tile.blocks = max(ceil_div(reach.length, KEYS), 1);
    visit(queue.post(round, tile));
  }
  queue.close(round);
}
