// Attention's forward pass on mma.sync, for Ampere, Ada, consumer Blackwell and Turing.
//
// Blocks are persistent. Each warp owns STRIPS times 16 queries, and all of them copy K and V. With two STAGES the next
// of both arrive during the whole step. With one, V arrives during Q K^T, and the next K during P V. A multiprocessor
// runs several blocks, so that one's softmax falls under another's products.
//
// For decoding, the warps of a tile may take the same few queries of HEADS heads that share their keys. Where that
// still leaves the GPU idle, each tile takes one of several SPLITS of the keys, and a second kernel combines them.
#include "common/combine.cuh"
#include "common/key_facts.cuh"
#include "common/outputs.cuh"
#include "sm80/claims.cuh"
#include "sm80/pages.cuh"

constexpr int OWN_ROWS = STRIPS * WARP_ROWS, WARPS_PER_HEAD = WARPS / HEADS, BLOCK_QUERIES = WARPS_PER_HEAD * OWN_ROWS;
constexpr int BLOCKS_IN_A_SUM = LONG_SUM / BLOCK_KEYS;
constexpr bool AWAITS_FACTS = MASKED_BY_FACTS || TILED;  // scores need what comes with V
static_assert(HEADS == 1 || !(KEY_FACTS || TILED), "these come for one head at a time");
static_assert(STAGES == 1 || !(KEY_FACTS || TILED || PAGED || TURING), "these need the barrier between K and V");

struct Params {
  Strided q, k, v, out, bias;
  Mask mask;
  BlockMask block_mask;
  Schedule schedule;
  Scoring scoring;
  Pages pages;
  const float* sinks;
  float *lse, *lse_residual;
};

using QTile = SharedTile<OWN_ROWS, HEAD_DIM - HELD_COLUMNS>;
using KTile = SharedTile<BLOCK_KEYS, HEAD_DIM>;
using VTile = SharedTile<BLOCK_KEYS, VALUE_DIM>;
using BiasTile = SharedTile<BLOCK_QUERIES, BLOCK_KEYS>;

struct Shared {
  QTile q[WARPS];
  KTile k[STAGES];
  VTile v[STAGES];
  Buffers<BiasTile, TILED> bias;
  Buffers<KeyFacts<WARPS * STRIPS>, KEY_FACTS> facts;
  Buffers<Slots<BLOCK_KEYS>, PAGED ? 2 : 0> slots;
  Claims<BLOCK_QUERIES, false> claims;
  Rows keys, values;  // of the tile's sequence, or of its head in page 0
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");

// A block of K or V.
DEV auto block_of(const Strided& tensor, const Rows& all, Shared& shared, int block, int key) {
  const Rows own{all.first, tensor.row_stride, all.present};
  if constexpr (PAGED) return PagedRows{own, tensor.batch_stride, shared.slots[block & 1].of_key};
  else return own.from(key);
}

struct Warp {
  using Scores = Accumulator<BLOCK_KEYS>;

  const Params& p;
  Shared& shared;
  const int warp;
  Tile& tile = shared.claims.tile;
  const int head = HEADS == 1 ? 0 : warp / WARPS_PER_HEAD, row = tile.row + warp % WARPS_PER_HEAD * OWN_ROWS;

  Accumulator<VALUE_DIM> out[STRIPS];
  CheckedSoftmax softmax[STRIPS];
  u32 query_words[STRIPS][2];
  // The keys that any of the warp's rows sees, and those that all do.
  struct { int start, end; } reach, interior;

