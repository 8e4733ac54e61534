// Decoding on Hopper: a few rows of queries on many keys, at the speed of memory.
//
// Each block takes an equal range of all sequences' keys (stream_k.cuh). Its producer warps stream them through a
// pipeline, and never pause between sequences. Its consumer warps each take a step of every stage, and combine their
// results at the end of a split. Where a unit was cut, the last worker to finish combines its splits. There is no
// second kernel, and no block waits for another.
//
// A warp has registers for 16 rows. Where there are more, several warps take the same step, each for its own rows.
#include "common/split_rows.cuh"
#include "sm90/queries.cuh"

constexpr int OWN_ROWS = ROWS < WARP_ROWS ? ROWS : WARP_ROWS, STEPS = WARPS * OWN_ROWS / ROWS;  // in a stage
constexpr int STAGE_KEYS = STEPS * STEP_KEYS, KEYS_IN_A_SUM = STEPS * LONG_SUM, CONSUMER_THREADS = LANES * WARPS;
// More producers than stages could get two laps ahead, which a barrier's parity cannot tell.
constexpr int PRODUCERS = STAGES < 4 ? STAGES : 4;
constexpr int PRODUCER_REGISTERS = 88, CONSUMER_REGISTERS = 208;  // with 8 consumer warps; with 4, all have plenty
constexpr int BYTES_A_CYCLE = 24;  // about a block's share of memory's bandwidth

struct Params {
  Stored k, v;
  Strided q, out;
  Mask mask;
  Scoring scoring;
  Pages pages;
  const float* sinks;
  float* lse;
  Mailbox<ROWS>* mailboxes;
  u64 key;  // that raises a mailbox's flag
  StreamKParams stream_k;
};

using KStages = CodedStages<STAGE_KEYS, HEAD_DIM, KEY_FORMAT, KEY_GROUPS, KEY_COEFFICIENT>;
using VStages = CodedStages<STAGE_KEYS, VALUE_DIM, VALUE_FORMAT, VALUE_GROUPS, VALUE_COEFFICIENT>;
using Queries = EightQueries<KStages>;
using Keys = StreamK<ROWS, STEP_KEYS, UNALIGNED ? RUN : 1>;

// Codes are cheapest to unpack to float16. But a small weight times its key's small scale would underflow that.
constexpr Dtype WEIGHT_TYPE = VStages::SCALED_BY_KEY ? BFLOAT16 : VStages::CODED ? FLOAT16 : ELEMENT;
constexpr bool COEFFICIENTS = KEY_GROUPS + VALUE_GROUPS > 0, LEFT_EDGE = LEFT_BOUND || UNALIGNED;

