// Attention's forward pass on 8-bit operands, which attn/core/blockscaled.py describes.
//
// The warps have the roles that they have in forward.cu; the arithmetic differs. e4m3 has little range, so each block
// of keys gets a softmax of its own, against its own maximum. The tensor cores keep only 13 bits of an e4m3 sum, so
// each block's P V starts from zero. One multiply-add then brings it into a float32 total, with a weight that holds
// both the block's maximum and V's scale.
//
// At these rates exponentials would take as long as the products. But a float's bits are nearly its logarithm, so a
// probability's code is taken straight from its score, and the tensor cores sum what the codes stand for.
//
// With RAW_QUERIES each consumer warp quantizes its own rows of Q as it opens a tile, which spares a pass over them.
#include "common/softmax.cuh"
#include "sm90/fp8.cuh"
#include "sm90/query_tile.cuh"
#include "sm90/rotation.cuh"

constexpr bool WIDE = VALUE_DIM > 128;  // P V has no registers of its own, and borrows the scores'
constexpr int CONSUMER_REGISTERS = GROUPS == 2 ? 240 : 160, PRODUCER_REGISTERS = GROUPS == 2 ? 24 : 32;
constexpr float MAX_CODE = 126.f, LOG2_MAX_VALUE = 8.807354922f, CODES_PER_DOUBLING = 8.f;  // of e4m3, up to 448
constexpr float SCORE_ZERO = INTEGER_SCORES && !TRUE_SCORES ? 0x1.8p23f : 0.f;  // integers added to its bits add to it
constexpr float STALE_MAX = 16.f;  // how far, in powers of two, a block may rise above the totals' unit
constexpr float LOWEST = -3e38f, TINY = 1e-28f;

// K or V: codes, and a scale for each block.
struct Blocks {
  Operand codes;
  Strided scales;
};

struct Params {
  Operand q, out;
  Blocks k, v;
  Strided row_terms;
  Mask mask;
  Schedule schedule;
  Scoring scoring;
  const float *centres, *sinks;
  float* lse;
  InPlace in_place;
};

using QTile = ByteTile<BLOCK_QUERIES, HEAD_DIM>;
using KTile = ByteTile<BLOCK_KEYS, HEAD_DIM>;
// Eight more rows give P V eight more columns. They hold 1/4, so each of a row's four lanes gets a quarter of its sum.
struct VTile : ByteTile<VALUE_DIM, BLOCK_KEYS> {
  static constexpr u32 QUARTERS = 0x28282828;
  u32 quarters[8 * BLOCK_KEYS / 4];
};