  // Blocks run from the last keys to the first: the diagonal, which tends to hold a row's maximum, comes first.
  DEV void run() {
    const Range queries = tile.sequence.queries;
    const Rows own = rows_of(p.q, tile.query_head.plus(head), queries.start, {0, queries.length}).from(row);
    int block = uniform(tile.blocks) - 1, key = first_key(block);
    Copy<KTile, THREADS, STAGED> key_copy;
    Copy<VTile, THREADS, STAGED> value_copy;
    const auto keys_at = [&](int block, int key) { return block_of(p.k, shared.keys, shared, block, key); };
    const auto values_at = [&](int block, int key) { return block_of(p.v, shared.values, shared, block, key); };
    if constexpr (PAGED) finding_slots(block, key, [] {}), sync_block();
    key_copy.start(shared.k[stage(block)], keys_at(block, key));
    if constexpr (STAGES == 2) value_copy.start(shared.v[stage(block)], values_at(block, key));
    copy_unheld<HELD_COLUMNS>(shared.q[warp], own);
    const Stationary<STRIPS, HEAD_DIM, HELD_COLUMNS, QTile> q(shared.q[warp], 0, own);
    SetAside<VALUE_DIM> earlier[STRIPS];
    start(earlier);

    for (; block >= 0; block--) {
      // The last step copies zeros, since a branch would keep a copy's instructions from falling between the others.
      // Turing's copies pass through registers, and need that branch to free them.
      const int next_key = block == 0 ? -MAX_LENGTH : LISTED ? first_key(block - 1) : key - BLOCK_KEYS;
      const auto copying = [&](auto with_keys, auto with_scores, auto with_values) {
        if constexpr (STAGES == 2) {
          ptx::wait_for_copies();
          sync_block();
          with_keys();
          key_copy.start(shared.k[stage(block - 1)], keys_at(block - 1, next_key));
          value_copy.start(shared.v[stage(block - 1)], values_at(block - 1, next_key));
          with_scores();
        } else {
          key_copy.finish(shared.k[0]);
          sync_block();
          value_copy.start(shared.v[0], values_at(block, key));
          finding_slots(block - 1, next_key, [&] { fetching_facts(block, key, with_keys); });
          if constexpr (!AWAITS_FACTS) with_scores();
          value_copy.finish(shared.v[0]);
          sync_block();
          if (!TURING || block > 0) key_copy.start(shared.k[0], keys_at(block - 1, next_key));
          if constexpr (AWAITS_FACTS) with_scores();
        }
        with_values();
      };
      if (key < reach.end && (!LEFT_BOUND || key + BLOCK_KEYS > reach.start)) {
        Scores scores[STRIPS];
        copying([&] { multiply<HEAD_DIM>(scores, q, by_rows(shared.k[stage(block)])); }, [&] { prepare(scores, key); },
                [&] { add_values(scores, shared.v[stage(block)]); });
      } else {
        copying([] {}, [] {}, [] {});  // for the other warps
      }
      if (LONG_SUMS && block % BLOCKS_IN_A_SUM == 0) set_aside(earlier, block == 0);
      key = next_key;
    }
    UNROLL for (int m = 0; m < STRIPS; m++) store(m);
    ptx::wait_for_copies();
  }

  DEV Band band() const { return p.mask.band(tile.sequence); }
  DEV int first_key(int block) const { return p.schedule.column_of<BLOCK_KEYS>(tile, block); }
  DEV float to_log2() const { return p.scoring.unit() * LOG2_E; }
  static DEV u32 stage(u32 block) { return block % STAGES; }

  DEV void start(SetAside<VALUE_DIM> (&earlier)[STRIPS]) {
    const Range seen = band().reach<1>(row, OWN_ROWS);
    reach = {uniform(seen.start), uniform(row < band().rows && seen.length > 0 ? seen.end() : -MAX_LENGTH)};
    interior = {uniform(band().interior(row + OWN_ROWS - WARP_ROWS).x), uniform(band().interior(row).y)};
    clear(out);
    UNROLL for (int m = 0; m < STRIPS; m++) {
      softmax[m].clear();
      if constexpr (LONG_SUMS) earlier[m].take(out[m], softmax[m]);
      if constexpr (DROPOUT)
        UNROLL for (int half = 0; half < 2; half++)
          query_words[m][half] = Dropout::query_word(p.scoring, tile, 0, row + m * WARP_ROWS + row_in_warp(half));
    }
  }

  // Looks up the pages of a block's keys, with `work` under their way from memory.
  template <class Work> DEV void finding_slots(int block, int key, Work work) {
    Lookup<BLOCK_KEYS> own;
    if constexpr (PAGED) own.read(p.pages, tile.sequence, block < 0 ? Range{} : shared.keys.present, key);
    work();
    if constexpr (PAGED) own.write(shared.slots[block & 1], p.pages, tile.sequence, key);
  }

  // Brings the bias and the facts about a block's keys, with `work` under their way from memory.
  template <class Work> DEV void fetching_facts(int block, int key, Work work) {
    KeyTerms terms{};
    if constexpr (TILED)
      Copy<BiasTile, THREADS>{}.start(shared.bias[0], bias_rows(p.bias, tile.query_head, tile.sequence, tile.row, key));
    if (KEY_TERMS && warp == 0) terms.read(p.scoring, tile, key);
    if (LISTED && warp == 1)
      shared.facts[0].bits[0].fetch(p.block_mask, tile.mask_head(), tile.row, key, p.schedule.is_partial(tile, block));
    work();
    if ((KEY_TERMS || DROPOUT) && warp == 0) shared.facts[0].write(terms, terms.any(), p.scoring, tile, key);
  }