struct Shared {
  KStages k;
  VStages v;
  PartialRow partials[STEPS][ROWS];
  Pipeline<STAGES> pipeline;
  Keys::Scratch scratch;
  bool missing_page[STAGES];
  Split splits[WARPS];
  Split to_combine[2];  // only a range's first and last units can be cut
  int combines;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");
static_assert(2 * sizeof(Mailbox<ROWS>) <= MAILBOX_BYTES, "the host's sizes are off");

// The producer warps take stages in turn, so that each has time to look up its pages.

// A stage comes in runs of RUN keys, one for each lane. TMA makes up the last run with zeros.
DEV void load_stage(const Params& p, Shared& shared, const Split& split, int key, u32 step) {
  constexpr int WHOLE = RUN > STEP_KEYS ? RUN : STEP_KEYS;
  const int keys = min(ceil_div(split.end_key - key, WHOLE) * WHOLE, STAGE_KEYS), start = split.sequence.keys.start;
  const int own = lane() * RUN, column = start + key + own, present = clamp(split.end_key - key - own, 0, RUN);
  Head head = split.kv_head;
  bool missing = false;
  if constexpr (PAGED) head.batch = p.pages.holding(split.sequence.index, column, own < keys && present > 0, missing);
  const int row = present == 0 ? 0 : PAGED ? p.pages.size.remainder(column) : column;
  const KStages::Fetcher k_fetcher(p.k, head);
  const VStages::Fetcher v_fetcher(p.v, head);

  const u32 stage = shared.pipeline.reserve(step), barrier = shared.pipeline.barrier(step);
  if (lane() == 0) {
    if constexpr (PAGED) shared.missing_page[stage] = missing;
    shared.pipeline.expect(step, keys * (KStages::Rows::LOADED_ROW_BYTES + VStages::Rows::LOADED_ROW_BYTES));
  }
  if (own < keys) {
    shared.k.rows[stage].load(p.k.rows.slice(head, row, present), barrier, own);
    shared.v.rows[stage].load(p.v.rows.slice(head, row, present), barrier, own);
  }
  __syncwarp();
  if constexpr (COEFFICIENTS) {
    UNROLL for (int first = 0; first < STAGE_KEYS; first += LANES) {
      // Keys outside the split borrow a neighbour's. They get no weight, and must not bring NaN.
      const int lender = clamp(first + lane(), split.lowest_key - key, split.end_key - 1 - key);
      const int page = PAGED ? __shfl_sync(ALL_LANES, head.batch, lender / RUN) : 0;
      const int its_row = PAGED ? __shfl_sync(ALL_LANES, row, lender / RUN) + (u32)lender % RUN : start + key + lender;
      k_fetcher.fetch(shared.k, stage, first + lane(), page, its_row);
      v_fetcher.fetch(shared.v, stage, first + lane(), page, its_row);
    }
    ptx::arrive_after_copies(barrier);
  }
}

DEV void load(const Params& p, Shared& shared, const Keys& range, int producer) {
  // Asked for all at once, the first stages would also arrive together, and the arithmetic would start late.
  ptx::idle(producer * STAGE_KEYS * (KStages::ROW_BYTES + VStages::ROW_BYTES) / BYTES_A_CYCLE);
  u32 step = 0;
  range.for_each_split([&](const Split& split) {
    if (step > 0 && producer == 0)
      for (int line = lane(); line < ROWS * ceil_div(HEAD_DIM, 64); line += LANES) {
        const Row row(p, split, line % ROWS);
        ptx::prefetch(p.q.at(row.head, row.in_tensor) + line / ROWS * 128);
      }
    for (int key = split.first_key; key < split.end_key; key += STAGE_KEYS, step++)
      if (step % PRODUCERS == producer) load_stage(p, shared, split, key, step);
  });
  ptx::wait_for_copies();
}

// The consumer warps. Their products have keys or features for rows, so that eight queries take half the work of 16.
// A thread thus holds two neighbouring rows of each eight, from `first_column()`, and one key or feature of each eight.

// Element i is in the thread's row `half(i)`. `key_of` gives its key, in a step that starts at `first`.
using Scores = Accumulator<STEP_KEYS / 2>;
DEV int key_of(int first, int i) { return first + i / 4 * 16 + row_in_warp(i % 2); }

// Eight rows' weighted sums of V. Element 2 * octet + i is feature `lane() / 4` of the octet, in the thread's row i.
struct Weighted {
  float sums[2 * VStages::OCTETS] = {};

  DEV void scale_rows(const float (&factor)[2]) {
    UNROLL for (int i = 0; i < 2 * VStages::OCTETS; i++) sums[i] *= factor[i % 2];
  }
  // Starts again from zero. With `adds`, what the rows hold already is kept, times `earlier`.
  DEV void move_to(PartialRow* own_rows, float scale, bool adds, const float (&earlier)[2]) {
    UNROLL for (int i = 0; i < 2 * VStages::OCTETS; i++) {
      float& to = own_rows[i % 2].weighted[VStages::feature(i / 2, lane() / 4)];
      to = sums[i] * scale + (adds ? to * earlier[i % 2] : 0.f);
      sums[i] = 0.f;
    }
  }
};

// One warp's part of a split.
struct Consumer {
  static constexpr int EIGHTS = OWN_ROWS / 8;

  const Params& p;
  const KStages::Reader keys;
  const VStages::Reader values;
  const int lowest_key, sequence;

  int2 seen_by_all;
  struct {
    Queries q;
    float product_scale[2], slope[2];
    int2 seen[2];
    int diagonal[2], query[2], flat_head[2];
    Weighted out;
    OnlineSoftmax<true> softmax = {{-INF, -INF}, {0.f, 0.f}};
  } eights[EIGHTS];

