// Attention's forward pass on Hopper.
//
// Blocks are persistent. In each, one warpgroup is the producer: a warp each loads K, V, Q and the bias, so that none
// waits behind another. GROUPS consumer warpgroups own 64 queries each and ping-pong on the tensor cores. In its turn a
// group issues the next block's Q K^T and the last block's P V; then it does the softmax while the others multiply.
// "The next block" may belong to the next tile, so the tensor cores stay busy while a tile's output is stored.
//
// Heads too wide for one block are CLUSTERED: each of two blocks takes half the columns of Q, K, V and the output. They
// add up their halves of the scores, and from there on each goes as if the head were its half.
//
// K and V are GATHERED where TMA cannot bring them. All four producer warps then take part, beside their other work.
// If many tiles read the same keys, a kernel before this one gathers them instead, and they come COPIED.
//
// Where few queries would leave the GPU idle, each tile takes one of several SPLITS of the keys, and a second kernel
// combines them.
#include "common/combine.cuh"
#include "common/key_facts.cuh"
#include "sm90/gathered_blocks.cuh"
#include "sm90/key_copies.cuh"
#include "sm90/query_tile.cuh"

constexpr int BLOCKS_IN_A_SUM = LONG_SUM / BLOCK_KEYS;
constexpr int PRODUCER_REGISTERS = GROUPS == 2 ? 40 : 32, CONSUMER_REGISTERS = GROUPS == 2 ? 232 : 160;

struct Columns {
  Operand q, k, v, out;
};

struct Params {
  Columns ranks[CLUSTER_SIZE];
  Operand bias;
  Mask mask;
  BlockMask block_mask;
  Schedule schedule;
  Scoring scoring;
  Pages pages;
  const float* sinks;
  float *lse, *lse_residual;
  u32* timeline;
  u32 one;
  Strided k_scales, v_scales;

  DEV const Columns& own() const { return ranks[cta_rank()]; }
};

using QTile = SharedTile<GROUP_ROWS, HEAD_DIM>;
using KTile = SharedTile<BLOCK_KEYS, HEAD_DIM>;
using VTile = SharedTile<BLOCK_KEYS, VALUE_DIM>;
using BiasTile = SharedTile<BLOCK_QUERIES, BLOCK_KEYS>;