struct Shared {
  QTile q[2];
  KTile k[STAGES];
  VTile v[STAGES];
  Staging staging;
  // Lanes read these themselves, so they come by ordinary stores: TMA's could overtake a read, short of a fence.
  RowTerms row_terms[2][BLOCK_QUERIES];
  float k_scales[STAGES], v_scales[STAGES];
  Pipeline<2> q_pipeline;
  Pipeline<STAGES> k_pipeline, v_pipeline;
  TileQueue queue;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");

// The producer warps

template <class Codes>
DEV void load_blocks(const Blocks& from, Pipeline<STAGES>& pipeline, Codes* tiles, float* scales, u32& step,
                     const Tile& tile) {
  const Range keys = tile.sequence.keys;
  const int slot = PACKED ? keys.start / BLOCK_KEYS + tile.sequence.index : 0, first = tile.column / BLOCK_KEYS;
  const Slice slice =
      from.codes.slice(tile.kv_head, slot * Codes::ROWS, ceil_div(keys.length, BLOCK_KEYS) * Codes::ROWS);
  const float* scale_of = (const float*)from.scales.at(tile.kv_head, slot);
  for (int block = first + uniform(tile.blocks) - 1; block >= first; block--, step++) {
    const float scale = keys.length > 0 ? __ldg(scale_of + block) : 0.f;
    scales[pipeline.reserve(step)] = scale;
    __syncwarp();
    fill(pipeline, tiles, step, slice, block * Codes::ROWS);
  }
}

DEV void schedule_and_load_keys(const Params& p, Shared& shared, bool disordered) {
  u32 step = 0;
  const auto load = [&](const Tile& tile) {
    load_blocks(p.k, shared.k_pipeline, shared.k, shared.k_scales, step, tile);
  };
  queue_query_tiles<BLOCK_QUERIES, BLOCK_KEYS, BLOCK_KEYS>(p.schedule, p.mask, disordered, shared.queue, load);
}

DEV void load_values(const Params& p, Shared& shared) {
  u32 step = 0;
  shared.queue.for_each([&](const Tile& tile, u32) {
    load_blocks(p.v, shared.v_pipeline, shared.v, shared.v_scales, step, tile);
  });
}

DEV void load_queries(const Params& p, Shared& shared) {
  shared.queue.for_each([&](const Tile& tile, u32 round) {
    const Range queries = tile.sequence.queries;
    const RowTerms* from = (const RowTerms*)p.row_terms.at(tile.query_head, queries.start + tile.row);
    // Rows that no sequence owns have no keys, and were never quantized.
    const int rows = tile.sequence.keys.length > 0 ? queries.length - tile.row : 0;
    RowTerms* to = shared.row_terms[shared.q_pipeline.reserve(round)];
    if (ptx::elect_one()) {
      const Slice codes = p.q.slice(tile.query_head, queries.start, queries.length);
      codes.load(shared.q[shared.q_pipeline.stage(round)], shared.q_pipeline.expect(round, QTile::BYTES), tile.row);
    }
    UNROLL for (int i = 0; i < BLOCK_QUERIES; i += LANES)
      to[i + lane()] = i + lane() < rows ? from[i + lane()] : RowTerms{};
    shared.q_pipeline.publish(round);
  });
}

DEV const float* centre_of(const Params& p, const Tile& tile) {
  const int flat_head = tile.sequence.index * p.scoring.heads + tile.head;
  return p.centres + (i64)p.schedule.heads_per_kv_head.quotient(flat_head) * HEAD_DIM;
}

DEV void prefetch_queries(const Params& p, Shared& shared) {
  shared.queue.for_each([&](const Tile& tile, u32) {
    const Slice rows = p.q.slice(tile.query_head, tile.sequence.queries.start, tile.sequence.queries.length);
    if (ptx::elect_one()) rows.prefetch<SharedTile<BLOCK_QUERIES, HEAD_DIM>>(tile.row);
  });
}

// The consumer warps

DEV float of_row(float2 pair, int half) { return half ? pair.y : pair.x; }

struct Consumer {
  const Params& p;
  Shared& shared;
  const int warp;  // among the consumers
  const PingPong<PING_PONG ? GROUPS : 1> ping_pong{warp / 4};

  u32 round = 0, step = 0;  // the tile and the block whose scores are newest
  const Tile* tile;
  int key;
  int blocks_left;
  int2 interior;

  Accumulator<BLOCK_KEYS> scores;
  PackedBytes<BLOCK_KEYS> probs;
  Accumulator<WIDE ? 8 : VALUE_DIM + 8> product;  // the last block's P V unless WIDE, and then its sums
  Accumulator<VALUE_DIM> out;
  Softmax totals;      // `max` is the power of two that `sum` and `out` count in
  float block_max[2];  // and this the one for `probs`

  // Above its first use, or NVRTC 12.6 cannot deduce its type.
  DEV auto where() const {
    if constexpr (WIDE) return p.in_place;
    else return Anywhere{};
  }

  DEV void run() {
    if (!open_tile()) return;
    const Descriptor keys = await_keys();
    ping_pong.wait();
    issue_scores(keys);
    ping_pong.signal();
    await_bits(scores);
    encode(prepare_scores(score_scales()));

    for (;;) {
      totals = {{LOWEST, LOWEST}, {0.f, 0.f}}, out = {};
      while (blocks_left > 0) {
        step++, blocks_left--, key -= BLOCK_KEYS;
        turn();
      }
      const Tile& finished = *tile;
      step++, round++;
      if (!open_tile()) {
        ping_pong.wait();
        ping_pong.signal();
        add_values();
        store(finished);
        return ptx::tma_wait_until_read();
      }
      turn();
      store(finished);
    }
  }