  DEV Consumer(const Params& p, const Shared& shared, const Split& split, int first_row)
      : p(p), keys(shared.k, p.k, split.kv_head), values(shared.v, p.v, split.kv_head), lowest_key(split.lowest_key),
        sequence(split.sequence.index) {
    const Band band = p.mask.band(split.sequence);
    const auto seen_by = [&](const Row& row) {
      return int2{max(row.query + band.before, 0), min(row.query + band.after + 1, split.end_key)};
    };
    seen_by_all = {seen_by(Row(p, split, first_row + OWN_ROWS - 1)).x, seen_by(Row(p, split, first_row)).y};
    UNROLL for (int e = 0; e < EIGHTS; e++) {
      auto& eight = eights[e];
      const Row loaded(p, split, first_row + row_in_warp(e));
      eight.q.load(p.q.at(loaded.head, loaded.in_tensor));
      UNROLL for (int i = 0; i < 2; i++) {
        const Row row(p, split, first_row + 8 * e + first_column() + i);
        eight.product_scale[i] = keys.whole_head * eight.q.scale_of(first_column() + i);
        eight.seen[i] = seen_by(row), eight.diagonal[i] = row.query + split.sequence.offset;
        eight.query[i] = row.query, eight.flat_head[i] = row.flat_head;
        if constexpr (ALIBI) eight.slope[i] = p.scoring.slope(split.sequence, row.flat_head);
      }
    }
  }

  // The step from `key`, which is row `first` of its stage.
  DEV void add(int stage, int first, int key) {
    Scores scores[EIGHTS];
    UNROLL for (int n = 0; n < STEP_KEYS; n += 16) multiply_keys(scores, n / 4, stage, first + n);
    UNROLL for (int e = 0; e < EIGHTS; e++) {
      auto& eight = eights[e];
      scale_scores(scores[e], p.scoring, [](int, float, float) {});
      if constexpr (ALIBI)
        UNROLL for (int i = 0; i < Scores::SIZE; i++)
          scores[e][i] -= eight.slope[Scores::half(i)] * abs(eight.diagonal[Scores::half(i)] - key_of(key, i));
      if constexpr (SCORE_MOD)
        UNROLL for (int i = 0; i < Scores::SIZE; i++) {
          const int head = eight.flat_head[Scores::half(i)], query = eight.query[Scores::half(i)];
          scores[e][i] = modify(p.scoring.score_mod, scores[e][i], sequence, head, query, key_of(key, i)).score;
        }
      if (key + STEP_KEYS > seen_by_all.y || LEFT_EDGE && key < seen_by_all.x) hide(scores[e], key, eight.seen);
      const Rescale change = eight.softmax.add_few(scores[e], p.scoring.unit() * LOG2_E);
      if (change.needed) eight.out.scale_rows(change.factor);
    }
    UNROLL for (int n = 0; n < STEP_KEYS; n += 16) add_values(scores, n / 4, stage, first + n, key + n);
  }

  static DEV void hide(Scores& scores, int key, const int2 (&seen)[2]) {
    UNROLL for (int i = 0; i < Scores::SIZE; i++) {
      const int2 own = seen[Scores::half(i)];
      if (key_of(key, i) >= own.y || LEFT_EDGE && key_of(key, i) < own.x) scores[i] = -INF;
    }
  }

  // Each of these two takes 16 keys, and so a thread's four Scores from `at`.
  DEV void multiply_keys(Scores (&scores)[EIGHTS], int at, int stage, int first) const {
    // Groups are summed apart. Without them there are still two sums, which need not wait for each other.
    constexpr int SUMS = KEY_GROUPS > 1 ? KEY_GROUPS : 2;
    float products[EIGHTS][SUMS][4] = {};
    keys.by_keys<Queries::TYPE>(stage, first, [&](int n, const u32 (&operand)[4]) {
      UNROLL for (int e = 0; e < EIGHTS; e++) {
        float* sum = products[e][KEY_GROUPS > 1 ? KStages::group(n) : n / 2 % 2];
        ptx::warp_multiply_add<Queries::TYPE>(sum, operand, eights[e].q.pairs[n], eights[e].q.pairs[n + 1]);
      }
    });
    UNROLL for (int e = 0; e < EIGHTS; e++) {
      float shifted[4] = {};
      if constexpr (NIBBLE_KEYS) {
        const u32 upper = keys.shifts(stage, first + row_in_warp(0));
        const u32 lower = keys.shifts(stage, first + row_in_warp(1));
        const auto& sums = eights[e].q.sums;
        ptx::warp_multiply_add<FLOAT16>(shifted, {upper, lower, upper, lower}, sums[0], sums[1]);
      }
      UNROLL for (int c = 0; c < 4; c++) {
        const int key = first + row_in_warp(c / 2);
        float product = KEY_GROUPS > 1 ? products[e][0][c] : products[e][0][c] + products[e][1][c];
        if constexpr (KEY_GROUPS > 0) product *= keys.scale(stage, key);
        UNROLL for (int group = 1; group < KEY_GROUPS; group++)
          product += products[e][group][c] * keys.scale(stage, key, group);
        if constexpr (NIBBLE_KEYS) product = product * (QUERY_SUMS_UNIT / nibble_unit(0)) + shifted[c];
        scores[e][at + c % 2 * 2 + c / 2] = product * eights[e].product_scale[c % 2];
      }
    }
  }