struct Shared {
  QTile q[GROUPS];
  KTile k[STAGES];
  VTile v[STAGES];
  Buffers<BiasTile, TILED ? 2 : 0> bias;
  Staging staging;
  Buffers<PartialSums<BLOCK_KEYS>, CLUSTERED * CONSUMER_WARPS> mailboxes;
  Buffers<KeyFacts<CONSUMER_WARPS>, KEY_FACTS ? 2 : 0> facts;
  Pipeline<1> q_pipeline[GROUPS];
  Pipeline<STAGES> k_pipeline, v_pipeline;
  Pipeline<2> bias_pipeline, facts_pipeline;
  TileQueue queue;
  u64 landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");

// Blocks run from the last keys to the first: the diagonal, which tends to hold a row's maximum, comes first.
DEV int first_key(const Params& p, const Tile& tile, int block) {
  return p.schedule.column_of<BLOCK_KEYS>(tile, block);
}

// The producer warps

// K or V for one tile, with zeros for the first `erased` keys. Pages come in runs of PAGE_RUN rows, of which each lane
// looks one up, a block ahead. Calls `on_missing` before it hands on a block whose table names no page.
template <class KvPipeline, class KvTile, class OnMissing>
DEV void load_blocks(const Params& p, const Operand& from, KvPipeline& pipeline, KvTile* tiles, u32& step,
                     const Tile& tile, RowEraser& eraser, int erased, Timeline& timeline, OnMissing on_missing) {
  const Range keys = tile.sequence.keys;
  const auto slice = [&](int batch, int start, int length) {
    return from.slice({batch, tile.kv_head.group, tile.kv_head.index}, start, length);
  };
  int block = uniform(tile.blocks) - 1;
  if constexpr (PAGE_RUN == 0) {
    const Slice whole = slice(COPIED && PAGED ? tile.sequence.index : tile.kv_head.batch, keys.start, keys.length);
    for (; block >= 0; block--, step++) {
      const int first = first_key(p, tile, block);
      eraser.fill(pipeline, tiles, step, block == 0 ? erased : 0, [&](KvTile& to, u32 barrier) {
        timeline.mark(LOAD);
        if (ptx::elect_one()) whole.load(to, barrier, first);
        timeline.mark(WAIT);
      });
    }
  } else {
    int key, rows, page;
    const auto look_up = [&](int of_block) {
      key = first_key(p, tile, of_block) + lane() * PAGE_RUN;
      // A listed block may start some pages before the window, and those may have been freed.
      const bool is_seen = !(LISTED && LEFT_BOUND) || key + PAGE_RUN > p.mask.band(tile.sequence).seen().start;
      rows = lane() * PAGE_RUN < BLOCK_KEYS && is_seen ? clamp(keys.length - key, 0, PAGE_RUN) : 0;
      page = rows > 0 ? p.pages.id(tile.sequence.index, key) : 0;
    };
    for (look_up(block); block >= 0; block--, step++) {
      const bool missing = __any_sync(ALL_LANES, !p.pages.exists(page));
      if (missing) on_missing();
      const Slice own = slice(missing ? 0 : page, p.pages.size.remainder(key), rows);
      if (block > 0) look_up(block - 1);
      eraser.fill(pipeline, tiles, step, block == 0 ? erased : 0, [&](KvTile& to, u32 barrier) {
#pragma unroll 1
        for (int run = 0; run * PAGE_RUN < BLOCK_KEYS; run++)
          if (const Slice one = own.of_lane(run); ptx::elect_one()) one.load(to, barrier, 0, 0, run * PAGE_RUN);
      });
    }
  }
}

// K runs furthest ahead, so its warp claims the tiles: as late as it can, which balances the blocks best.
DEV void schedule_and_load_keys(const Params& p, Shared& shared, bool disordered, Timeline timeline) {
  constexpr int ALIGNMENT = PAGE_RUN > 8 ? PAGE_RUN : 8;
  RowEraser unused{shared.landed};  // the mask replaces a hidden key's score, whatever it was
  u32 step = 0;
  const auto load = [&](Tile& tile) {
    load_blocks(p, p.own().k, shared.k_pipeline, shared.k, step, tile, unused, 0, timeline, [&] {
      if (lane() == 0) tile.sequence.bad_tables = true;
    });
  };
  queue_query_tiles<BLOCK_QUERIES, BLOCK_KEYS, ALIGNMENT>(p.schedule, p.mask, disordered, shared.queue, load);
}

DEV void load_values(const Params& p, Shared& shared, Timeline timeline) {
  RowEraser eraser{shared.landed};
  u32 step = 0;
  shared.queue.for_each([&](const Tile& tile, u32) {
    const int behind_window = uniform(p.mask.band(tile.sequence).seen().start - first_key(p, tile, 0));
    load_blocks(p, p.own().v, shared.v_pipeline, shared.v, step, tile, eraser, behind_window, timeline, [] {});
  });
}

DEV void load_queries(const Params& p, Shared& shared, const Tile& tile, u32 round) {
  const Range rows = tile.sequence.queries;
  const Slice queries = p.own().q.slice(tile.query_head, rows.start, rows.length);
  // Q has one buffer, free for only part of a turn: long enough for a load from L2, but not from memory.
  if (round > 0 && ptx::elect_one())
    for (int group = 0; group < GROUPS; group++) queries.prefetch<QTile>(tile.row + group * GROUP_ROWS);
  for (int group = 0; group < GROUPS; group++)
    fill(shared.q_pipeline[group], &shared.q[group], round, queries, tile.row + group * GROUP_ROWS);
}

DEV void load_key_facts(const Params& p, Shared& shared, const Tile& tile, int block, u32 step) {
  const int first = first_key(p, tile, block);
  KeyTerms terms;
  terms.read(p.scoring, tile, first);
  const bool has_terms = terms.any();

  auto& facts = shared.facts[shared.facts_pipeline.reserve(step)];
  if constexpr (LISTED)
    facts.bits[0].fetch(p.block_mask, tile.mask_head(), tile.row, first, p.schedule.is_partial(tile, block));
  facts.write(terms, has_terms, p.scoring, tile, first);
  if constexpr (RULE) ptx::arrive_after_copies(shared.facts_pipeline.barrier(step));
  shared.facts_pipeline.publish(step);
}

DEV void load_bias_and_key_facts(const Params& p, Shared& shared, const Tile& tile, int block, u32 step) {
  if constexpr (TILED) {
    const Slice bias = p.bias.slice(tile.query_head, tile.sequence.queries.start, tile.sequence.queries.length);
    fill(shared.bias_pipeline, &shared.bias[0], step, bias, tile.row, first_key(p, tile, block));
  }
  if constexpr (KEY_FACTS) load_key_facts(p, shared, tile, block, step);
}

DEV void load_bias_and_key_facts(const Params& p, Shared& shared) {
  u32 step = 0;
  shared.queue.for_each([&](const Tile& tile, u32) {
    if constexpr (TILED || KEY_FACTS)
      for (int block = uniform(tile.blocks) - 1; block >= 0; block--, step++)
        load_bias_and_key_facts(p, shared, tile, block, step);
  });
}

using KeyGatherer = BlockGatherer<KTile, KEY_FORMAT, KEY_GROUPS, KEY_COEFFICIENT>;
using ValueGatherer = BlockGatherer<VTile, VALUE_FORMAT, VALUE_GROUPS, VALUE_COEFFICIENT>;

// Warps 0 and 2 take K, and the other two V. Q follows a tile's first K, whose buffer comes free before its own.
DEV void gather_and_load(const Params& p, Shared& shared, bool disordered, int warp) {
  const KeyTables tables{p.schedule, p.mask, p.pages};
  u32 step = 0;
  const auto gather_keys = [&](Tile& tile, auto after_block) {
    KeyGatherer keys{tables, p.own().k.tensor, p.k_scales, tile, warp / 2};
    keys.fill(shared.k_pipeline, shared.k, step, [](int) {}, after_block);
  };
  if (warp == 0) {
    const auto load = [&](Tile& tile) { gather_keys(tile, [](int) {}); };
    queue_query_tiles<BLOCK_QUERIES, BLOCK_KEYS, 8>(p.schedule, p.mask, disordered, shared.queue, load);
  } else if (warp == 2) {
    shared.queue.for_each([&](Tile& tile, u32 round) {
      gather_keys(tile, [&](int block) { if (block == tile.blocks - 1) load_queries(p, shared, tile, round); });
    });
  } else {
    shared.queue.for_each([&](Tile& tile, u32) {
      const auto load_others = [&](int block) { if (warp == 3) load_bias_and_key_facts(p, shared, tile, block, step); };
      ValueGatherer values{tables, p.own().v.tensor, p.v_scales, tile, warp / 2};
      values.fill(shared.v_pipeline, shared.v, step, load_others, [](int) {});
    });
  }
  ptx::wait_for_copies();
}

// The consumer warps

struct Consumer {
  using Probabilities = Packed<BLOCK_KEYS>;

