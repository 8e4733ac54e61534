// Decoding with many rows for each KV head, on Hopper: MLA, drafts, and queries that list their own keys.
//
// Blocks take equal ranges of all sequences' keys (stream_k.cuh), 64 rows of queries times heads at a time. A producer
// warpgroup gathers the keys row by row, so they may lie in pages of any size or be named by a list. One consumer
// warpgroup makes the scores and multiplies by V. Values wider than its registers hold get a second, which is handed
// the probabilities and takes half the columns. A second kernel combines the splits of the units that were cut.
#include "common/epilogue.cuh"
#include "common/split_rows.cuh"
#include "sm90/gather.cuh"

constexpr int ROWS = GROUP_ROWS, OWN_COLUMNS = VALUE_DIM / GROUPS, CONSUMER_THREADS = 4 * LANES * GROUPS;
constexpr int PRODUCER_REGISTERS = 96, SCORING_REGISTERS = 224, SECOND_REGISTERS = 184;  // with two groups
constexpr int COMBINING_THREADS = 256;

struct Cache {
  Strided rows, scale;  // codes have one scale for each head
};

struct Params {
  Cache k, v;
  Strided q, out;
  Mask mask;
  Scoring scoring;
  Pages pages;
  Dense indices;
  const float* sinks;
  float* lse;
  Split* opened;         // for each block, the unit that it began and did not finish
  PartialRow* partials;  // two tiles for each block: for a unit that an earlier worker opened, and for its own
  StreamKParams stream_k;
  // Query heads that are too many for a tile are dealt into runs, which stream-K takes for KV heads.
  Divisor runs_per_kv_head, heads_per_list;

  DEV Head stored_head(const Split& split) const {
    return {split.kv_head.batch, split.kv_head.group, runs_per_kv_head.quotient(split.kv_head.index)};
  }
  DEV PartialRow* partials_of(const Split& split, int worker, int column) const {
    return partials + (2 * (worker * stream_k.columns.value + column) + (worker == split.opener)) * ROWS;
  }
};

using Keys = StreamK<ROWS, BLOCK_KEYS, 1>;
using KTile = SharedTile<BLOCK_KEYS, HEAD_DIM>;
using VTile = SharedTile<BLOCK_KEYS, VALUE_DIM>;

// What the producer found on its way to a block's keys.
struct KeyFacts {
  alignas(8) bool present[BLOCK_KEYS];
  bool missing_page[4];
};

struct Shared {
  SharedTile<ROWS, HEAD_DIM> q;
  KTile k[STAGES];
  Buffers<VTile, VALUE_IN_KEY ? 0 : STAGES> v;
  Buffers<SharedTile<ROWS, BLOCK_KEYS>, GROUPS - 1> probs;
  float2 factors[GROUPS > 1 ? ROWS / 2 : 1];  // that come with them, for the rows' sums so far
  KeyFacts facts[STAGES];
  Split splits[2];  // one with no rows ends the queue
  Pipeline<STAGES> kv_pipeline;
  Pipeline<2> split_pipeline;
  Pipeline<1> q_pipeline, probs_pipeline;
  Keys::Scratch scratch;