  DEV void add_values(const Scores (&weights)[EIGHTS], int at, int stage, int first, int key) {
    u32 packed[EIGHTS][2], kept[2] = {~0u, ~0u};
    UNROLL for (int n = 0; n < 2; n++) {
      const float scale = VStages::SCALED_BY_KEY ? values.scale(stage, first + row_in_warp(n)) : 1.f;
      UNROLL for (int e = 0; e < EIGHTS; e++) {
        const u32 two_rows = ptx::pack<WEIGHT_TYPE>(weights[e][at + n] * scale, weights[e][at + 2 + n] * scale);
        packed[e][n] = ptx::transpose(two_rows);
      }
      // A run that starts with its page may bring keys from before the split. Unless integers, they may hold NaN.
      const int own = key + 8 * n + first_column();
      if constexpr (UNALIGNED && VALUE_FORMAT != INT8 && VALUE_FORMAT != INT4)
        kept[n] = own >= lowest_key ? ~0u : own + 1 == lowest_key ? 0xffff0000 : 0;
    }
    values.by_features<WEIGHT_TYPE>(stage, first, kept, [&](int n, const u32 (&operand)[4]) {
      UNROLL for (int e = 0; e < EIGHTS; e++)
        ptx::warp_multiply_add<WEIGHT_TYPE>(eights[e].out.sums + 2 * n, operand, packed[e][0], packed[e][1]);
    });
  }

  DEV void make_nan() { UNROLL for (auto& eight : eights) eight.softmax.sum[0] = eight.softmax.sum[1] = NOT_A_NUMBER; }