  const Params& p;
  Shared& shared;
  Timeline timeline;
  const int warp, group = warp / 4;  // among the consumers
  const PingPong<GROUPS> ping_pong{group};

  u32 round = 0, step = 0;  // the tile and the block whose scores are newest
  int key, blocks_left;
  int2 interior;
  u32 query_words[2];
  float key_scale;

  Packed<HELD_COLUMNS ? HELD_COLUMNS : 16> held_q;
  Accumulator<BLOCK_KEYS> scores;
  Probabilities probs;
  Accumulator<VALUE_DIM> out;
  SpeculativeSoftmax softmax;

  DEV void run() {
    SetAside<VALUE_DIM> earlier;
    if (!open_tile()) return;
    issue_scores();
    ping_pong.signal();
    await(scores);
    prepare_scores();
    softmax.start(scores);
    first_probabilities();

    for (;;) {
      bool has_output = false;
      while (blocks_left > 0) {
        if constexpr (OVERLAP) {
          // P V still reads the old probabilities during the softmax, so two sets of registers take turns.
          Probabilities other;
          add_block(probs, other, has_output, earlier);
          if (blocks_left > 0) add_block(other, probs, has_output, earlier);
          // ptxas would do away with a plain copy, by waiting before the softmax.
          else UNROLL for (int w = 0; w < probs.SIZE; w++) probs[w] = other[w] * p.one;
        } else {
          add_block(probs, probs, has_output, earlier);
        }
      }
      const Softmax totals = softmax;
      const auto store = [&] {
        const Tile& finished = shared.queue.taken(round - 1);
        if constexpr (LONG_SUMS)
          if (BLOCKS_IN_A_SUM < uniform(finished.blocks) - 1) earlier.add_to(out, totals, to_log2());
        store_results(finished, totals);
      };
      step++, round++;
      if (!open_tile()) {
        admit_gathered();
        ping_pong.wait();
        issue_output(probs, has_output);
        ping_pong.signal();
        await_output(probs);
        store();
        return ptx::tma_wait_until_read();
      }
      issue_both(probs, has_output);
      await<1>(scores);
      prepare_scores();
      softmax.start(scores);
      await_output(probs);
      store();
      first_probabilities();
    }
  }

  DEV const Tile& tile() const { return shared.queue.taken(round); }
  DEV int first_row(const Tile& of) const { return of.row + warp * WARP_ROWS; }