  DEV const VTile& values(u32 stage) { return VALUE_IN_KEY ? (const VTile&)k[stage] : v[stage]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");
static_assert(sizeof(Split) <= SPLIT_BYTES, "the host's sizes are off");

// The producer

// What a thread has written, or will have once its copies land, goes to the tensor cores.
template <int N> DEV void publish_gathered(Pipeline<N>& pipeline, u32 step) {
  ptx::arrive_after_copies(pipeline.barrier(step));
  pipeline.publish(step);
}

template <bool LONG> struct Index { using Type = int; };
template <> struct Index<true> { using Type = i64; };

// A thread's rows of a block, on the way from places in the split through keys to pages. A load queues behind the
// copies before it, so each step is begun a block ahead of the next.
struct Lookup {
  static constexpr int EACH = BLOCK_KEYS / ROWS_AT_ONCE;
  Index<LONG_INDICES>::Type listed[EACH];
  int columns[EACH], pages[EACH];  // a column of -1 is no key

  DEV void read_list(const Params& p, const Split& split, int first) {
    const Row row(p, split, 0);
    const Head list = {row.head.batch, 0, TOP_K ? p.heads_per_list.quotient(row.flat_head) : 0};
    UNROLL for (int n = 0; n < EACH; n++) {
      const int place = first + gathered_row(n);
      const auto* entry = (const Index<LONG_INDICES>::Type*)p.indices.at(list, row.in_tensor, place);
      listed[n] = place >= split.end_key ? -1 : TOP_K ? __ldg(entry) : place;
    }
  }
  // A list's keys are held against the band here, since it has only one query.
  DEV void read_pages(const Params& p, const Split& split) {
    const Range seen = TOP_K ? p.mask.band(split.sequence).reach<1>(Row(p, split, 0).query, 1) : Range{0, MAX_LENGTH};
    UNROLL for (int n = 0; n < EACH; n++) {
      columns[n] = listed[n] >= seen.start && listed[n] < seen.end() ? split.sequence.keys.start + (int)listed[n] : -1;
      pages[n] = PAGED && columns[n] >= 0 ? p.pages.id(split.sequence.index, columns[n]) : split.kv_head.batch;
    }
  }
};

DEV void gather_block(const Params& p, Shared& shared, const Split& split, Lookup& lookup, int first, u32 step) {
  constexpr int EACH = Lookup::EACH;
  const Head head = p.stored_head(split);
  int pages[EACH], rows[EACH];
  bool missing = false;
  UNROLL for (int n = 0; n < EACH; n++) {
    pages[n] = lookup.pages[n], rows[n] = lookup.columns[n];
    if (PAGED && rows[n] >= 0) {
      missing |= !p.pages.exists(pages[n]);
      rows[n] = p.pages.exists(pages[n]) ? p.pages.size.remainder(rows[n]) : -1;
    }
  }
  lookup.read_pages(p, split);
  lookup.read_list(p, split, first + 2 * BLOCK_KEYS);
  const auto row_of = [&](const Cache& cache, int n) {
    return cache.rows.at({rows[n] < 0 ? 0 : pages[n], head.group, head.index}, max(rows[n], 0));
  };
  // With few buffers, or through registers, too little would be on its way from memory.
  if constexpr (STAGES < 3 || KEY_FORMAT != ELEMENT)
    UNROLL for (int n = 0; n < EACH; n++) if (rows[n] >= 0) prefetch_row<KEY_FORMAT, HEAD_DIM>(row_of(p.k, n));

  const u32 stage = shared.kv_pipeline.reserve(step);
  UNROLL for (int n = 0; n < EACH; n++) {
    gather_row<KEY_FORMAT>(shared.k[stage], n, row_of(p.k, n), rows[n] >= 0);
    if constexpr (!VALUE_IN_KEY) gather_row<ELEMENT>(shared.v[stage], n, row_of(p.v, n), rows[n] >= 0);
    if (TOP_K && lane() % 8 == 0) shared.facts[stage].present[gathered_row(n)] = rows[n] >= 0;
  }
  if constexpr (PAGED) {
    missing = __any_sync(ALL_LANES, missing);
    if (lane() == 0) shared.facts[stage].missing_page[threadIdx.x / LANES % 4] = missing;
  }
  publish_gathered(shared.kv_pipeline, step);
}

DEV void produce(const Params& p, Shared& shared, const Keys& range) {
  const bool leads = threadIdx.x == CONSUMER_THREADS;
  u32 round = 0, step = 0;
  const auto post = [&](const Split& split) -> const Split& {
    Split& slot = shared.splits[shared.split_pipeline.reserve(round)];
    if (leads) slot = split;
    shared.split_pipeline.publish(round);
    return shared.splits[shared.split_pipeline.acquire(round)];  // where it takes no registers
  };
  range.for_each_split([&](const Split& found) {
    const Split& split = post(found);
    if (leads && split.opener == shared.scratch.worker && split.closer != split.opener) p.opened[blockIdx.x] = split;
    UNROLL for (int n = 0; n < ROWS / ROWS_AT_ONCE; n++) {
      const Row row(p, split, gathered_row(n));
      prefetch_row<ELEMENT, HEAD_DIM>(p.q.at(row.head, row.in_tensor));
    }
    int first = split.first_key;
    Lookup lookup;
    lookup.read_list(p, split, first);
    lookup.read_pages(p, split);
    lookup.read_list(p, split, first + BLOCK_KEYS);
    do {
      // A buffer for keys comes free before Q's does.
      gather_block(p, shared, split, lookup, first, step++);
      if (first == split.first_key) {
        shared.q_pipeline.reserve(round);
        UNROLL for (int n = 0; n < ROWS / ROWS_AT_ONCE; n++) {
          const Row row(p, split, gathered_row(n));
          gather_row<ELEMENT>(shared.q, n, p.q.at(row.head, row.in_tensor), true);
        }
        publish_gathered(shared.q_pipeline, round);
      }
    } while ((first += BLOCK_KEYS) < split.end_key);
    shared.split_pipeline.release_after_reads(round++);
  });
  post(Split{});
  ptx::wait_for_copies();
}

// The consumers

// The first group SCORES. Each block's probabilities, and after the last the rows' final factors, go to the second.
template <bool SCORES> struct Consumer {
  const Params& p;
  Shared& shared;
  const int warp;  // in its group

  u32 round = 0, step = 0, handed = 0;
  Accumulator<OWN_COLUMNS> out;
  Packed<BLOCK_KEYS> probs;
  SpeculativeSoftmax softmax;

  DEV void run() {
    for (;; shared.split_pipeline.release_after_reads(round++)) {
      const Split& split = shared.splits[shared.split_pipeline.acquire(round)];
      if (uniform(split.rows) == 0) return;
      if constexpr (SCORES) shared.q_pipeline.acquire(round);
      const int first = uniform(split.first_key), end = uniform(split.end_key);
      int key = first;
      do add_block(split, key, key == first, key + BLOCK_KEYS >= end);
      while (step++, (key += BLOCK_KEYS) < end);
      store(split);
    }
  }

  DEV int own_row(int half) const { return warp * WARP_ROWS + row_in_warp(half); }

  DEV void add_block(const Split& split, int key, bool is_first, bool is_last) {
    const u32 stage = shared.kv_pipeline.acquire(step);
    ptx::fence_async();
    Rescale change{false, {1.f, 1.f}};
    if constexpr (SCORES) {
      Accumulator<BLOCK_KEYS> scores;
      // Looked up each time, or Q's many descriptors are worked out once and spilled.
      multiply_transposed(scores, Descriptor((&shared.q)[uniform(0)]), Descriptor(shared.k[stage]));
      // Under the product, since it reads shared memory.
      const Limits limits = limits_of(split, shared.facts[stage], key);
      await(scores);
      if (is_last) shared.q_pipeline.release(round);
      prepare_scores(scores, split, shared.facts[stage], key, limits);
      const float to_log2 = p.scoring.unit() * LOG2_E;
      const auto kept = [](int, float probability) { return probability; };
      if (is_first) {
        softmax.start(scores);
        softmax.add_exactly(scores, probs, to_log2, kept);
      } else if (const Rescale found = softmax.add(scores, probs, to_log2, kept, false); found.needed) {
        change = found;
      }
      if (limits.is_bad) softmax.sum[0] = softmax.sum[1] = NOT_A_NUMBER;
    }
    hand_over(change.factor, true);
    if constexpr (!SCORES) change.needed = __any_sync(ALL_LANES, change.factor[0] != 1.f || change.factor[1] != 1.f);
    if (change.needed) out.scale_rows(change.factor);
    multiply_add(out, probs, Descriptor(shared.values(stage), 0, SCORES ? 0 : OWN_COLUMNS), !is_first);
    await(out);
    probs.pin();
    shared.kv_pipeline.release_after_reads(step);
  }

  // From each warp of the first group to the same warp of the second.
  DEV void hand_over(float (&factor)[2], bool with_probs) {
    if constexpr (GROUPS > 1) {
      float2& factors = shared.factors[warp * WARP_ROWS / 2 + row_in_warp(0)];
      if constexpr (SCORES) {
        shared.probs_pipeline.reserve(handed);
        if (with_probs) store_packed(probs, shared.probs[0], warp * WARP_ROWS);
        if (first_column() == 0) factors = {factor[0], factor[1]};
        shared.probs_pipeline.publish(handed++);
      } else {
        shared.probs_pipeline.acquire(handed);
        if (with_probs) probs.load(shared.probs[0], warp * WARP_ROWS);
        factor[0] = factors.x, factor[1] = factors.y;
        shared.probs_pipeline.release_after_reads(handed++);
      }
    }
  }

  // Of the keys of a block that a thread's rows see.
  struct Limits {
    int first[2], end[2];
    bool hides, is_bad;
  };

  DEV Limits limits_of(const Split& split, const KeyFacts& facts, int key) const {
    static_assert(!TOP_K || BLOCK_KEYS == 2 * LANES, "a lane looks at two keys");
    Limits limits;
    bool hides = TOP_K && ((const u16*)facts.present)[lane()] != 0x101;
    if constexpr (!TOP_K)
      UNROLL for (int half = 0; half < 2; half++) {
        const Band band = p.mask.band(split.sequence);
        const int query = Row(p, split, own_row(half)).query;
        limits.first[half] = max(query + band.before, 0) - key;
        limits.end[half] = clamp(query + band.after + 1, 0, split.end_key) - key;
        hides |= LEFT_BOUND && limits.first[half] > 0 || limits.end[half] < BLOCK_KEYS;
      }
    limits.hides = __any_sync(ALL_LANES, hides);
    limits.is_bad = PAGED && (const u32&)facts.missing_page || RAGGED && split.sequence.bad_tables;
    return limits;
  }

  DEV void prepare_scores(Accumulator<BLOCK_KEYS>& scores, const Split& split, const KeyFacts& facts, int key,
                          const Limits& limits) const {
    if constexpr (KEY_FORMAT != ELEMENT) {
      const float scale = scale_of_head<true, KEY_COEFFICIENT>(p.k.scale, p.stored_head(split));
      scores.scale_rows({scale, scale});
    }
    scale_scores(scores, p.scoring, [](int, float, float) {});
    if constexpr (ALIBI || SCORE_MOD) {
      const Row rows[2] = {Row(p, split, own_row(0)), Row(p, split, own_row(1))};
      const Sequence& of = split.sequence;
      UNROLL for (int i = 0; i < scores.SIZE; i++) {
        const Row& row = rows[scores.half(i)];
        const int j = key + first_column() + scores.column(i);
        if constexpr (ALIBI) scores[i] -= p.scoring.slope(of, row.flat_head) * abs(row.query + of.offset - j);
        scores[i] = modify(p.scoring.score_mod, scores[i], of.index, row.flat_head, row.query, j).score;
      }
    }
    if (limits.hides)
      UNROLL for (int i = 0; i < scores.SIZE; i++) {
        const int j = first_column() + scores.column(i), half = scores.half(i);
        if (TOP_K ? !facts.present[j] : j >= limits.end[half] || LEFT_BOUND && j < limits.first[half]) scores[i] = -INF;
      }
  }

  // A whole unit's rows go to the output, and a split's to its partials.
  DEV void store(const Split& split) {
    const bool whole = uniform(split.opener == split.closer);
    const Row rows[2] = {Row(p, split, own_row(0)), Row(p, split, own_row(1))};
    const bool exists[2] = {own_row(0) < split.rows, own_row(1) < split.rows};
    PartialRow* partials = p.partials_of(split, shared.scratch.worker, shared.scratch.column);
    float factor[2];
    if constexpr (SCORES)
      UNROLL for (int half = 0; half < 2; half++) {
        const RowTotals totals = softmax.finish(half, p.scoring.unit(), SINKS ? p.sinks[rows[half].flat_head] : -INF);
        const bool writes = exists[half] && first_column() == 0;
        const float scale = scale_of_head<VALUE_FORMAT != ELEMENT, VALUE_COEFFICIENT>(p.v.scale, p.stored_head(split));
        factor[half] = whole ? totals.inverse * scale : scale;
        ptx::store(writes && whole && p.lse, rows[half].lse(p), totals.lse);
        ptx::store(writes && !whole, &partials[own_row(half)].max, softmax.max[half], softmax.whole_sum(half));
      }
    hand_over(factor, false);
    constexpr int COLUMN = SCORES ? 0 : OWN_COLUMNS, OUT_BYTES = OUT_TYPE == FLOAT32 ? 4 : 2;
    if (whole)
      store_rows<OUT_TYPE>(out, factor, exists, [&](int half) {
        return p.out.at(rows[half].head, rows[half].in_tensor) + OUT_BYTES * COLUMN;
      });
    else
      store_rows<FLOAT32>(out, factor, exists, [&](int half) {
        return (char*)&partials[own_row(half)].weighted[COLUMN];
      });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attn_wide_decode(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    shared.kv_pipeline.init(2 * GATHERERS, CONSUMER_THREADS);
    shared.q_pipeline.init(2 * GATHERERS, 4);
    shared.split_pipeline.init(GATHERERS, THREADS);
    shared.probs_pipeline.init(4 * LANES, 4 * LANES);
  }
  ptx::await_earlier_kernels();
  if (threadIdx.x == CONSUMER_THREADS) p.opened[blockIdx.x].rows = 0;
  const Keys range{p.stream_k, p.mask, shared.scratch};
  if (!range.find()) return;

  const int warp = warp_index();
  if (warp >= 4 * GROUPS) {
    if constexpr (GROUPS > 1) ptx::set_registers<PRODUCER_REGISTERS>();
    produce(p, shared, range);
  } else if (warp < 4) {
    if constexpr (GROUPS > 1) ptx::set_registers<SCORING_REGISTERS>();
    Consumer<true>{p, shared, warp}.run();
  } else if constexpr (GROUPS > 1) {
    ptx::set_registers<SECOND_REGISTERS>();
    Consumer<false>{p, shared, warp - 4}.run();
  }
}

// A thread takes four features of one row of one of the first kernel's blocks.
extern "C" __global__ void __launch_bounds__(COMBINING_THREADS) attn_combine_splits(const __grid_constant__ Params p) {
  constexpr int BLOCKS_FOR_EACH = ceil_div(ROWS * VALUE_DIM / 4, COMBINING_THREADS);
  ptx::await_earlier_kernels();
  const int opener = blockIdx.x / BLOCKS_FOR_EACH;
  const int at = 4 * (blockIdx.x % BLOCKS_FOR_EACH * COMBINING_THREADS + threadIdx.x);
  const int row = at / VALUE_DIM, feature = at % VALUE_DIM, column = p.stream_k.columns.remainder(opener);
  if (row >= p.opened[opener].rows) return;
  const Split split = p.opened[opener];
  const auto part = [&](int n) { return Partial::of(p.partials_of(split, split.opener + n, column)[row], feature); };
  write(p, split, row, feature, Partial::combine<4>(split.closer - split.opener + 1, p.scoring.unit() * LOG2_E, part));
}