  // Adds the last block to the totals, and gives this one its probabilities.
  DEV void turn() {
    if constexpr (WIDE || GROUPS == 3) {
      ping_pong.wait();
      add_values();
      issue_scores(await_keys());
      ping_pong.signal();
      const float2 scales = score_scales();
      await_bits(scores);
      encode(prepare_scores(scales));
    } else {
      const Descriptor keys = await_keys();
      ping_pong.wait();
      issue_scores(keys);
      const Descriptor values = await_values();
      const Weights weights = weigh_block();
      const float2 scales = score_scales();
      issue_values(product, values, 0);
      ping_pong.signal();
      await_bits<1>(scores);
      const Coding coding = prepare_scores(scales);
      await_bits(product);
      release_values();
      add_product(weights), encode(coding);
    }
  }

  DEV int first_row(const Tile& of) const { return of.row + warp * WARP_ROWS; }
  DEV const RowTerms& terms(u32 of_round, int half) const {
    return shared.row_terms[shared.q_pipeline.stage(of_round)][warp * WARP_ROWS + row_in_warp(half)];
  }

  DEV bool open_tile() {
    tile = &shared.queue.take(round);
    blocks_left = uniform(tile->blocks) - 1;
    if (blocks_left < 0) return false;
    key = uniform(tile->column) + blocks_left * BLOCK_KEYS;
    interior = p.mask.band(tile->sequence).interior(first_row(*tile));
    if constexpr (RAW_QUERIES) quantize_queries();
    else shared.q_pipeline.acquire(round);
    return true;
  }

  DEV void quantize_queries() {
    const int first = uniform(warp) * WARP_ROWS;  // afresh, or these addresses are worked out once and spilled
    const Range queries = tile->sequence.queries;
    const int rows = tile->sequence.keys.length > 0 ? queries.length - tile->row - first : 0;
    const bool present[2] = {row_in_warp(0) < rows, row_in_warp(1) < rows};
    const char* from = p.q.tensor.at(tile->query_head, queries.start + tile->row + first + row_in_warp(0));
    const RotatedRows rotated(present, [&](int half) { return from + 8 * half * p.q.tensor.row_stride; });
    const u32 stage = shared.q_pipeline.stage(round);
    QTile& codes = shared.q[stage];
    RowTerms own[2];
    __syncwarp();  // lanes have read the terms that these replace
    rotated.quantize(centre_of(p, *tile), own, [&](int half, int feature, uint4 sixteen) {
      (uint4&)codes.bytes[codes.swizzled(first + row_in_warp(half), feature / 2) - address(codes)] = sixteen;
    });
    RowTerms* to = shared.row_terms[stage] + first;
    UNROLL for (int half = 0; half < 2; half++)
      if (first_column() == 0) to[row_in_warp(half)] = present[half] ? own[half] : RowTerms{};
    ptx::fence_async();
    ptx::named_sync(1 + GROUPS + warp / 4, 4 * LANES);
  }

  DEV Descriptor<KTile> await_keys() { return shared.k[shared.k_pipeline.acquire(step)]; }
  DEV Descriptor<VTile> await_values() { return shared.v[shared.v_pipeline.acquire(step - 1)]; }
  DEV void release_values() {
    probs.pin();
    shared.v_pipeline.release_after_reads(step - 1);
  }

  DEV void issue_scores(Descriptor<KTile> keys) {
    const Descriptor queries(shared.q[shared.q_pipeline.stage(round)], warp / 4 * GROUP_ROWS);
    const auto from = [&](int k) { return queries.at(0, k); };
    if constexpr (INTEGER_SCORES) multiply_bytes<WgmmaS8>(scores, from, keys, 0, where());
    else multiply_bytes<WgmmaE4m3>(scores, from, keys, 0, where());
  }
  template <int N> DEV void issue_values(Accumulator<N>& product, Descriptor<VTile> values, int column) {
    probs.pin();
    const auto from = [&](int k) { return probs.x + k / 4; };
    if (column == 0 || column == VALUE_DIM) multiply_bytes<WgmmaE4m3>(product, from, values, column, Anywhere{});
    else multiply_bytes<WgmmaE4m3>(product, from, values, column, where());
  }

