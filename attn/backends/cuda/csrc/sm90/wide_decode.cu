// Decoding with many rows for each KV head, on Hopper: MLA, drafts, and queries that list their own keys.
//
// Blocks take equal ranges of all sequences' keys (stream_k.cuh), 64 rows of queries times heads at a time. A producer
// warpgroup has TMA bring the keys, or else gathers them row by row, as from small pages, by a list or as codes.
// A second kernel combines the splits of the units that were cut.
//
// Values wider than a consumer warpgroup's registers hold are shared by two, with half the columns each. They score
// alternate blocks and hand each other the probabilities, so that one's softmax falls under the other's products:
//
//     first group     S0   softmax   P0 V0             P1 V1   S2   softmax
//     second group         S1        P0 V0, softmax    P1 V1        S3
//
// Such keys leave room for only two buffers, so the products would wait for each load. A buffer is therefore filled and
// freed in PIECES, from its last columns to its first, which is the order in which they are last read.
#include "common/epilogue.cuh"
#include "common/split_rows.cuh"
#include "sm90/gather.cuh"

constexpr int ROWS = GROUP_ROWS, OWN_COLUMNS = VALUE_DIM / GROUPS, CONSUMER_THREADS = 4 * LANES * GROUPS;
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;  // with two groups
constexpr int PIECES = ceil_div(HEAD_DIM, PIECE_COLUMNS);
constexpr bool ROLLS = RUN > 0 && !VALUE_IN_KEY;  // see Slice::load_rolled
constexpr int KEY_ROLL = ROLLS ? HEAD_DIM % CHUNK : 0, VALUE_ROLL = ROLLS ? VALUE_DIM % CHUNK : 0;
constexpr int COMBINING_THREADS = 256;
static_assert(PIECES == 1 || VALUE_IN_KEY && RUN > 0 && PIECE_COLUMNS == OWN_COLUMNS, "one group frees each");

struct Cache {
  Operand rows;
  Strided scale;  // codes have one for each head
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
using QTile = SharedTile<ROWS, HEAD_DIM>;
using KTile = SharedTile<BLOCK_KEYS, HEAD_DIM>;
using VTile = SharedTile<BLOCK_KEYS, VALUE_DIM>;

// What the producer found on its way to a block's keys.
struct KeyFacts {
  alignas(8) bool present[BLOCK_KEYS];
  bool missing_page[4];
};

struct Shared {
  QTile q;
  KTile k[STAGES];
  Buffers<VTile, VALUE_IN_KEY ? 0 : STAGES> v;
  Buffers<SharedTile<ROWS, BLOCK_KEYS>, GROUPS - 1> probs;
  float2 of_rows[GROUPS][GROUPS > 1 ? ROWS / 2 : 1];  // the maxima that come with them, and at the end the sums
  KeyFacts facts[STAGES];
  Split splits[2];  // one with no rows ends the queue
  Pipeline<STAGES> kv_pipelines[PIECES];  // the last is of `facts` too
  Pipeline<2> split_pipeline;
  Pipeline<1> q_pipeline, from_group[GROUPS];
  Keys::Scratch scratch;

