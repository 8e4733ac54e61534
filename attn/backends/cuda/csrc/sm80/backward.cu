// Attention's backward pass on mma.sync: five products for each block of scores.
//
// A tile is a run of keys, whose dK and dV stay in registers while the queries that see them stream past, head after
// head of those that share the keys. Scores are held transposed, keys by queries, so that P and dS feed their
// products straight from registers. The warps work in pairs, with STRIPS times 16 keys to a pair: one sums dV and the
// other dK. Each block takes two phases, with a barrier after each:
//
//                    first phase                              second phase
//     value warp     S = K Q^T    P = exp(S - lse)            dV += P dO
//     key warp       dQ = dS^T K of the last block            dS = P (dP - delta)
//                    dP = V dO^T                              dK += dS Q
//
// So one's arithmetic falls under the other's products. And with one sum each, a warp has registers for twice the keys,
// which halves what it reads of Q and dO.
#include "common/gradients.cuh"
#include "sm80/claims.cuh"
#include "sm80/copies.cuh"
#include "sm80/sums.cuh"

#include "common/row_passes.cuh"

constexpr int ROLE_THREADS = PAIRS * LANES, OWN_KEYS = STRIPS * WARP_ROWS, BLOCK_KEYS = PAIRS * OWN_KEYS;
constexpr int BLOCKS_IN_A_SUM = LONG_SUM / BLOCK_QUERIES;

struct Params {
  Strided q, k, v, dout, bias;
  Mask mask;
  BlockMask block_mask;
  Schedule schedule;
  Scoring scoring;
  Strided dk, dv, dbias;
  QuerySums dq_sums;
  int split_queries;
  const float *lse, *lse_residual, *delta;
};

using KTile = SharedTile<BLOCK_KEYS, HEAD_DIM>;
using VTile = SharedTile<OWN_KEYS, VALUE_DIM - HELD_VALUES>;
using QTile = SharedTile<BLOCK_QUERIES, HEAD_DIM>;
using DoutTile = SharedTile<BLOCK_QUERIES, VALUE_DIM>;
using DsTile = SharedTile<BLOCK_KEYS, BLOCK_QUERIES>;
using BiasTile = SharedTile<BLOCK_QUERIES, BLOCK_KEYS>;

// From each thread of a value warp to the same lane of its key warp.
template <class T> struct Handover {
  static constexpr int COUNT = sizeof(T) / 16;
  uint4 words[COUNT][ROLE_THREADS];

  DEV void give(const T& from) {
    UNROLL for (int n = 0; n < COUNT; n++) memcpy(&words[n][threadIdx.x % ROLE_THREADS], (char*)&from + 16 * n, 16);
  }
  DEV void take(T& to) const {
    UNROLL for (int n = 0; n < COUNT; n++) memcpy((char*)&to + 16 * n, &words[n][threadIdx.x % ROLE_THREADS], 16);
  }
};

struct Shared {
  KTile k;
  VTile v[PAIRS];
  QTile q[2];
  DoutTile dout[DOUT_STAGES];
  DsTile ds;
  Buffers<BiasTile, TILED> bias;
  Handover<PackedScores> weights[STRIPS];
  Buffers<Handover<Unmodified>, LEARNED_LOADS ? STRIPS : 0> unmodified;
  QueryFacts facts[2];
  Buffers<BlockBits<PAIRS * STRIPS, BLOCK_QUERIES>, LISTED> bits;
  Claims<BLOCK_KEYS, true> claims;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");

// One block of queries, of a head counted from the tile's first.
struct Step {
  int head, block;
};

// What both warps of a pair know.
struct Pair {
  const Params& p;
  Shared& shared;
  const int pair;
  const Tile& tile = shared.claims.tile;

  DEV bool exists(Step step) const { return step.head < p.schedule.head_step; }
  DEV Step after(Step step) const {
    return step.block + 1 < tile.blocks ? Step{step.head, step.block + 1} : Step{step.head + 1, 0};
  }
  DEV int first_query(Step step) const { return p.schedule.column_of<BLOCK_QUERIES>(tile, step.block); }
  DEV int first_key(int m = 0) const { return tile.row + pair * OWN_KEYS + m * WARP_ROWS; }
  DEV Place<true> place_of(Step step, int m) const { return {tile, step.head, first_key(m), first_query(step)}; }

  DEV Rows queries(const Strided& of, Step step) const {
    const Range all = tile.sequence.queries;
    const int first = first_query(step);
    return rows_of(of, tile.query_head.plus(step.head), all.start + first, {0, max(all.length - first, 0)});
  }
  // Those that no query sees come as zeros.
  DEV Rows keys(const Strided& of) const {
    return rows_of(of, tile.kv_head, tile.sequence.keys.start, p.mask.band(tile.sequence).seen());
  }