  // With `adds`, the rows hold this warp's results for the split's earlier keys.
  DEV void store(PartialRow* rows, bool adds) {
    UNROLL for (int e = 0; e < EIGHTS; e++) {
      PartialRow* own = rows + 8 * e + first_column();
      const auto& softmax = eights[e].softmax;
      float earlier[2];
      UNROLL for (int i = 0; i < 2; i++)
        earlier[i] = adds ? Softmax::shrinkage(own[i].max, softmax.max[i], p.scoring.unit() * LOG2_E) : 0.f;
      eights[e].out.move_to(own, VALUE_FORMAT == INT4 ? INT4_HEADROOM : values.whole_head, adds, earlier);
      __syncwarp();
      UNROLL for (int i = 0; i < 2; i++) {
        const float sum = softmax.whole_sum(i);
        if (lane() < 4) own[i].max = softmax.max[i], own[i].sum = sum;
      }
    }
  }
};

DEV void meet() { ptx::named_sync(1, CONSUMER_THREADS); }

// Shares a split's results among the consumer threads: `visit(row, feature)` stands for four features.
template <class Visit> DEV void for_each_result(const Split& split, Visit visit) {
  for (int i = 4 * threadIdx.x; i < split.rows * VALUE_DIM; i += 4 * CONSUMER_THREADS)
    visit(i / VALUE_DIM, i % VALUE_DIM);
}

// A block has two mailboxes: for a unit that it opens, and for one that an earlier worker opened.
DEV Mailbox<ROWS>& mailbox_of(const Params& p, const Shared& shared, const Split& split, int worker) {
  const int block = worker * p.stream_k.columns.value + shared.scratch.column;
  return p.mailboxes[2 * block + (worker == split.opener)];
}

// By one warp.
DEV bool others_have_posted(const Params& p, const Shared& shared, const Split& split) {
  bool posted = true;
#pragma unroll 1
  for (int other = split.opener + lane(); other <= split.closer; other += LANES)
    posted &= other == shared.scratch.worker || ptx::load_acquire(&mailbox_of(p, shared, split, other).ready) == p.key;
  return __all_sync(ALL_LANES, posted);
}

// By one warp, once the split is in its mailbox. Whoever finds the others' posted is to combine them all: the last to
// finish, at least. Should two find so, they write the same bits.
DEV void post(const Params& p, Shared& shared, const Split& split, bool is_last) {
  if (!is_last) {
    if (lane() == 0) ptx::store_release(&mailbox_of(p, shared, split, shared.scratch.worker).ready, p.key);
    __syncwarp();
    ptx::fence_sequential();
    is_last = others_have_posted(p, shared, split);
  }
  if (is_last && lane() == 0) shared.to_combine[shared.combines++] = split;
}

DEV void combine_workers(const Params& p, const Shared& shared, const Split& split) {
  const int count = split.closer - split.opener + 1, stride = 2 * p.stream_k.columns.value;
  Mailbox<ROWS>* const first = &mailbox_of(p, shared, split, split.opener);
  const auto mailbox = [=](int n) -> auto& { return first[n * stride - (n > 0)]; };
  for_each_result(split, [&](int row, int feature) {
    write(p, split, row, feature, Partial::combine<16>(count, p.scoring.unit() * LOG2_E, [&](int n) {
      return Partial::of(mailbox(n).rows[row], feature);
    }));
  });
#pragma unroll 1
  for (int n = threadIdx.x; n < count; n += CONSUMER_THREADS) mailbox(n).ready = 0;
}

// One warp's keys of a split, into its rows of `partials`.
DEV void attend(const Params& p, Shared& shared, const Split& split, int warp, u32& step) {
  const int own_step = STEPS < WARPS ? warp % STEPS : warp, first_row = STEPS < WARPS ? warp / STEPS * OWN_ROWS : 0;
  const bool has_rows = first_row == 0 || first_row < split.rows;
  PartialRow* const partials = &shared.partials[own_step][first_row];
  Consumer consumer(p, shared, split, first_row);
  if (RAGGED && split.sequence.bad_tables) consumer.make_nan();
  for (int key = split.first_key; key < split.end_key; key += STAGE_KEYS, step++) {
    const int stage = shared.pipeline.acquire(step), first = own_step * STEP_KEYS;
    if (PAGED && shared.missing_page[stage]) consumer.make_nan();
    if (has_rows && key + first < split.end_key) consumer.add(stage, first, key + first);
    shared.pipeline.release_to_tma(step);
    // Tensor cores truncate each addition, so a long sum is moved out of their accumulators now and then.
    if (const int done = key + STAGE_KEYS - split.first_key; LONG_SUMS && done % KEYS_IN_A_SUM == 0)
      consumer.store(partials, done > KEYS_IN_A_SUM);
  }
  meet();  // the last split's partials have been read
  consumer.store(partials, LONG_SUMS && split.end_key - split.first_key > KEYS_IN_A_SUM - STAGE_KEYS);
}

DEV void combine_warps(const Params& p, Shared& shared, const Split& split, int warp) {
  const bool whole = split.opener == split.closer, posts = !whole && warp == WARPS - 1;
  const bool is_last = posts && others_have_posted(p, shared, split);  // which spares it the fences
  for_each_result(split, [&](int row, int feature) {
    const Partial combined = Partial::combine<STEPS>(STEPS, p.scoring.unit() * LOG2_E, [&](int n) {
      return Partial::of(shared.partials[n][row], feature);
    });
    if (whole) write(p, split, row, feature, combined);
    else combined.store(mailbox_of(p, shared, split, shared.scratch.worker).rows[row], feature);
  });
  if (whole) return;
  meet();
  if (posts) post(p, shared, split, is_last);
}

DEV void compute(const Params& p, Shared& shared, const Keys& range, int warp) {
  u32 step = 0;
  range.for_each_split([&](const Split& split) {
    __syncwarp();
    if (lane() == 0) shared.splits[warp] = split;  // where it takes no register from the loop over keys
    attend(p, shared, split, warp, step);
    meet();
    combine_warps(p, shared, shared.splits[warp], warp);
  });
  meet();
#pragma unroll 1
  for (int n = 0; n < shared.combines; n++) combine_workers(p, shared, shared.to_combine[n]);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attn_decode(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    shared.pipeline.init(COEFFICIENTS ? 1 + LANES : 1, LANES * WARPS);
    shared.combines = 0;
    ptx::fence_async();
  }
  if (threadIdx.x == LANES) ptx::prefetch_map(p.k.rows.map), ptx::prefetch_map(p.v.rows.map);

  // With no tables to read, the range can be found while earlier kernels still run.
  const bool has_tables = RAGGED || p.mask.offsets;
  if (has_tables) ptx::await_earlier_kernels();
  const Keys range{p.stream_k, p.mask, shared.scratch};
  const bool has_range = range.find();
  if (!has_tables) ptx::await_earlier_kernels();
  if (!has_range) return;

  const int warp = warp_index();
  if (warp < WARPS) {
    if constexpr (THREADS > 256) ptx::set_registers<CONSUMER_REGISTERS>();
    compute(p, shared, range, warp);
  } else {
    if constexpr (THREADS > 256) ptx::set_registers<PRODUCER_REGISTERS>();
    if (warp - WARPS < PRODUCERS) load(p, shared, range, warp - WARPS);
  }
}