  // Takes products to masked scores, and sees to it that the maximum serves them. Most blocks pass with one branch.
  DEV void prepare(Scores (&scores)[STRIPS], int key) {
    bool serves = key + BLOCK_KEYS <= interior.end && (!LEFT_BOUND || key >= interior.start);
    const bool is_interior = serves;
    UNROLL for (int m = 0; m < STRIPS; m++) {
      modify(m, scores[m], key);
      serves &= softmax[m].serves(scores[m], to_log2());
    }
    if (__all_sync(ALL_LANES, serves)) return;
    if (!is_interior)
      UNROLL for (int m = 0; m < STRIPS; m++) band().hide<LEFT_BOUND, false>(scores[m], row + m * WARP_ROWS, key);
    UNROLL for (int m = 0; m < STRIPS; m++) out[m].scale_rows(softmax[m].search(scores[m], to_log2()).factor);
  }

  DEV void modify(int m, Scores& scores, int key) const {
    const Place<false> place{tile, head, row + m * WARP_ROWS, key};
    scale_scores(scores, p.scoring, [](int, float, float) {});
    if constexpr (TILED) {
      Packed<BLOCK_KEYS> bias;
      bias.load(shared.bias[0], place.row - tile.row);
      scores += bias;
    }
    add_terms(scores, p.scoring, place);
    if constexpr (KEY_TERMS) shared.facts[0].add_terms_to(scores);
    modify_scores(scores, p.scoring, place, [](int, float, float) {});
    hide_unkept(scores, p.scoring, place);
    if constexpr (LISTED) shared.facts[0].bits[0].hide(scores, warp * STRIPS + m, key);
  }

  DEV void add_values(const Scores (&scores)[STRIPS], const VTile& values) {
    PackedRows<STRIPS, BLOCK_KEYS> probs;
    const u32* words = shared.facts[0].dropout_words + first_column();
    UNROLL for (int m = 0; m < STRIPS; m++)
      softmax[m].add(scores[m], probs[m], to_log2(), [&](int i, float probability) {
        const u32 query_word = query_words[m][Scores::half(i)];
        return !DROPOUT || Dropout::keeps(p.scoring, query_word, words[Scores::column(i)]) ? probability : 0.f;
      });
    multiply_add<BLOCK_KEYS>(out, probs, by_columns(values));
  }

  DEV void set_aside(SetAside<VALUE_DIM> (&earlier)[STRIPS], bool is_last) {
    UNROLL for (int m = 0; m < STRIPS; m++) earlier[m].add_to(out[m], softmax[m], to_log2());
    if (is_last) return;
    UNROLL for (int m = 0; m < STRIPS; m++) earlier[m].take(out[m], softmax[m]);
    clear(out);
  }

  DEV void store(int m) const {
    const Range queries = tile.sequence.queries;
    const int first = row + m * WARP_ROWS;
    const float sink = sink_of<PAGED>(p.sinks, tile, head), kept = DROPOUT ? p.scoring.keep_scale : 1.f;
    const RowTotals total[2] = {softmax[m].finish(0, p.scoring.unit(), sink),
                                softmax[m].finish(1, p.scoring.unit(), sink)};
    store_output(out[m], {total[0].inverse * kept, total[1].inverse * kept}, p.out, tile, queries, first, head);
    store_by_row(p.lse, total[0].lse, total[1].lse, p.scoring, p.mask, tile, queries, first, head);
    if constexpr (HUGE_TERMS || SPLITS)
      store_by_row(p.lse_residual, total[0].residual, total[1].residual, p.scoring, p.mask, tile, queries, first, head);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) attn_forward(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const auto plan = [&](Tile& tile, const Schedule& schedule, const Mask& mask) {
    schedule.find_keys<BLOCK_QUERIES, BLOCK_KEYS, 8>(tile, mask);
    const Range seen = mask.band(tile.sequence).seen();
    const Head head = {PAGED ? 0 : tile.kv_head.batch, tile.kv_head.group, tile.kv_head.index};
    const int first = PAGED ? 0 : tile.sequence.keys.start;
    if (lane() == 0) shared.keys = rows_of(p.k, head, first, seen), shared.values = rows_of(p.v, head, first, seen);
    return true;
  };
  shared.claims.init(p.schedule, p.mask, p.mask.is_disordered());
  while (shared.claims.next(plan)) Warp{p, shared, warp_index()}.run();
}
