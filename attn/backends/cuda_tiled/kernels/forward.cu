// Attention's forward pass on Hopper.
//
// Blocks are persistent. In each, one warpgroup loads: a warp each for K, V, Q and the bias, so that none waits
// behind another. GROUPS more warpgroups own 64 queries each and take turns on the tensor cores. In a turn a group
// issues the next block's Q K^T and the last block's P V; then it does the softmax while the others multiply.
// "The next block" may belong to the next tile, so the tensor cores stay busy while a tile's output is stored.
//
// Heads too wide for one block are PAIRED: each of two blocks takes half the columns of Q, K, V and the output. They
// add up their halves of the scores, and from there on each goes as if the head were its half.
#include "query_tile.cuh"
#include "scores.cuh"
#include "softmax.cuh"
#include "timeline.cuh"

constexpr bool TILED = BIAS == TILED_BIAS;
constexpr int LOADER_REGISTERS = GROUPS == 2 ? 40 : 32, COMPUTE_REGISTERS = GROUPS == 2 ? 232 : 160;

struct Columns {
  Operand q, k, v, out;
};

struct Params {
  Columns sides[SIDES];
  Operand bias;
  Mask mask;
  Schedule schedule;
  Scoring scoring;
  Pages pages;
  const float* sinks;
  float *lse, *lse_residual;
  u32* timeline;
  u32 one;

  DEV const Columns& own() const { return sides[side()]; }
};

using QTile = SharedTile<GROUP_ROWS, HEAD_DIM>;
using BiasTile = SharedTile<BLOCK_QUERIES, BLOCK_KEYS>;

struct Shared {
  QTile q[GROUPS];
  SharedTile<BLOCK_KEYS, HEAD_DIM> k[STAGES];
  SharedTile<BLOCK_KEYS, VALUE_DIM> v[STAGES];
  Buffers<BiasTile, TILED ? 2 : 0> bias;
  Staging staging;
  Buffers<PartialSums<BLOCK_KEYS>, PAIRED * COMPUTE_WARPS> mailboxes;
  Buffers<u32[BLOCK_KEYS], DROPOUT ? 2 : 0> key_words;
  Ring<1> q_ring[GROUPS];
  Ring<STAGES> k_ring, v_ring;
  Ring<2> bias_ring, dropout_ring;
  TileQueue queue;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");

// Blocks run from the last keys to the first: the diagonal, which tends to hold a row's maximum, comes first.
DEV int first_key(const Tile& tile, int block) { return tile.column + block * BLOCK_KEYS; }

// The loading warps

// K or V for one tile. Pages are fetched in runs of PAGE_RUN rows, one run a lane.
template <class KvRing, class KvTile>
DEV void load_blocks(const Params& p, const Operand& from, KvRing& ring, KvTile* tiles, u32& step, const Tile& tile,
                     Timeline& timeline) {
  const Range keys = tile.sequence.keys;
  const Slice slice = from.slice(tile.kv_head, keys.start, keys.length);
  for (int block = uniform(tile.blocks) - 1; block >= 0; block--, step++) {
    if constexpr (PAGE_RUN == 0) {
      fill(ring, tiles, step, slice, first_key(tile, block), 0, &timeline);
    } else {
      const int row = lane() * PAGE_RUN, key = first_key(tile, block) + row;
      const int rows = row < BLOCK_KEYS ? clamp(keys.length - key, 0, PAGE_RUN) : 0;
      const int page = rows > 0 ? p.pages.holding(tile.sequence.index, key) : 0;
      const Head head = {page, tile.kv_head.group, tile.kv_head.index};
      KvTile& to = tiles[ring.reserve(step)];
      if (lane() == 0) ring.expect(step, KvTile::BYTES);
      if (row < BLOCK_KEYS) from.slice(head, p.pages.size.remainder(key), rows).load(to, ring.barrier(step), 0, 0, row);
      __syncwarp();
    }
  }
}

// K runs furthest ahead, so its warp claims the tiles: as late as it can, which balances the blocks best.
DEV void schedule_and_load_keys(const Params& p, Shared& shared, Timeline timeline) {
  constexpr int ALIGNMENT = PAGE_RUN > 8 ? PAGE_RUN : 8;
  u32 step = 0;
  queue_query_tiles<BLOCK_QUERIES, BLOCK_KEYS, ALIGNMENT>(p.schedule, p.mask, shared.queue, [&](const Tile& tile) {
    load_blocks(p, p.own().k, shared.k_ring, shared.k, step, tile, timeline);
  });
}

DEV void load_values(const Params& p, Shared& shared, Timeline timeline) {
  u32 step = 0;
  shared.queue.for_each([&](const Tile& tile, u32) {
    load_blocks(p, p.own().v, shared.v_ring, shared.v, step, tile, timeline);
  });
}

DEV void load_queries(const Params& p, Shared& shared) {
  shared.queue.for_each([&](const Tile& tile, u32 round) {
    const Range rows = tile.sequence.queries;
    const Slice queries = p.own().q.slice(tile.query_head, rows.start, rows.length);
    // Q has one buffer, free for only part of a turn: long enough for a load from L2, but not from memory.
    if (round > 0 && ptx::elect_one())
      for (int group = 0; group < GROUPS; group++) queries.prefetch<QTile>(tile.row + group * GROUP_ROWS);
    for (int group = 0; group < GROUPS; group++)
      fill(shared.q_ring[group], &shared.q[group], round, queries, tile.row + group * GROUP_ROWS);
  });
}

DEV void load_bias_and_dropout(const Params& p, Shared& shared) {
  u32 step = 0;
  shared.queue.for_each([&](const Tile& tile, u32) {
    if constexpr (TILED || DROPOUT)
      for (int block = uniform(tile.blocks) - 1; block >= 0; block--, step++) {
        if constexpr (TILED) {
          const Slice bias = p.bias.slice(tile.query_head, tile.sequence.queries.start, tile.sequence.queries.length);
          fill(shared.bias_ring, &shared.bias[0], step, bias, tile.row, first_key(tile, block));
        }
        if constexpr (DROPOUT) {
          u32* words = shared.key_words[shared.dropout_ring.reserve(step)];
          for (int j = lane(); j < BLOCK_KEYS; j += LANES)
            words[j] = Dropout::key_word(p.scoring, tile, 0, first_key(tile, block) + j);
          shared.dropout_ring.publish(step);
        }
      }
  });
}

// The computing warps

struct Attender {
  const Params& p;
  Shared& shared;
  Timeline timeline;
  const int warp, group = warp / 4;  // among the computing ones
  const Turns<GROUPS> turns{group};

