// Attention's backward pass on Hopper: five products for each block of scores.
//
// A tile is a run of keys, whose dK and dV stay in registers while the queries that see them stream past, head after
// head of those that share the keys. Scores are held transposed, keys by queries, so that P and dS feed their
// products straight from registers:
//
//     S = K Q^T     P = exp(S - lse)     dV += P dO     dP = V dO^T     dS = P (dP - delta)     dK += dS Q
//
// Two warpgroups do that, on 64 keys each. For wide heads one group's registers cannot hold both sums, so the two
// SPLIT the work on the same keys: one takes the left half of that line, and the other the right. A third group gets
// dS through shared memory, multiplies dQ = dS^T K and adds it to sums in global memory. A fourth loads.
//
// On so few keys at a time, those additions would be more than L2 can take. Where there is room, blocks are then
// CLUSTERED: two take neighbouring keys and trade their dS, and each makes half of dQ from the keys of both.
//
// dK and dV leave through Q's and dO's buffers (write_back.cuh), unless tiles with SHARED_KEYS add to them in memory.
// L2 is told of each block's last use, since what else it evicts would be the sums.
//
// Where nothing comes between a product and the subtraction after it, the kernel FOLDS lse and delta into the product.
//
// When ORDERED, the tiles of a head add to each block of dQ one after the other, so that the result is repeatable. The
// first then stores in place of adding, which spares a pass over the sums. Where the last ROUNDS the sum that spares
// another, but slows that tile down. The last keys go first: under a band their tile meets each block of queries sooner
// than its neighbour does, which then has no need to wait.
#include "common/gradients.cuh"
#include "sm90/operand.cuh"
#include "sm90/sums.cuh"
#include "sm90/tile_queue.cuh"
#include "sm90/write_back.cuh"

#include "common/row_passes.cuh"

constexpr int BLOCK_KEYS = SPLIT ? GROUP_ROWS : 2 * GROUP_ROWS, KEY_WARPS = 8, QUERY_WARPS = 4;
constexpr int TILE_KEYS = CLUSTER_SIZE * BLOCK_KEYS;
constexpr int WARPS_PER_PRODUCT = BLOCK_KEYS / WARP_ROWS;
constexpr int LENT_STEPS = SHARED_KEYS ? 0 : BLOCK_KEYS / BLOCK_QUERIES;  // of Q's and dO's pipelines, after each tile
constexpr int KEY_REGISTERS = (512 - PRODUCER_REGISTERS - QUERY_REGISTERS) / 2;
static_assert(!SPLIT || LEARNED_LOADS == 0, "captured tensors' gradients need the scores and dP in one warp");
static_assert(!(FOLDS_LSE && TRUE_SCORES) && !(FOLDS_DELTA && (DROPOUT || SPLIT)), "these come between");
static_assert(!ORDERED || !LISTED, "only a band tells a tile which of its neighbours visit a block");
static_assert(SHARED_KEYS || BLOCK_KEYS % BLOCK_QUERIES == 0, "dK and dV leave in whole buffers of Q and dO");
static_assert(ORDERED || !ROUNDS, "or no tile is the last");
static_assert(!CLUSTERED || BLOCK_QUERIES == CHUNK, "a warp's rows of dS must lie in one piece");

struct Params {
  Operand q, k, v, dout, bias, dk, dv;
  Mask mask;
  BlockMask block_mask;
  Schedule schedule;
  Scoring scoring;
  Strided dq;
  QuerySums dq_sums;
  Semaphores dq_semaphores, dkv_semaphores;  // the second are null unless that order matters
  int split_queries;
  BiasSums dbias;
  const float *lse, *lse_residual, *delta;
  u32* timeline;
};

using KTile = SharedTile<BLOCK_KEYS, HEAD_DIM>;
using VTile = SharedTile<BLOCK_KEYS, VALUE_DIM>;
using DqKeys = SharedTile<TILE_KEYS, DQ_COLUMNS>;  // without a peer, K's own tile