  DEV bool open_tile() {
    timeline.mark(WAIT);
    blocks_left = uniform(shared.queue.take(round).blocks) - 1;
    if (blocks_left < 0) return false;
    key = first_key(p, tile(), blocks_left);
    interior = p.mask.band(tile().sequence).interior(first_row(tile()));
    if constexpr (DROPOUT)
      UNROLL for (int half = 0; half < 2; half++)
        query_words[half] = Dropout::query_word(p.scoring, tile(), 0, first_row(tile()) + row_in_warp(half));
    if constexpr (KeyGatherer::BY_HEAD) key_scale = KeyGatherer::left_over(p.k_scales, tile());
    shared.q_pipeline[group].acquire(round);
    // The warp afresh, or these addresses are worked out once and spilled.
    if constexpr (HELD_COLUMNS > 0) held_q.load(shared.q[group], uniform(warp) % 4 * WARP_ROWS);
    return true;
  }

  // Gathered numbers come with no fence of their writers'. One serves K and V, before any product that it would await.
  DEV void admit_gathered() {
    if constexpr (GATHERED && !(KeyGatherer::CODED && ValueGatherer::CODED)) {
      if (step > 0) shared.v_pipeline.acquire(step - 1);
      ptx::fence_async();
    }
  }

  DEV void issue_scores() {
    timeline.mark(WAIT);
    if constexpr (CLUSTERED) shared.mailboxes[warp].invite();
    // Looked up each time for wide heads, whose many descriptors would spill if they were hoisted out of the loop.
    const Descriptor queries(shared.q[HEAD_DIM > 128 ? uniform(group) : group]);
    const Descriptor keys(shared.k[shared.k_pipeline.acquire(step)]);
    admit_gathered();
    ping_pong.wait();
    timeline.mark(MULTIPLY);
    multiply_transposed<HELD_COLUMNS>(scores, queries, keys, held_q.x);
  }

  DEV void issue_output(Probabilities& from, bool has_output) {
    multiply_add(out, from, Descriptor(shared.v[shared.v_pipeline.acquire(step - 1)]), has_output);
  }

  DEV void issue_both(Probabilities& from, bool has_output) {
    issue_scores();
    issue_output(from, has_output);
    ping_pong.signal();
  }

  DEV void await_output(Probabilities& from) {
    await(out);
    from.pin();
    shared.v_pipeline.release(step - 1);
  }

  // Adds the last block's P V to the output, and takes the next block as far as its probabilities.
  DEV void add_block(Probabilities& last, Probabilities& next, bool& has_output, SetAside<VALUE_DIM>& earlier) {
    step++, blocks_left--;
    key = LISTED ? first_key(p, tile(), blocks_left) : key - BLOCK_KEYS;
    issue_both(last, has_output);
    await<1>(scores);
    prepare_scores();
    if constexpr (!OVERLAP) await_output(last);
    const Rescale change = later_probabilities(next);
    if constexpr (OVERLAP) await_output(last);
    if (change.needed) out.scale_rows(change.factor);
    has_output = true;
    if (LONG_SUMS && blocks_left % BLOCKS_IN_A_SUM == 0 && blocks_left > 0) {
      if (blocks_left + BLOCKS_IN_A_SUM < uniform(tile().blocks) - 1) earlier.add_to(out, softmax, to_log2());
      earlier.take(out, softmax);
      has_output = false;
    }
  }

  DEV void prepare_scores() {
    shared.k_pipeline.release(step);
    if (blocks_left == 0) shared.q_pipeline[group].release(round);
    if constexpr (CLUSTERED) {
      shared.mailboxes[warp].give(scores, step);
      shared.mailboxes[warp].add_to(scores, step);
    }
    if constexpr (KeyGatherer::BY_HEAD) scores.scale_rows({key_scale, key_scale});
    scale_scores(scores, p.scoring, [](int, float, float) {});
    if constexpr (TILED) {
      Packed<BLOCK_KEYS> bias;
      bias.load(shared.bias[shared.bias_pipeline.acquire(step)], warp * WARP_ROWS);
      scores += bias;
      shared.bias_pipeline.release_to_tma(step);
    }
    const Place<false> place{tile(), 0, first_row(tile()), key};
    add_terms(scores, p.scoring, place);
    if constexpr (KEY_TERMS) acquire_facts().add_terms_to(scores);
    modify_scores(scores, p.scoring, place, [](int, float, float) {});
    hide_unkept(scores, p.scoring, place);
    if constexpr (LISTED) acquire_facts().bits[0].hide(scores, warp, key);
    if constexpr (MASKED_BY_FACTS && !DROPOUT) shared.facts_pipeline.release_after_reads(step);
    if (key + BLOCK_KEYS > interior.y || LEFT_BOUND && key < interior.x)
      p.mask.band(tile().sequence).hide<LEFT_BOUND, false>(scores, first_row(tile()), key);
  }