  u32 round = 0, step = 0;  // the tile and the block whose scores are newest
  const Tile* tile;
  int key, blocks_left;
  int2 interior;
  u32 query_words[2];

  Packed<HELD_COLUMNS ? HELD_COLUMNS : 16> held_q;
  Accumulator<BLOCK_KEYS> scores;
  Packed<BLOCK_KEYS> probs;
  Accumulator<VALUE_DIM> out;
  Softmax softmax;

  DEV void run() {
    if (!open_tile()) return;
    issue_scores(), turns.pass();
    await(scores), prepare_scores();
    softmax.start(scores), first_probabilities();

    for (;;) {
      bool has_output = false;
      for (; blocks_left > 0; has_output = true) {
        step++, blocks_left--, key -= BLOCK_KEYS;
        issue_both(has_output);
        await<1>(scores), prepare_scores();
        if constexpr (OVERLAP) await_output_behind_softmax();
        else await_output(), later_probabilities(probs);
      }
      const Tile& finished = *tile;
      const Softmax totals = softmax;
      step++, round++;
      if (!open_tile()) {
        turns.take(), issue_output(has_output), turns.pass();
        await_output(), store(finished, totals);
        return ptx::tma_wait_until_read();
      }
      issue_both(has_output);
      await<1>(scores), prepare_scores(), softmax.start(scores);
      await_output(), store(finished, totals), first_probabilities();
    }
  }

  DEV int first_row(const Tile& of) const { return of.row + warp * WARP_ROWS; }

  DEV bool open_tile() {
    timeline.mark(WAIT);
    tile = &shared.queue.take(round);
    blocks_left = uniform(tile->blocks) - 1;
    if (blocks_left < 0) return false;
    key = first_key(*tile, blocks_left);
    interior = p.mask.band(tile->sequence).interior(first_row(*tile));
    if constexpr (DROPOUT)
      UNROLL for (int half = 0; half < 2; half++)
        query_words[half] = Dropout::query_word(p.scoring, *tile, 0, first_row(*tile) + row_in_warp(half));
    shared.q_ring[group].acquire(round);
    if constexpr (HELD_COLUMNS > 0) held_q.load(shared.q[group], warp % 4 * WARP_ROWS);
    return true;
  }

  DEV void issue_scores() {
    timeline.mark(WAIT);
    if constexpr (PAIRED) shared.mailboxes[warp].invite();
    // Looked up each time for wide heads, whose many descriptors would spill if they were hoisted out of the loop.
    const Descriptor queries(shared.q[HEAD_DIM > 128 ? uniform(group) : group]);
    const Descriptor keys(shared.k[shared.k_ring.acquire(step)]);
    turns.take();
    timeline.mark(MULTIPLY);
    multiply_transposed<HELD_COLUMNS>(scores, queries, keys, held_q.x);
  }

  DEV void issue_output(bool has_output) {
    multiply_add(out, probs, Descriptor(shared.v[shared.v_ring.acquire(step - 1)]), has_output);
  }