  // Calls `add_block(step, stage)` for each, and stores the `sums`. Tensor cores truncate each addition, so a long sum
  // is cut into parts that are added in memory.
  template <int N, class AddBlock>
  DEV void sum(Accumulator<N> (&sums)[STRIPS], const Strided& to, float factor, AddBlock add_block) const {
    Step step{0, 0};
    do {
      clear(sums);
#pragma unroll 1
      for (int done = 0; exists(step) && (!SHARED_KEYS || done < BLOCKS_IN_A_SUM); done++, step = after(step))
        add_block(step, done % 2);
      const Range all = tile.sequence.keys;
      UNROLL for (int m = 0; m < STRIPS; m++)
        store_direct<SHARED_KEYS ? FLOAT32 : ELEMENT, SHARED_KEYS>(
            sums[m], {factor, factor}, to.at(tile.kv_head, all.start + first_key(m)), to.row_stride,
            all.length - first_key(m));
    } while (SHARED_KEYS && exists(step));
  }
};

// It also brings K, Q, the bias and the facts about queries.
struct ValueWarp : Pair {
  DEV void run() const {
    Accumulator<VALUE_DIM> dv[STRIPS];
    Copy<QTile, ROLE_THREADS, STAGED> q_copy;
    Copy<KTile, ROLE_THREADS>{}.start(shared.k, keys(p.k).from(tile.row));
    q_copy.start(shared.q[0], queries(p.q, {0, 0}));
    const Stationary<STRIPS, HEAD_DIM, HELD_KEYS, KTile> k(shared.k, pair * OWN_KEYS, keys(p.k).from(first_key()));
    fetching_facts({0, 0}, 0, [] {});
    q_copy.finish(shared.q[0]);
    sync_block();

    sum(dv, p.dv, DROPOUT ? p.scoring.keep_scale : 1.f, [&](Step step, int stage) {
      const Step next = after(step);
      const auto start_next_queries = [&] { if (exists(next)) q_copy.start(shared.q[1 - stage], queries(p.q, next)); };
      Scores scores[STRIPS];
      PackedRows<STRIPS, BLOCK_QUERIES> probs;
      if constexpr (!TURING) start_next_queries();
      multiply<HEAD_DIM>(scores, k, by_rows(shared.q[stage]));
      // For dO. A barrier of the key warps alone would do, but racecheck cannot follow one.
      if constexpr (DOUT_STAGES == 1) sync_block();
      UNROLL for (int m = 0; m < STRIPS; m++) recompute(m, scores[m], probs[m], shared.facts[stage], place_of(step, m));
      sync_block();

      if constexpr (TURING) start_next_queries();  // only now are there registers for them
      fetching_facts(next, 1 - stage, [&] {
        multiply_add<BLOCK_QUERIES>(dv, probs, by_columns(shared.dout[stage % DOUT_STAGES]));
      });
      if (exists(next)) q_copy.finish(shared.q[1 - stage]);
      sync_block();
    });
  }

  // Brings all that `recompute` needs of a block, with `work` under its way from memory.
  template <class Work> DEV void fetching_facts(Step step, int stage, Work work) const {
    const int query = exists(step) ? first_query(step) : 0;
    QueryTotals totals{};
    if (exists(step)) {
      const Head head = tile.query_head.plus(step.head);
      if constexpr (TILED)
        Copy<BiasTile, ROLE_THREADS>{}.start(shared.bias[0], bias_rows(p.bias, head, tile.sequence, query, tile.row));
      if (pair == 0) totals.read(p, tile, step.head, query);
      if (LISTED && pair == 1)
        shared.bits[0].fetch(p.block_mask, tile.mask_head(), tile.row, query, p.schedule.is_partial(tile, step.block));
    }
    work();
    if (exists(step) && pair == 0)
      totals.write(shared.facts[stage], totals.is_fusable(), p.scoring, tile, step.head, query);
  }