  DEV KeyFacts<CONSUMER_WARPS>& acquire_facts() { return shared.facts[shared.facts_pipeline.acquire(step)]; }

  // Runs `exponentiate(scale, kept)` with this block's dropout.
  template <class Exponentiate> DEV void with_dropout(Exponentiate exponentiate) {
    timeline.mark(SOFTMAX);
    const u32* words = DROPOUT ? acquire_facts().dropout_words + first_column() : nullptr;
    exponentiate(to_log2(), [&](int i, float probability) {
      const bool kept = !DROPOUT || Dropout::keeps(p.scoring, query_words[scores.half(i)], words[scores.column(i)]);
      return kept ? probability : 0.f;
    });
    if constexpr (DROPOUT) shared.facts_pipeline.release_after_reads(step);
  }
  DEV void first_probabilities() {
    with_dropout([&](float scale, auto kept) { softmax.add_exactly(scores, probs, scale, kept); });
  }
  DEV Rescale later_probabilities(Probabilities& to) {
    const bool first_keys = LISTED ? key == 0 : !LEFT_BOUND && blocks_left == 0;
    Rescale change;
    with_dropout([&](float scale, auto kept) { change = softmax.add(scores, to, scale, kept, first_keys); });
    return change;
  }
  DEV float to_log2() const { return p.scoring.unit() * LOG2_E; }

  DEV void store_results(const Tile& finished, const Softmax& totals) {
    timeline.mark(STORE);
    const Range queries = finished.sequence.queries;
    const int row = first_row(finished);
    const float sink = sink_of<PAGED>(p.sinks, finished);
    const float scale = ValueGatherer::left_over(p.v_scales, finished) * (DROPOUT ? p.scoring.keep_scale : 1.f);
    const RowTotals total[2] = {totals.finish(0, p.scoring.unit(), sink), totals.finish(1, p.scoring.unit(), sink)};
    const float factor[2] = {total[0].inverse * scale, total[1].inverse * scale};
    // The warp afresh, or staging's addresses are worked out once and spilled.
    store_output(out, factor, shared.staging[uniform(warp)], p.own().out, finished, queries, row);

    // After the output, whose fence would otherwise wait for these stores.
    store_by_row(p.lse, total[0].lse, total[1].lse, p.scoring, p.mask, finished, queries, row);
    if constexpr (HUGE_TERMS || SPLITS)
      store_by_row(p.lse_residual, total[0].residual, total[1].residual, p.scoring, p.mask, finished, queries, row);
    shared.queue.done(round - 1);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attn_forward(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const bool disordered = p.mask.is_disordered();
  if (threadIdx.x == 0) {
    ptx::barrier_init(address(shared.landed), 1);
    for (auto& pipeline : shared.q_pipeline) pipeline.init(1, 4);
    shared.k_pipeline.init(GATHERED ? KeyGatherer::ARRIVALS : 1, CONSUMER_WARPS);
    shared.v_pipeline.init(GATHERED ? ValueGatherer::ARRIVALS : 1, CONSUMER_WARPS);
    shared.bias_pipeline.init(1, LANES * CONSUMER_WARPS);
    shared.facts_pipeline.init(LANES * (1 + RULE), LANES * CONSUMER_WARPS);
    for (int warp = 0; warp < CLUSTERED * CONSUMER_WARPS; warp++) shared.mailboxes[warp].init();
    shared.queue.init(CONSUMER_WARPS + 3);
  }
  open_pipelines();

  const int warp = warp_index();
  const Timeline timeline{p.timeline};
  if (warp < 4) {
    ptx::set_registers<PRODUCER_REGISTERS>();
    if constexpr (GATHERED) gather_and_load(p, shared, disordered, warp);
    else if (warp == 0) schedule_and_load_keys(p, shared, disordered, timeline);
    else if (warp == 1) load_values(p, shared, timeline);
    else if (warp == 2) shared.queue.for_each([&](Tile& tile, u32 round) { load_queries(p, shared, tile, round); });
    else load_bias_and_key_facts(p, shared);
  } else {
    ptx::set_registers<CONSUMER_REGISTERS>();
    Consumer{p, shared, timeline, warp - 4}.run();
  }
}