  // For each row, from the codes' products to q.k less its shift.
  DEV float2 score_scales() const {
    const float key_scale = shared.k_scales[shared.k_pipeline.stage(step)];
    return {terms(round, 0).scale * key_scale, terms(round, 1).scale * key_scale};
  }

  // A probability's code is (score * scale + offset) / BYTE_UNIT.
  struct Coding {
    float scale[2], offset[2];
  };

  // Masks the scores and finds `block_max`.
  DEV Coding prepare_scores(float2 scales) {
    shared.k_pipeline.release_after_reads(step);
    if constexpr (INTEGER_SCORES)
      UNROLL for (int i = 0; i < scores.SIZE; i++) {
        const int sum = __float_as_int(scores[i]);
        scores[i] = TRUE_SCORES ? sum : __int_as_float(__float_as_int(SCORE_ZERO) + sum);  // converting is slower
      }
    if constexpr (TRUE_SCORES) {
      const float shift[2] = {terms(round, 0).shift, terms(round, 1).shift};
      UNROLL for (int i = 0; i < scores.SIZE; i++)
        scores[i] = scores[i] * of_row(scales, scores.half(i)) + shift[scores.half(i)];
      scale_scores(scores, p.scoring, [](int, float, float) {});
    }
    if (key + BLOCK_KEYS > interior.y || LEFT_BOUND && key < interior.x)
      p.mask.band(tile->sequence).hide<LEFT_BOUND, false>(scores, first_row(*tile), key);

    Coding coding;
    float highest[2];
    UNROLL for (int half = 0; half < 2; half++) {
      // Above zero, or hidden scores would turn to NaN.
      const float to_log2 =
          TRUE_SCORES ? p.scoring.unit() * LOG2_E : of_row(scales, half) * (p.scoring.scale * LOG2_E) + TINY;
      highest[half] = maximum(half);
      block_max[half] = (highest[half] - SCORE_ZERO) * to_log2 - LOG2_MAX_VALUE;
      coding.scale[half] = to_log2 * (CODES_PER_DOUBLING * BYTE_UNIT);
      coding.offset[half] = MAX_CODE * BYTE_UNIT - highest[half] * coding.scale[half];
    }
    // A larger offset is rounded by over 1/64 of a code. Rows that see nothing here come this way too.
    const float largest_offset = fmaxf(fabsf(coding.offset[0]), fabsf(coding.offset[1]));
    if (__builtin_expect(__any_sync(ALL_LANES, largest_offset > 0x1p19f * BYTE_UNIT), false)) {
      UNROLL for (int half = 0; half < 2; half++)
        highest[half] = fmaxf(highest[half], LOWEST), coding.offset[half] = MAX_CODE * BYTE_UNIT;
      UNROLL for (int i = 0; i < scores.SIZE; i++) scores[i] -= highest[scores.half(i)];
    }
    return coding;
  }

  DEV float maximum(int half) const {
    return SCORE_ZERO == 0.f ? Softmax::maximum(scores, half, -INF) : Softmax::maximum_of_bits(scores, half, -INF);
  }

  DEV void encode(const Coding& coding) {
    pack_bytes<BLOCK_KEYS>(probs, [&](int i) {
      return scores[i] * coding.scale[scores.half(i)] + coding.offset[scores.half(i)];
    });
  }

  // What the last block's sums, and its P V, count for in each row's totals.
  struct Weights {
    float2 sums, values;
  };