struct Shared {
  KTile k[K_STAGES];
  VTile v[V_STAGES];
  SharedTile<BLOCK_QUERIES, HEAD_DIM> q[Q_STAGES];
  SharedTile<BLOCK_QUERIES, VALUE_DIM> dout[DOUT_STAGES];
  Buffers<SharedTile<BLOCK_QUERIES, BLOCK_KEYS>, TILED ? 2 : 0> bias;
  QueryFacts facts[Q_STAGES];
  Buffers<ColumnTerms<BLOCK_QUERIES>, FOLDS_LSE * Q_STAGES> lse_terms;
  Buffers<ColumnTerms<BLOCK_QUERIES>, FOLDS_DELTA * Q_STAGES> delta_terms;
  Buffers<BlockBits<WARPS_PER_PRODUCT, BLOCK_QUERIES>, LISTED ? 2 : 0> bits;
  Pipeline<K_STAGES> k_pipeline;
  Pipeline<V_STAGES> v_pipeline;
  Pipeline<Q_STAGES> q_pipeline;  // of `facts` and the terms too
  Pipeline<DOUT_STAGES> dout_pipeline;
  ClusterPipeline<DS_STAGES> ds_pipeline;
  Pipeline<DS_STAGES> weights_pipeline;  // when SPLIT, a buffer carries the weights before it carries dS
  Pipeline<1> dq_keys_pipeline;
  Pipeline<2> bias_pipeline, bits_pipeline;
  Pipeline<2> turn_pipeline;  // filled when a block may be added to dQ, and drained when it has been
  Destination dk_destinations[Q_STAGES], dv_destinations[DOUT_STAGES];
  TileQueue queue;
  u64 landed;
  Buffers<DqKeys, CLUSTERED> dq_keys;  // here it costs no padding if it is absent
  // After the terms, of which compute-sanitizer counts twice the bytes: it ignores their stride of 0.
  SharedTile<TILE_KEYS, BLOCK_QUERIES> ds[DS_STAGES];