  DEV void issue_both(bool has_output) { issue_scores(), issue_output(has_output), turns.pass(); }

  DEV void await_output() {
    await(out), probs.pin();
    shared.v_ring.release(step - 1);
  }

  // P V still reads the old probabilities, so the new ones need registers of their own.
  DEV void await_output_behind_softmax() {
    Packed<BLOCK_KEYS> fresh;
    later_probabilities(fresh), await_output();
    // ptxas would do away with a plain copy, by waiting before the softmax.
    UNROLL for (int w = 0; w < probs.SIZE; w++) probs[w] = fresh[w] * p.one;
  }

  DEV void prepare_scores() {
    shared.k_ring.release(step);
    if (blocks_left == 0) shared.q_ring[group].release(round);
    if constexpr (PAIRED) shared.mailboxes[warp].give(scores, step), shared.mailboxes[warp].add_to(scores, step);
    scale_scores(scores, p.scoring, [](int, float, float) {});
    if constexpr (TILED) {
      Packed<BLOCK_KEYS> bias;
      bias.load(shared.bias[shared.bias_ring.acquire(step)], warp * WARP_ROWS), scores += bias;
      shared.bias_ring.release_to_tma(step);
    }
    add_terms(scores, p.scoring, Place<false>{*tile, 0, first_row(*tile), key});
    if (key + BLOCK_KEYS > interior.y || LEFT_BOUND && key < interior.x)
      p.mask.band(tile->sequence).hide<LEFT_BOUND, false>(scores, first_row(*tile), key);
  }

  // Runs `exponentiate(scale, kept)` with this block's dropout.
  template <class Exponentiate> DEV void with_dropout(Exponentiate exponentiate) {
    timeline.mark(SOFTMAX);
    const u32* words = DROPOUT ? shared.key_words[shared.dropout_ring.acquire(step)] + first_column() : nullptr;
    exponentiate(p.scoring.unit() * LOG2_E, [&](int i, float probability) {
      const bool kept = !DROPOUT || Dropout::keeps(p.scoring, query_words[scores.half(i)], words[scores.column(i)]);
      return kept ? probability : 0.f;
    });
    if constexpr (DROPOUT) shared.dropout_ring.release_after_reads(step);
  }
  DEV void first_probabilities() {
    with_dropout([&](float scale, auto kept) { softmax.add_carefully(scores, probs, scale, kept); });
  }
  DEV void later_probabilities(Packed<BLOCK_KEYS>& to) {
    with_dropout([&](float scale, auto kept) { softmax.add<OVERLAP>(scores, to, out, scale, kept); });
  }

  DEV void store(const Tile& finished, const Softmax& totals) {
    timeline.mark(STORE);
    const Range queries = finished.sequence.queries;
    const int row = first_row(finished);
    const float sink = SINKS ? p.sinks[finished.head] : -INF, kept = DROPOUT ? p.scoring.keep_scale : 1.f;
    const RowTotals total[2] = {totals.finish(0, p.scoring.unit(), sink), totals.finish(1, p.scoring.unit(), sink)};
    const float factor[2] = {total[0].inverse * kept, total[1].inverse * kept};
    store_output(out, factor, shared.staging[warp], p.own().out, finished, queries, row);

    // After the output, whose fence would otherwise wait for these stores.
    store_by_row(p.lse, total[0].lse, total[1].lse, p.scoring, p.mask, finished, queries, row);
    if constexpr (BIAS != NO_BIAS)
      store_by_row(p.lse_residual, total[0].residual, total[1].residual, p.scoring, p.mask, finished, queries, row);
    shared.queue.done(round - 1);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attn_forward(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    for (auto& ring : shared.q_ring) ring.init(1, 4);
    shared.k_ring.init(1, COMPUTE_WARPS), shared.v_ring.init(1, COMPUTE_WARPS);
    shared.bias_ring.init(1, LANES * COMPUTE_WARPS), shared.dropout_ring.init(LANES, LANES * COMPUTE_WARPS);
    for (int warp = 0; warp < PAIRED * COMPUTE_WARPS; warp++) shared.mailboxes[warp].init();
    shared.queue.init(COMPUTE_WARPS + 3);
  }
  open_pipelines();

  const int warp = warp_index();
  const Timeline timeline{p.timeline};
  if (warp < 4) {
    ptx::set_registers<LOADER_REGISTERS>();
    if (warp == 0) schedule_and_load_keys(p, shared, timeline);
    else if (warp == 1) load_values(p, shared, timeline);
    else if (warp == 2) load_queries(p, shared);
    else load_bias_and_dropout(p, shared);
  } else {
    ptx::set_registers<COMPUTE_REGISTERS>();
    Attender{p, shared, timeline, warp - 4}.run();
  }
}