  DEV Weights weigh_block() {
    const float value_scale = shared.v_scales[shared.v_pipeline.stage(step - 1)];
    const float rise = fmaxf(block_max[0] - totals.max[0], block_max[1] - totals.max[1]);
    if (__builtin_expect(__any_sync(ALL_LANES, rise > STALE_MAX), false)) {
      float shrink[2];
      UNROLL for (int half = 0; half < 2; half++) {
        const float higher = fmaxf(totals.max[half], block_max[half]);
        shrink[half] = ptx::exp2(totals.max[half] - higher);
        totals.max[half] = higher, totals.sum[half] *= shrink[half];
      }
      out.scale_rows(shrink);
    }
    const float2 weight = {ptx::exp2(block_max[0] - totals.max[0]), ptx::exp2(block_max[1] - totals.max[1])};
    return {weight, {weight.x * value_scale, weight.y * value_scale}};
  }

  template <int COLUMNS, int N> DEV void add_columns(const Accumulator<N>& from, int first, const Weights& weights) {
    UNROLL for (int i = 0; i < COLUMNS / 2; i++) out[first / 2 + i] += from[i] * of_row(weights.values, from.half(i));
  }
  DEV void add_product(const Weights& weights) {
    add_columns<WIDE ? 0 : VALUE_DIM>(product, 0, weights);
    totals.sum[0] += product[product.SIZE - 4] * weights.sums.x;
    totals.sum[1] += product[product.SIZE - 2] * weights.sums.y;
  }

  // P V with no other product beside it.
  DEV void add_values() {
    const Descriptor values = await_values();
    issue_values(product, values, WIDE ? VALUE_DIM : 0);
    const Weights weights = weigh_block();
    await_bits(product);
    add_product(weights);
    if constexpr (WIDE)
      UNROLL for (int column = 0; column < VALUE_DIM; column += BLOCK_KEYS) {
        issue_values(scores, values, column);
        await_bits(scores);
        add_columns<BLOCK_KEYS>(scores, column, weights);
        out.pin();
      }
    release_values();
  }

  DEV void store(const Tile& finished) {
    const Range queries = finished.sequence.queries;
    const int row = first_row(finished);
    const float sink = sink_of<false>(p.sinks, finished);
    float factor[2], lse[2];
    UNROLL for (int half = 0; half < 2; half++) {
      // What centring K took from all of a row's scores alike.
      const float shift = TRUE_SCORES ? 0.f : terms(round - 1, half).shift * p.scoring.scale;
      const RowTotals total = totals.finish(half, LN_2, sink - shift);
      factor[half] = total.inverse, lse[half] = total.lse + shift;
    }
    if constexpr (!RAW_QUERIES) shared.q_pipeline.release_after_reads(round - 1);
    const int own = uniform(warp);  // afresh, or staging's addresses are worked out once and spilled
    store_output(out, factor, shared.staging[own], p.out, finished, queries, row);
    store_by_row(p.lse, lse[0], lse[1], p.scoring, p.mask, finished, queries, row);
    shared.queue.done(round - 1);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attn_forward_fp8(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const bool disordered = p.mask.is_disordered();
  if (threadIdx.x == 0) {
    shared.q_pipeline.init(1 + LANES, LANES * CONSUMER_WARPS);  // the codes and the row terms arrive apart
    shared.k_pipeline.init(1, LANES * CONSUMER_WARPS);
    shared.v_pipeline.init(1, LANES * CONSUMER_WARPS);
    shared.queue.init(CONSUMER_WARPS + 2);
  }
  for (auto& tile : shared.v)
    if (threadIdx.x < sizeof(tile.quarters) / 4) tile.quarters[threadIdx.x] = VTile::QUARTERS;
  open_pipelines();

  const int warp = warp_index();
  if (warp < 4) {
    ptx::set_registers<PRODUCER_REGISTERS>();
    if (warp == 0) schedule_and_load_keys(p, shared, disordered);
    else if (warp == 1) load_values(p, shared);
    else if (warp == 2) RAW_QUERIES ? prefetch_queries(p, shared) : load_queries(p, shared);
  } else {
    ptx::set_registers<CONSUMER_REGISTERS>();
    Consumer{p, shared, warp - 4}.run();
  }
}