  DEV auto& pipeline_of_dq_keys() {
    if constexpr (CLUSTERED) return dq_keys_pipeline;
    else return k_pipeline;
  }
  DEV const DqKeys& keys_for_dq(u32 round) {
    if constexpr (CLUSTERED) return dq_keys[0];
    else return (const DqKeys&)k[uniform(k_pipeline.stage(round))];
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");

// Calls `visit(head, query, is_partial)` for each block of a tile, with the head counted from the tile's first.
template <class Visit> DEV void for_each_block(const Params& p, const Tile& tile, u32& step, Visit visit) {
  constexpr int STRIDE = LISTED ? 1 : BLOCK_QUERIES;
  const int first = tile.column, end = first + tile.blocks * STRIDE;
  int head = 0, at = first;
#pragma unroll 1
  do {
    const ListItem item = LISTED ? p.schedule.lists.items[at] : ListItem{};
    visit(head, LISTED ? item.block() * BLOCK_QUERIES : at, item.is_partial());
    step++, at += STRIDE;
    if (at == end) head++, at = first;
  } while (head < p.schedule.head_step);
}

DEV Slice query_slice(const Operand& of, const Tile& tile, int head) {
  return of.slice(tile.query_head.plus(head), tile.sequence.queries.start, tile.sequence.queries.length);
}

// The producer warps

DEV void load_bias(const Params& p, Shared& shared, const Tile& tile, int head, int query, u32 step) {
  if constexpr (TILED)
    fill(shared.bias_pipeline, &shared.bias[0], step, query_slice(p.bias, tile, head), query, tile.row);
}

DEV void schedule_and_load_queries(const Params& p, Shared& shared, Timeline timeline) {
  // Disordered tables need no care here: they gave a NaN LSE.
  Scheduler<TILE_KEYS, true, Claims, ORDERED> scheduler{p.schedule, p.mask, shared.queue.claims, false};
  WriteBack q{shared.q_pipeline, shared.q, shared.dk_destinations, p.dk.map};
  WriteBack dout{shared.dout_pipeline, shared.dout, shared.dv_destinations, p.dv.map};
  u32 round = 0, step = 0;  // counts the lent steps too
  // Only once the next tile is queued, so that its keys load meanwhile.
  const auto lend_to_last_tile = [&] {
    const Tile& tile = shared.queue.taken(round - 1);
#pragma unroll 1
    for (int n = 0; n < LENT_STEPS && round > 0; n++, step++) {
      const Range keys = tile.sequence.keys;
      dout.lend(step, p.dv.slice(tile.kv_head, keys.start, keys.length), tile.row + n * BLOCK_QUERIES);
      q.lend(step, p.dk.slice(tile.kv_head, keys.start, keys.length), tile.row + n * BLOCK_QUERIES);
    }
  };
  for (Tile claimed; scheduler.next(claimed);) {
    if (claimed.row >= claimed.sequence.keys.length) continue;
    const Band band = p.mask.band(claimed.sequence).transposed();
    if constexpr (ORDERED) {
      const Range later = band.reach<BLOCK_QUERIES>(claimed.row + TILE_KEYS, TILE_KEYS);
      claimed.later_start = claimed.row + TILE_KEYS < band.rows && later.length > 0 ? later.start : MAX_LENGTH;
      claimed.earlier_end = claimed.row > 0 ? band.reach<1>(claimed.row - TILE_KEYS, TILE_KEYS).end() : 0;
    }
    Range reach = band.reach<ORDERED ? BLOCK_QUERIES : DBIAS ? 16 : 8>(claimed.row, TILE_KEYS);
    if constexpr (SPLITS) reach = reach.meet(claimed.split * p.split_queries, p.split_queries);
    if (!p.schedule.find_blocks<TILE_KEYS, BLOCK_QUERIES>(claimed, reach)) claimed.sequence.queries.length = 0;
    claimed.row += cta_rank() * BLOCK_KEYS;
    // Tensor cores truncate each addition, so a long sum is cut into tiles that add to dK and dV in memory.
    const int most_blocks = SHARED_KEYS ? ceil_div(LONG_SUM / BLOCK_QUERIES, p.schedule.head_step) : MAX_LENGTH;
    for (int left = claimed.blocks; left > 0; left -= claimed.blocks) {
      claimed.blocks = SHARED_KEYS ? min(left, most_blocks) : left;
      claimed.is_cut = claimed.blocks < left;
      const Tile& tile = shared.queue.post(round, claimed);
      lend_to_last_tile(), round++;
      for_each_block(p, tile, step, [&](int head, int query, bool) {
        const bool is_last = ORDERED && uniform(query >= tile.earlier_end);
        q.load(step, query_slice(p.q, tile, head).used_once(is_last), query, &timeline);
        dout.load(step, query_slice(p.dout, tile, head).used_once(is_last), query, &timeline);
        // The bias's own warp is taking turns.
        if constexpr (ORDERED) load_bias(p, shared, tile, head, query, step - LENT_STEPS * (round - 1));
      });
      if constexpr (!SHARED_KEYS) break;
      claimed = tile;
      claimed.column += claimed.blocks * (LISTED ? 1 : BLOCK_QUERIES);
    }
  }
  shared.queue.close(round);
  lend_to_last_tile();
  dout.close(step), q.close(step);
}

// Keys that no query sees come as zeros.
DEV void load_keys_and_values(const Params& p, Shared& shared) {
  RowEraser eraser{shared.landed};
  shared.queue.for_each([&](const Tile& tile, u32 round) {
    const Range seen = p.mask.band(tile.sequence).seen();
    const int behind_window = uniform(seen.start - tile.row);
    const Slice k = p.k.slice(tile.kv_head, tile.sequence.keys.start, seen.end()).used_once(!SHARED_KEYS);
    const Slice v = p.v.slice(tile.kv_head, tile.sequence.keys.start, seen.end()).used_once(!SHARED_KEYS);
    const auto load = [&](auto& pipeline, auto* tiles, const Slice& from) {
      eraser.fill(pipeline, tiles, round, behind_window, [&](auto& to, u32 barrier) {
        if (ptx::elect_one()) from.load(to, barrier, tile.row);
      });
    };
    // A single buffer comes free only when it is needed again: have the rows in L2 by then.
    if (round > 0 && ptx::elect_one()) k.prefetch<KTile>(tile.row), v.prefetch<VTile>(tile.row);
    if constexpr (K_STAGES > V_STAGES) load(shared.k_pipeline, shared.k, k);
    load(shared.v_pipeline, shared.v, v);
    if constexpr (K_STAGES <= V_STAGES) load(shared.k_pipeline, shared.k, k);
    if constexpr (CLUSTERED) {
      const int erased = behind_window + cta_rank() * BLOCK_KEYS;
      eraser.fill(shared.dq_keys_pipeline, &shared.dq_keys[0], round, erased, [&](DqKeys& to, u32 barrier) {
        if (ptx::elect_one())
          for (int row = 0; row < TILE_KEYS; row += BLOCK_KEYS)
            k.load(to, barrier, tile.row - cta_rank() * BLOCK_KEYS + row, cta_rank() * DQ_COLUMNS, row);
      });
    }
  });
}

DEV void load_query_facts(const Params& p, Shared& shared) {
  const float to_products = ptx::reciprocal(p.scoring.scale);
  u32 step = 0;
  shared.queue.for_each([&](const Tile& tile, u32) {
    for_each_block(p, tile, step, [&](int head, int query, bool) {
      QueryTotals totals;
      totals.read(p, tile, head, query);
      const bool fusable = totals.is_fusable();
      const u32 stage = shared.q_pipeline.reserve(step);
      totals.write(shared.facts[stage], fusable, p.scoring, tile, head, query);
      UNROLL for (int n = 0; n < totals.EACH; n++) {
        // A query that sees no key takes the lowest finite number, since infinity cannot be cut into parts.
        const float lse = totals.lse[n] == -INF ? 0x1.fffffep127f : totals.lse[n] * to_products;
        if constexpr (FOLDS_LSE) shared.lse_terms[stage].set(LANES * n + lane(), fusable ? -lse : 0.f);
        if constexpr (FOLDS_DELTA) shared.delta_terms[stage].set(LANES * n + lane(), -totals.delta[n]);
      }
      if constexpr (FOLDS_LSE || FOLDS_DELTA) ptx::fence_async();
      shared.q_pipeline.publish(step);
    });
    for (int n = 0; n < LENT_STEPS; n++, step++) shared.q_pipeline.reserve(step), shared.q_pipeline.publish(step);
  });
}

DEV void load_bias_and_bits(const Params& p, Shared& shared) {
  u32 step = 0;
  shared.queue.for_each([&](const Tile& tile, u32) {
    if constexpr (TILED || LISTED)
      for_each_block(p, tile, step, [&](int head, int query, bool is_partial) {
        load_bias(p, shared, tile, head, query, step);
        if constexpr (LISTED) {
          auto& bits = shared.bits[shared.bits_pipeline.reserve(step)];
          bits.fetch(p.block_mask, tile.mask_head(), tile.row, query, is_partial);
          if constexpr (RULE) ptx::arrive_after_copies(shared.bits_pipeline.barrier(step));
          shared.bits_pipeline.publish(step);
        }
      });
  });
}

// Waits for each block's turn, and passes it on once the block has been added. Both take a trip to L2, which the warps
// that add have no time for. The first look at a block's turn runs under the additions of the last.
DEV void take_turns(const Params& p, Shared& shared) {
  u32 step = 0;
  shared.queue.for_each([&](const Tile& tile, u32) {
    const u32 turn = MAX_LENGTH - tile.row / TILE_KEYS;
    const Sequence& of = tile.sequence;
    const auto semaphore = [&](int head, int query) {
      return p.dq_semaphores.at(p.scoring.flat_head(tile, head), of.index, of.queries.start + query, cta_rank());
    };
    int held_head, held_query = -1;  // the block whose turn this tile has
    const auto pass_on = [&] {
      if (held_query < 0) return;
      const int rows = min(of.queries.length - held_query, BLOCK_QUERIES);
      u32* awaited = rows > 0 && held_query < tile.earlier_end ? semaphore(held_head, held_query) : nullptr;
      shared.turn_pipeline.reserve(step + 1);
      if (awaited) end_turn(awaited, turn);
      else if (ROUNDS && held_query >= tile.later_start)
        p.dq_sums.discard(p.scoring.flat_head(tile, held_head), of.queries.start + held_query, rows);
      held_query = -1;
    };
    for_each_block(p, tile, step, [&](int head, int query, bool) {
      const u32* own = semaphore(head, query);
      const bool follows = query < of.queries.length && query >= tile.later_start;
      if (follows && !has_turn(own, turn)) pass_on(), await_turn(own, turn);
      shared.turn_pipeline.publish(step);
      pass_on();
      held_head = head, held_query = query;
    });
    pass_on();  // before the next tile's first wait, which may depend on it
  });
}

// The warps that own keys

template <bool FOLDED, int AHEAD> DEV auto unless_folded(const float* facts) {
  if constexpr (FOLDED) return Subtracted(facts);
  else return ColumnFacts<AHEAD>(facts);
}

template <bool FOR_V, bool FOR_K> struct KeyOwner {
  const Params& p;
  Shared& shared;
  Timeline timeline;
  const int warp, group_row = warp / 4 * GROUP_ROWS;  // among the warps that share a product

  u32 step = 0, lent = 0;
  int2 interior;  // the first and the last query at which a block may start and need no masking
  Accumulator<VALUE_DIM> dv;
  Accumulator<HEAD_DIM> dk;

  DEV void run() {
    shared.queue.for_each([&](const Tile& tile, u32 round) {
      const Band band = p.mask.band(tile.sequence).transposed();
      const int2 seen = band.interior(first_key(tile));
      interior = {seen.x, first_key(tile) + WARP_ROWS > band.rows ? -1 : seen.y - BLOCK_QUERIES};
      timeline.mark(WAIT);
      const Descriptor k(shared.k[FOR_V ? shared.k_pipeline.acquire(round) : 0], group_row);
      const Descriptor v(shared.v[FOR_K ? shared.v_pipeline.acquire(round) : 0], group_row);
      const u32 first_step = step;
      for_each_block(p, tile, step, [&](int head, int query, bool) {
        add_block(k, v, Place<true>{tile, head, first_key(tile), query}, step != first_step);
      });
      if constexpr (FOR_V) shared.k_pipeline.release(round);
      if constexpr (FOR_K) shared.v_pipeline.release(round);
      timeline.mark(STORE);
      if constexpr (SHARED_KEYS) add_in_turn(tile);
      else write_back();
    });
  }

  DEV int first_key(const Tile& tile) const { return tile.row + warp * WARP_ROWS; }

  DEV void add_block(Descriptor<KTile> k, Descriptor<VTile> v, const Place<true>& place, bool has_sums) {
    Scores scores, dprobs;
    PackedScores weights, own_probs, dscores;
    Unmodified unmodified;
    PackedScores& probs = WEIGHTS_ARE_PROBS ? weights : own_probs;
    const u32 load = step + lent, stage = shared.q_pipeline.stage(load);
    const auto& q = shared.q[stage];
    const auto& dout = shared.dout[shared.dout_pipeline.stage(load)];
    auto& ds = shared.ds[shared.ds_pipeline.stage(step)];
    const int ds_row = cta_rank() * BLOCK_KEYS + warp * WARP_ROWS;
    const QueryFacts& facts = shared.facts[stage];

    if constexpr (FOR_V) {
      timeline.mark(WAIT);
      shared.q_pipeline.acquire(load);
      timeline.mark(MULTIPLY);
      multiply_transposed<0, FOLDS_LSE>(scores, k, Descriptor(q), nullptr, &shared.lse_terms[stage]);
      if constexpr (!SPLIT) shared.dout_pipeline.acquire(load);  // early, as even an open barrier is a read
      recompute(scores, probs, weights, unmodified, facts, place);
    }
    if constexpr (!FOR_K) {
      shared.q_pipeline.release_after_reads(load);
      shared.ds_pipeline.reserve(step);
      store_packed(weights, ds, ds_row);
      shared.weights_pipeline.publish(step);
    }

    // dV's product runs under the arithmetic of dS, unless a second copy of P leaves no registers for that.
    constexpr bool OVERLAP = !SPLIT && WEIGHTS_ARE_PROBS;
    if constexpr (SPLIT) {
      timeline.mark(WAIT);
      shared.dout_pipeline.acquire(load);
    }
    timeline.mark(MULTIPLY);
    if constexpr (FOR_V && !OVERLAP) {
      multiply_add(dv, probs, Descriptor(dout), has_sums);
      await(dv);
      probs.pin();
    }
    if constexpr (!FOR_K) return shared.dout_pipeline.release(load);

    multiply_transposed<0, FOLDS_DELTA>(dprobs, v, Descriptor(dout), nullptr, &shared.delta_terms[stage]);
    if constexpr (OVERLAP) multiply_add(dv, probs, Descriptor(dout), has_sums);
    if constexpr (SPLIT) shared.q_pipeline.acquire(load);
    const auto delta = unless_folded<FOLDS_DELTA, SPLIT ? 0 : 16>(facts.delta);
    await<OVERLAP>(dprobs);
    if constexpr (!OVERLAP) shared.dout_pipeline.release(load);
    if constexpr (SPLIT) {
      shared.weights_pipeline.acquire(step);
      weights.load(ds, ds_row);
    }

    timeline.mark(GRADIENT);
    const Scores gradients = differentiate(dscores, dprobs, weights, delta, p.scoring, facts, place);
    if constexpr (DBIAS) add_bias_gradient(gradients, place);
    timeline.mark(MULTIPLY);
    multiply_add(dk, dscores, Descriptor(q), has_sums);
    if constexpr (OVERLAP) {
      await<1>(dv);
      probs.pin();
      shared.dout_pipeline.release(load);
    }
    if constexpr (!SPLIT) shared.ds_pipeline.reserve(step);
    store_packed(dscores, ds, ds_row);
    shared.ds_pipeline.publish(step, address(ds) + ds.offset(ds_row, 0), WARP_ROWS * CHUNK_BYTES);
    if constexpr (LEARNED_LOADS > 0) add_captured_gradients(dprobs, unmodified, p.scoring, place);
    await(dk);
    dscores.pin();
    shared.q_pipeline.release_after_reads(load);
  }

  // Waits for the scores, and takes them to P and the weights.
  DEV void recompute(Scores& scores, PackedScores& probs, PackedScores& weights, Unmodified& unmodified,
                     const QueryFacts& facts, const Place<true>& place) {
    const bool fusable = MAY_FUSE && facts.fusable;
    const auto lse = unless_folded<FOLDS_LSE, !SPLIT && !HUGE_TERMS && !KEEP && !LISTED ? 16 : 0>(facts.lse);
    Recomputation block(p.scoring, place);
    if constexpr (TILED) {
      block.bias.load_transposed(shared.bias[shared.bias_pipeline.acquire(step)], warp * WARP_ROWS);
      shared.bias_pipeline.release_to_tma(step);
    }
    await(scores);
    timeline.mark(SOFTMAX);

    block.modify(scores, unmodified);
    if constexpr (LISTED) {
      shared.bits[shared.bits_pipeline.acquire(step)].hide(scores, warp, place.column);
      shared.bits_pipeline.release_after_reads(step);
    }
    if (place.column < interior.x || place.column > interior.y)
      p.mask.band(place.tile.sequence).transposed().hide<true, true>(scores, place.row, place.column);
    block.exponentiate(scores, facts, fusable, lse);
    block.pack(scores, probs, weights, unmodified, facts);
  }

  DEV void add_bias_gradient(const Scores& gradients, const Place<true>& place) const {
    const Range keys = place.tile.sequence.keys;
    const Head head = place.tile.query_head.plus(place.head);
    p.dbias.add(gradients, head, keys.start + place.row, place.column, uniform(keys.length - place.row));
  }

  DEV float dv_factor() const { return DROPOUT ? p.scoring.keep_scale : 1.f; }

  DEV void write_back() {
#pragma unroll 1
    for (int n = 0; n < LENT_STEPS; n++, lent++) {
      const bool is_own = warp * WARP_ROWS / BLOCK_QUERIES == n;
      auto& dout = shared.dout[shared.dout_pipeline.acquire(step + lent)];
      if (FOR_V && is_own) write(dv, dv_factor(), dout);
      shared.dout_pipeline.release(step + lent);
      auto& q = shared.q[shared.q_pipeline.acquire(step + lent)];
      if (FOR_K && is_own) write(dk, p.scoring.scale, q);
      shared.q_pipeline.release_after_reads(step + lent);
    }
  }
  template <int N, class Buffer> DEV void write(const Accumulator<N>& sums, float factor, Buffer& buffer) const {
    Packed<ceil_div(N, 16) * 16> words;
    UNROLL for (int w = 0; w < words.SIZE; w++) words[w] = scaled_word<ELEMENT>(sums, {factor, factor}, w);
    // Afresh, or these addresses are worked out once and spilled.
    store_packed(words, buffer, uniform(warp) * WARP_ROWS % BLOCK_QUERIES);
    ptx::fence_async();
    __syncwarp();
  }

  // The tiles that share keys add to dK and dV by their heads, and then by their splits.
  DEV void add_in_turn(const Tile& tile) const {
    const Range keys = tile.sequence.keys;
    const bool takes_turns = ORDERED && uniform(p.dkv_semaphores.data && first_key(tile) < keys.length);
    const auto semaphore = [&] {
      const int kv_head = p.schedule.heads_per_kv_head.quotient(p.scoring.flat_head(tile));
      return p.dkv_semaphores.at(kv_head, tile.sequence.index, keys.start + first_key(tile), FOR_V);
    };
    const auto turn = [&] {
      const u32 head = p.schedule.heads_per_kv_head.remainder(tile.head);
      return head / p.schedule.head_step * p.schedule.splits.value + tile.split;
    };
    if (takes_turns) await_turn(semaphore(), turn());
    if constexpr (FOR_K) add(dk, p.scoring.scale, p.dk.tensor, tile);
    if constexpr (FOR_V) add(dv, dv_factor(), p.dv.tensor, tile);
    if (takes_turns && !uniform(tile.is_cut)) end_turn(semaphore(), turn());
  }
  template <int N> DEV void add(const Accumulator<N>& sums, float factor, const Strided& to, const Tile& tile) const {
    const Range keys = tile.sequence.keys;
    char* first = to.at(tile.kv_head, keys.start + first_key(tile));
    store_direct<FLOAT32, true>(sums, {factor, factor}, first, to.row_stride, keys.length - first_key(tile));
  }
};

// The warps that sum dQ

// dQ goes QUERY_COLUMNS at a time.
template <int COLUMN>
using Columns = Accumulator<DQ_COLUMNS - COLUMN < QUERY_COLUMNS ? DQ_COLUMNS - COLUMN : QUERY_COLUMNS>;
DEV constexpr bool ends(int column) { return column + QUERY_COLUMNS >= DQ_COLUMNS; }

// These warps are nearly as busy as the others, and a read of shared memory would queue behind their own additions to
// global memory. So they keep in registers what each step needs of the tile.
struct QueryOwner {
  using DsTile = SharedTile<TILE_KEYS, BLOCK_QUERIES>;

  const Params& p;
  Shared& shared;
  Timeline timeline;
  const int warp;

  u32 step = 0;

  DEV void run() {
    auto& keys_pipeline = shared.pipeline_of_dq_keys();
    shared.queue.for_each([&](const Tile& tile, u32 round) {
      Rows rows = rows_of(round);
      keys_pipeline.acquire(round);
      for_each_block(p, tile, step, [&](int head, int query, bool) {
        timeline.mark(WAIT);
        shared.ds_pipeline.acquire(step);
#pragma unroll 1
        for (int first = 0; first < BLOCK_QUERIES; first += GROUP_ROWS) {
          const int row = query + first + warp * WARP_ROWS;
          const Part part{round, first, ORDERED && query < rows.later_start, rows.count - row};
          if (!ROUNDS || query < rows.earlier_end) {
            add(part, sums_of(rows, head, row));
          } else {
            finish(part, head, row);
            rows = rows_of(round);  // which had no registers meanwhile
          }
        }
        if constexpr (ORDERED) shared.turn_pipeline.release_after_reads(step);
      });
      keys_pipeline.release(round);
    });
    shared.ds_pipeline.close(step);
  }

 private:
  // 64 queries of a block.
  struct Part {
    u32 round;
    int query;      // in the block
    bool is_first;  // of the tiles that add to them
    int count;      // of the warp's rows that exist
  };

  struct Rows {
    float* sums;
    int count, earlier_end, later_start;
  };

  DEV Rows rows_of(u32 round) const {
    const Tile& tile = shared.queue.taken(uniform(round));
    const Range queries = tile.sequence.queries;
    float* sums = p.dq_sums.at(p.scoring.flat_head(tile), queries.start) + p.dq_sums.offset(cta_rank() * DQ_COLUMNS);
    return {sums, queries.length, tile.earlier_end, tile.later_start};
  }
  DEV OwnSums sums_of(const Rows& rows, int head, int row) const {
    return QuerySums::own(rows.sums + p.dq_sums.head_stride() * head + row * 16, rows.count - row);
  }

  // Both are looked up each time: hoisted out of the loop, their many descriptors would spill.
  DEV Descriptor<DqKeys> keys(const Part& part, int column) { return {shared.keys_for_dq(part.round), 0, column}; }
  DEV Descriptor<DsTile> dscores(const Part& part) {
    const u32 stage = shared.ds_pipeline.stage(step);
    return {shared.ds[ROUNDS ? uniform(stage) : stage], 0, part.query};
  }

  template <int COLUMN> DEV void await_product(Columns<COLUMN>& dq, const Part& part) {
    await(dq);
    timeline.mark(STORE);
    if (ends(COLUMN) && part.query + GROUP_ROWS == BLOCK_QUERIES) shared.ds_pipeline.release(step);
  }

  template <int COLUMN = 0> DEV void add(const Part& part, OwnSums own) {
    Columns<COLUMN> dq;
    timeline.mark(MULTIPLY);
    transposed_multiply(dq, dscores(part), keys(part, COLUMN));
    if constexpr (ORDERED && COLUMN == 0) shared.turn_pipeline.acquire(step);
    await_product<COLUMN>(dq, part);
    if (part.is_first) p.dq_sums.store(dq, own, part.count);
    else if (part.count > 0) p.dq_sums.add(dq, own);
    if constexpr (!ends(COLUMN)) add<COLUMN + QUERY_COLUMNS>(part, p.dq_sums.plus(own, QUERY_COLUMNS));
  }

  // The last tile's turn, which rounds the sum. It reads the tile afresh, or its addresses would spill.
  template <int COLUMN = 0> DEV void finish(const Part& part, int head, int row) {
    Columns<COLUMN> dq = {};
    if constexpr (COLUMN == 0) shared.turn_pipeline.acquire(step);
    if (!part.is_first && uniform(part.count) > 0)
      p.dq_sums.load(dq, p.dq_sums.plus(sums_of(rows_of(part.round), head, row), COLUMN));
    timeline.mark(MULTIPLY);
    transposed_multiply_add(dq, dscores(part), keys(part, COLUMN));
    await_product<COLUMN>(dq, part);
    const Tile& tile = shared.queue.taken(uniform(part.round));
    const int first = cta_rank() * DQ_COLUMNS + COLUMN;
    const int columns = CLUSTERED ? min(dq.COLUMNS, HEAD_DIM - first) : dq.COLUMNS;
    char* to = p.dq.at(tile.query_head.plus(head), tile.sequence.queries.start + row) + 2 * first;
    store_direct<ELEMENT>(dq, {p.scoring.scale, p.scoring.scale}, to, p.dq.row_stride, part.count, columns);
    if constexpr (!ends(COLUMN)) finish<COLUMN + QUERY_COLUMNS>(part, head, row);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attn_backward(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    ptx::barrier_init(address(shared.landed), 1);
    shared.k_pipeline.init(1, WARPS_PER_PRODUCT + (CLUSTERED ? 0 : QUERY_WARPS));
    shared.dq_keys_pipeline.init(1, QUERY_WARPS);
    shared.v_pipeline.init(1, WARPS_PER_PRODUCT);
    shared.q_pipeline.init(1 + LANES, LANES * KEY_WARPS);
    shared.dout_pipeline.init(1, KEY_WARPS);
    shared.ds_pipeline.init(WARPS_PER_PRODUCT, QUERY_WARPS);
    shared.weights_pipeline.init(LANES * WARPS_PER_PRODUCT, 1);
    shared.bias_pipeline.init(1, LANES * WARPS_PER_PRODUCT);
    shared.bits_pipeline.init(LANES * (1 + RULE), LANES * WARPS_PER_PRODUCT);
    shared.turn_pipeline.init(LANES, LANES * QUERY_WARPS);
    shared.queue.init(KEY_WARPS + QUERY_WARPS + 3);
  }
  open_pipelines();

  const int warp = warp_index();
  const Timeline timeline{p.timeline};
  if (warp < 4) {
    ptx::set_registers<PRODUCER_REGISTERS>();
    if (warp == 0) schedule_and_load_queries(p, shared, timeline);
    else if (warp == 1) load_keys_and_values(p, shared);
    else if (warp == 2) load_query_facts(p, shared);
    else if constexpr (ORDERED) take_turns(p, shared);
    else load_bias_and_bits(p, shared);
  } else if (warp < 4 + KEY_WARPS) {
    ptx::set_registers<KEY_REGISTERS>();
    if constexpr (!SPLIT) KeyOwner<true, true>{p, shared, timeline, warp - 4}.run();
    else if (warp < 8) KeyOwner<true, false>{p, shared, timeline, warp - 4}.run();
    else KeyOwner<false, true>{p, shared, timeline, warp - 8}.run();
  } else {
    ptx::set_registers<QUERY_REGISTERS>();
    QueryOwner{p, shared, timeline, warp - 4 - KEY_WARPS}.run();
  }
}