  DEV const VTile& values(u32 stage) { return VALUE_IN_KEY ? (const VTile&)k[stage] : v[stage]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");
static_assert(sizeof(Split) <= SPLIT_BYTES, "the host's sizes are off");

// The producer

template <bool LONG> struct Index { using Type = int; };
template <> struct Index<true> { using Type = i64; };

using KeyGather = Gather<KTile, KEY_FORMAT>;

// A thread's own key of each block, on its way from a place in the split through a column and a page to an address.
// Each step waits for a load, and so is taken a block ahead of the next.
struct Lookup {
  using Entry = Index<LONG_INDICES>::Type;

  const Params& p;
  const Split& split;
  const char *list, *first_key, *first_value;  // the last two in page 0
  Range seen;

  int place;
  Entry listed;
  int column, page;  // a column of -1 is no key
  const char *key, *value;
  bool missing_page;

  DEV Lookup(const Params& p, const Split& split) : p(p), split(split), place(split.first_key + KeyGather::own_row()) {
    const Row row(p, split, 0);
    if constexpr (TOP_K) {  // A list's keys are held against the band here, since it has only one query.
      list = p.indices.at({row.head.batch, 0, p.heads_per_list.quotient(row.flat_head)}, row.in_tensor, 0);
      seen = p.mask.band(split.sequence).reach<1>(row.query, 1);
    }
    Head head = p.stored_head(split);
    if constexpr (PAGED) head.batch = 0;
    first_key = p.k.rows.tensor.at(head, 0), first_value = p.v.rows.tensor.at(head, 0);
    read_list(), read_page(), read_list(), advance();
  }

  DEV void advance() { find_rows(), read_page(), read_list(); }

 private:
  DEV void read_list() {
    if (place >= split.end_key) listed = -1;
    else listed = TOP_K ? __ldg((const Entry*)(list + place * p.indices.column_stride)) : place;
    place += BLOCK_KEYS;
  }
  DEV void read_page() {
    const bool is_seen = TOP_K ? listed >= seen.start && listed < seen.end() : listed >= 0;
    column = is_seen ? split.sequence.keys.start + (int)listed : -1;
    page = PAGED && is_seen ? p.pages.id(split.sequence.index, column) : 0;
  }
  DEV void find_rows() {
    missing_page = PAGED && column >= 0 && !p.pages.exists(page);
    const u32 row = PAGED ? p.pages.size.remainder(column) : column;
    const auto in = [&](const char* first, const Strided& rows) {
      return column < 0 || missing_page ? nullptr : first + (u32)page * rows.batch_stride + row * rows.row_stride;
    };
    key = in(first_key, p.k.rows.tensor), value = in(first_value, p.v.rows.tensor);
    if constexpr (KEY_FORMAT != ELEMENT) KeyGather::prefetch(key);  // since the producer waits for codes
  }
};

DEV void fill_block(Shared& shared, Lookup& lookup, u32 step) {
  const u32 stage = shared.kv_pipelines[0].reserve(step);
  KeyGather::start(shared.k[stage], lookup.key);
  if constexpr (!VALUE_IN_KEY) Gather<VTile>::start(shared.v[stage], lookup.value);
  if (TOP_K && lane() % 8 < KeyGather::EACH) shared.facts[stage].present[KeyGather::own_row()] = lookup.key;
  if constexpr (PAGED) {
    const bool missing = __any_sync(ALL_LANES, lookup.missing_page);
    if (lane() == 0) shared.facts[stage].missing_page[threadIdx.x / LANES % 4] = missing;
  }
  if constexpr (KEY_FORMAT != ELEMENT) lookup.advance(), KeyGather::convert(shared.k[stage]);
  publish_gathered(shared.kv_pipelines[0], step);
  if constexpr (KEY_FORMAT == ELEMENT) lookup.advance();
}

// Where keys lie in runs of RUN rows, one warp has TMA bring them. Each lane looks up a run's page, a block ahead.
struct Runs {
  const Params& p;
  const Split& split;
  int key = split.first_key + lane() * RUN, page;

  DEV Runs(const Params& p, const Split& split) : p(p), split(split) { read_page(); }
  DEV int rows() const { return lane() * RUN < BLOCK_KEYS ? clamp(split.end_key - key, 0, RUN) : 0; }
  DEV void read_page() { page = !PAGED ? split.kv_head.batch : rows() > 0 ? p.pages.id(split.sequence.index, key) : 0; }
};

DEV void fill_block(Shared& shared, Runs& runs, u32 step) {
  if (warp_index() > 4 * GROUPS) return;
  const Params& p = runs.p;
  const bool exists = !PAGED || runs.rows() == 0 || p.pages.exists(runs.page);
  Head head = p.stored_head(runs.split);
  head.batch = exists ? runs.page : 0;
  const int start = PAGED ? p.pages.size.remainder(runs.key) : runs.split.sequence.keys.start + runs.key;
  const int rows = exists ? runs.rows() : 0;
  const Slice k = p.k.rows.slice(head, start, rows).used_once();
  const Slice v = p.v.rows.slice(head, start, rows).used_once();
  runs.key += BLOCK_KEYS, runs.read_page();

  const u32 missing = __any_sync(ALL_LANES, !exists);
  UNROLL for (int piece = PIECES - 1; piece >= 0; piece--) {
    const u32 stage = shared.kv_pipelines[piece].reserve(step), barrier = shared.kv_pipelines[piece].barrier(step);
    const int first = piece * PIECE_COLUMNS, end = min(first + PIECE_COLUMNS, HEAD_DIM);
    const u32 bytes = ceil_div(end - first, CHUNK) * BLOCK_KEYS * CHUNK_BYTES + !VALUE_IN_KEY * VTile::BYTES;
    if (piece == PIECES - 1 && lane() == 0) (u32&)shared.facts[stage].missing_page = missing;
    ptx::barrier_expect(lane() == 0, barrier, bytes);
#pragma unroll 1
    for (int run = 0; run * RUN < BLOCK_KEYS; run++) {
      const Slice keys = k.of_lane(run), values = VALUE_IN_KEY ? v : v.of_lane(run);
      if (ptx::elect_one()) {
        keys.load_rolled<KEY_ROLL>(shared.k[stage], barrier, run * RUN, first, end);
        if constexpr (!VALUE_IN_KEY) values.load_rolled<VALUE_ROLL>(shared.v[stage], barrier, run * RUN);
      }
    }
  }
}

DEV auto source_of(const Params& p, const Split& split) {
  if constexpr (RUN > 0) return Runs(p, split);
  else return Lookup(p, split);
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
    const Row row(p, split, Gather<QTile>::own_row());
    const char* query = p.q.at(row.head, row.in_tensor);
    Gather<QTile>::prefetch(query);
    auto source = source_of(p, split);
    int first = split.first_key;
    do {
      // A buffer for keys comes free before Q's does.
      fill_block(shared, source, step++);
      if (first == split.first_key) {
        shared.q_pipeline.reserve(round);
        Gather<QTile>::start(shared.q, query);
        publish_gathered(shared.q_pipeline, round);
      }
    } while ((first += BLOCK_KEYS) < split.end_key);
    shared.split_pipeline.release_after_reads(round++);
  });
  post(Split{});
  ptx::wait_for_copies();
}

// The consumers

template <int GROUP> struct Consumer {
  using Scores = Accumulator<BLOCK_KEYS>;
  using Probabilities = Packed<BLOCK_KEYS>;
  static constexpr int COLUMN = (GROUPS - 1 - GROUP) * OWN_COLUMNS;  // of the values

  const Params& p;
  Shared& shared;
  const int warp;  // in its group

  u32 round = 0, step = 0, handed = 0, taken = 0;
  Accumulator<OWN_COLUMNS> out;
  CheckedSoftmax softmax;  // the groups share its maxima, and each sums its own blocks

  DEV void run() {
    for (;; shared.split_pipeline.release_after_reads(round++)) {
      const Split& split = shared.splits[shared.split_pipeline.acquire(round)];
      if (uniform(split.rows) == 0) return;
      shared.q_pipeline.acquire(round);
      ptx::fence_async();
      softmax.clear();
      const int first = uniform(split.first_key), end = uniform(split.end_key);
      if (GROUP == 1 && first + BLOCK_KEYS >= end) shared.q_pipeline.release(round);
      int key = first;
      do add_blocks(split, key, end, key > first);
      while ((key += GROUPS * BLOCK_KEYS) < end);
      store(split);
    }
  }

  DEV int own_row(int half) const { return warp * WARP_ROWS + row_in_warp(half); }

  // One for each group, unless the split ends first.
  DEV void add_blocks(const Split& split, int key, int end, bool has_sums) {
    const bool has_second = GROUPS > 1 && key + BLOCK_KEYS < end;
    Probabilities own, others;
    if constexpr (GROUP == 0) {
      const Rescale change = weigh(own, split, step, key, end, [](Scores& scores) { await(scores); });
      start_values(own, change, has_sums), finish_values(own);
      if (has_second) start_values(others, take_over(others), true), finish_values(others);
    } else if (has_second) {
      const Rescale change = weigh(own, split, step + 1, key + BLOCK_KEYS, end, [&](Scores& scores) {
        start_values(others, take_over(others), has_sums);
        await<1>(scores);
      });
      finish_values(others);
      start_values(own, change, true), finish_values(own);
    } else {
      start_values(others, take_over(others), has_sums), finish_values(others);
    }
  }

  // Takes the block of step `own_step` as far as its probabilities, which the other group gets too.
  template <class Await>
  DEV Rescale weigh(Probabilities& probs, const Split& split, u32 own_step, int key, int end, Await await_scores) {
    const u32 stage = Pipeline<STAGES>::stage(own_step);
    Scores scores;
    // Looked up each time, or Q's many descriptors are worked out once and spilled.
    const Descriptor queries((&shared.q)[uniform(0)]);
    multiply_by_pieces<PIECE_COLUMNS, KEY_ROLL>(scores, queries, Descriptor(shared.k[stage]), [&](int piece) {
      shared.kv_pipelines[piece].acquire(own_step);
      if constexpr (RUN == 0) ptx::fence_async();
    });
    // Under the product, since it reads shared memory.
    const Limits limits = limits_of(split, shared.facts[stage], key);
    await_scores(scores);
    UNROLL for (int piece = GROUPS; piece < PIECES; piece++) shared.kv_pipelines[piece].release_after_reads(own_step);
    if (key + GROUPS * BLOCK_KEYS >= end) shared.q_pipeline.release(round);
    prepare_scores(scores, split, shared.facts[stage], key, limits);
    Rescale change{false};
    if (!__all_sync(ALL_LANES, softmax.serves(scores, to_log2()))) change = softmax.search(scores, to_log2());
    softmax.add(scores, probs, to_log2(), [](int, float probability) { return probability; });
    if (limits.is_bad) softmax.sum[0] = softmax.sum[1] = NOT_A_NUMBER;
    if constexpr (GROUPS > 1) hand(softmax.max, [&] { store_packed(probs, shared.probs[0], warp * WARP_ROWS); });
    return change;
  }
  DEV float to_log2() const { return p.scoring.unit() * LOG2_E; }

  DEV Rescale take_over(Probabilities& probs) {
    const float2 max = take([&] { probs.load(shared.probs[0], warp * WARP_ROWS); });
    if (!__any_sync(ALL_LANES, max.x != softmax.max[0] || max.y != softmax.max[1])) return {false};
    return softmax.raise({max.x, max.y}, to_log2());
  }

  DEV void start_values(Probabilities& probs, const Rescale& change, bool has_sums) {
    if (change.needed) out.scale_rows(change.factor);
    const VTile& values = shared.values(Pipeline<STAGES>::stage(step));
    multiply_add(out, probs, Descriptor(values, 0, COLUMN), has_sums);
  }
  DEV void finish_values(Probabilities& probs) {
    await(out);
    probs.pin();
    shared.kv_pipelines[PIECES > 1 ? COLUMN / PIECE_COLUMNS : 0].release_after_reads(step++);
  }

  // From each warp to the same warp of the other group. They write probabilities in turn, so one buffer serves both.
  template <class Write> DEV void hand(const float (&of_rows)[2], Write write) {
    shared.from_group[GROUP].reserve(handed);
    write();
    if (first_column() == 0) shared.of_rows[GROUP][warp * WARP_ROWS / 2 + row_in_warp(0)] = {of_rows[0], of_rows[1]};
    shared.from_group[GROUP].publish(handed++);
  }
  template <class Read> DEV float2 take(Read read) {
    constexpr int OTHER = GROUPS - 1 - GROUP;
    shared.from_group[OTHER].acquire(taken);
    read();
    const float2 of_rows = shared.of_rows[OTHER][warp * WARP_ROWS / 2 + row_in_warp(0)];
    shared.from_group[OTHER].release_after_reads(taken++);
    return of_rows;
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

  DEV void prepare_scores(Scores& scores, const Split& split, const KeyFacts& facts, int key, Limits limits) const {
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
    if constexpr (GROUPS > 1) {
      hand({softmax.whole_sum(0), softmax.whole_sum(1)}, [] {});
      const float2 others = take([] {});
      if (first_column() == 0) softmax.sum[0] += others.x, softmax.sum[1] += others.y;
    }
    float factor[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const RowTotals totals = softmax.finish(half, p.scoring.unit(), SINKS ? p.sinks[rows[half].flat_head] : -INF);
      const float scale = scale_of_head<VALUE_FORMAT != ELEMENT, VALUE_COEFFICIENT>(p.v.scale, p.stored_head(split));
      factor[half] = whole ? totals.inverse * scale : scale;
      if constexpr (GROUP == 0) {
        const bool writes = exists[half] && first_column() == 0;
        ptx::store(writes && whole && p.lse, rows[half].lse(p), totals.lse);
        ptx::store(writes && !whole, &partials[own_row(half)].max, softmax.max[half], softmax.whole_sum(half));
      }
    }
    out.roll_right(VALUE_ROLL);
    constexpr int OUT_BYTES = OUT_TYPE == FLOAT32 ? 4 : 2;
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
    for (auto& pipeline : shared.kv_pipelines)
      pipeline.init(RUN > 0 ? 1 : GATHERED_ARRIVALS * GATHERERS, PIECES > 1 ? 4 * LANES : CONSUMER_THREADS);
    shared.q_pipeline.init(GATHERED_ARRIVALS * GATHERERS, 4 * GROUPS);
    shared.split_pipeline.init(GATHERERS, THREADS);
    for (auto& pipeline : shared.from_group) pipeline.init(4 * LANES, 4 * LANES);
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
    if constexpr (GROUPS > 1) ptx::set_registers<CONSUMER_REGISTERS>();
    Consumer<0>{p, shared, warp}.run();
  } else if constexpr (GROUPS > 1) {
    ptx::set_registers<CONSUMER_REGISTERS>();
    Consumer<1>{p, shared, warp - 4}.run();
  }
}

// COMBINERS blocks serve each of the first kernel's, and a thread takes four features of a row at a time.
extern "C" __global__ void __launch_bounds__(COMBINING_THREADS) attn_combine_splits(const __grid_constant__ Params p) {
  ptx::await_earlier_kernels();
  const int opener = blockIdx.x / COMBINERS, column = p.stream_k.columns.remainder(opener);
  const Split split = p.opened[opener];
#pragma unroll 1
  for (int at = 4 * (blockIdx.x % COMBINERS * COMBINING_THREADS + threadIdx.x); at < split.rows * VALUE_DIM;
       at += 4 * COMBINERS * COMBINING_THREADS) {
    const int row = at / VALUE_DIM, feature = at % VALUE_DIM;
    const auto part = [&](int n) { return Partial::of(p.partials_of(split, split.opener + n, column)[row], feature); };
    const int count = split.closer - split.opener + 1;
    write(p, split, row, feature, Partial::combine<4>(count, p.scoring.unit() * LOG2_E, part));
  }
}