  DEV void recompute(int m, Scores& scores, PackedScores& probs, const QueryFacts& facts,
                     const Place<true>& place) const {
    PackedScores weights;
    Unmodified unmodified;
    Recomputation block(p.scoring, place);
    if constexpr (TILED) block.bias.load_transposed(shared.bias[0], place.row - tile.row);
    block.modify(scores, unmodified);
    if constexpr (LISTED) shared.bits[0].hide(scores, pair * STRIPS + m, place.column);
    const Band band = p.mask.band(tile.sequence).transposed();
    const int2 interior = band.interior(place.row);
    if (place.column < interior.x || place.column + BLOCK_QUERIES > interior.y || place.row + WARP_ROWS > band.rows)
      band.hide<true, true>(scores, place.row, place.column);
    block.exponentiate(scores, facts, MAY_FUSE && facts.fusable, ColumnFacts<0>(facts.lse));
    block.pack(scores, probs, weights, unmodified, facts);
    shared.weights[m].give(weights);
    if constexpr (LEARNED_LOADS > 0) shared.unmodified[m].give(unmodified);
  }
};

// It also brings V and dO. Where dO has one buffer, it arrives during dQ.
struct KeyWarp : Pair {
  DEV void run() const {
    Accumulator<HEAD_DIM> dk[STRIPS];
    Copy<DoutTile, ROLE_THREADS, STAGED> dout_copy;
    const Rows own = keys(p.v).from(first_key());
    copy_unheld<HELD_VALUES>(shared.v[pair], own);
    if constexpr (DOUT_STAGES == 2) dout_copy.start(shared.dout[0], queries(p.dout, {0, 0}));
    const Stationary<STRIPS, VALUE_DIM, HELD_VALUES, VTile> v(shared.v[pair], 0, own);
    if constexpr (DOUT_STAGES == 2) dout_copy.finish(shared.dout[0]);
    sync_block();

    Step last{-1, 0};
    sum(dk, p.dk, p.scoring.scale, [&](Step step, int stage) {
      const Step copied = DOUT_STAGES == 2 ? after(step) : step;
      DoutTile& copied_to = shared.dout[(1 - stage) % DOUT_STAGES];
      if (exists(copied)) dout_copy.start(copied_to, queries(p.dout, copied));
      if (last.head >= 0) add_query_gradients(last);
      last = step;
      if (exists(copied) && (TURING || DOUT_STAGES == 1)) dout_copy.finish(copied_to);
      if constexpr (DOUT_STAGES == 1) sync_block();
      Scores dprobs[STRIPS];
      multiply<VALUE_DIM>(dprobs, v, by_rows(shared.dout[stage % DOUT_STAGES]));
      sync_block();

      PackedRows<STRIPS, BLOCK_QUERIES> dscores;
      UNROLL for (int m = 0; m < STRIPS; m++)
        find_dscores(m, dscores[m], dprobs[m], shared.facts[stage], place_of(step, m));
      dscores.store(shared.ds, pair * OWN_KEYS);
      multiply_add<BLOCK_QUERIES>(dk, dscores, by_columns(shared.q[stage]));
      if constexpr (DOUT_STAGES == 2) ptx::wait_for_copies();
      sync_block();
    });
    add_query_gradients(last);
  }

  DEV void find_dscores(int m, PackedScores& dscores, Scores& dprobs, const QueryFacts& facts,
                        const Place<true>& place) const {
    PackedScores weights;
    shared.weights[m].take(weights);
    const ColumnFacts<0> delta(facts.delta);
    const Scores gradients = differentiate(dscores, dprobs, weights, delta, p.scoring, facts, place);
    if constexpr (DBIAS) add_to_bias(p.dbias, gradients, place);
    if constexpr (LEARNED_LOADS > 0) {
      Unmodified unmodified;
      shared.unmodified[m].take(unmodified);
      add_captured_gradients(dprobs, unmodified, p.scoring, place);
    }
  }

  // The key warps share out a block of dQ in parts of DQ_STRIPS by DQ_COLUMNS.
  DEV void add_query_gradients(Step step) const {
    constexpr int DOWN = BLOCK_QUERIES / (DQ_STRIPS * WARP_ROWS), PARTS = DOWN * ceil_div(HEAD_DIM, DQ_COLUMNS);
#pragma unroll 1
    for (int part = pair; part < PARTS; part += PAIRS) {
      const int row = part % DOWN * DQ_STRIPS * WARP_ROWS, column = part / DOWN * DQ_COLUMNS;
      Accumulator<DQ_COLUMNS> dq[DQ_STRIPS];
      multiply<BLOCK_KEYS>(dq, Operand<true, true, DsTile>(shared.ds, row), by_columns(shared.k, column));
      const Range all = tile.sequence.queries;
      UNROLL for (int m = 0; m < DQ_STRIPS; m++) {
        const int query = first_query(step) + row + m * WARP_ROWS;
        p.dq_sums.add(dq[m], p.scoring.flat_head(tile, step.head), all.start + query, column, all.length - query);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attn_backward(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const auto plan = [&](Tile& tile, const Schedule& schedule, const Mask& mask) {
    if (tile.row >= tile.sequence.keys.length) return false;
    Range reach = mask.band(tile.sequence).transposed().reach<8>(tile.row, BLOCK_KEYS);
    if constexpr (SPLITS) reach = reach.meet(tile.split * p.split_queries, p.split_queries);
    if (!schedule.find_blocks<BLOCK_KEYS, BLOCK_QUERIES>(tile, reach)) tile.sequence.queries.length = 0;
    return true;
  };
  shared.claims.init(p.schedule, p.mask, false);  // disordered tables gave a NaN LSE
  while (shared.claims.next(plan)) {
    const int warp = warp_index();
    if (warp < PAIRS) ValueWarp{{p, shared, warp}}.run();
    else KeyWarp{{p, shared, warp - PAIRS}}.run();
  }
}
