// A backward pass's arithmetic on a warp's scores, which are held keys by queries: from S to P, and from dP to dS.
#pragma once
#include "common/scores.cuh"
#include "common/softmax.cuh"

using Scores = Accumulator<BLOCK_QUERIES>;
using PackedScores = Packed<BLOCK_QUERIES>;

constexpr bool MAY_FUSE = !TILED || HEAD_DIM + VALUE_DIM <= 128;  // or a second way to P would spill
// dS = weights (dP - delta). The weights are P times the slopes of the softcap and of a score function, and negative
// where dropout struck. Without any of these they are P itself, and one copy serves both.
constexpr bool WEIGHTS_ARE_PROBS = !SOFTCAP && !DROPOUT && UNIT_SLOPE;
constexpr bool SIGNED_BY_DROPOUT = DROPOUT && !SCORE_MOD;  // a score function's slope has a sign of its own

// What a block needs to know of each of its queries. One that sees no key, or does not exist, has an LSE of +inf.
struct alignas(16) QueryFacts {
  static constexpr int EACH = ceil_div(BLOCK_QUERIES, LANES), SLOTS = EACH * LANES;
  float lse[SLOTS];  // in powers of two if `fusable`
  float delta[SLOTS], residual[HUGE_TERMS ? SLOTS : 4];
  u32 dropout_words[DROPOUT ? SLOTS : 4];
  int fusable;
};

// Those facts on their way from global memory, through one warp.
struct QueryTotals {
  static constexpr int EACH = QueryFacts::EACH;
  float lse[EACH], residual[EACH], delta[EACH];

  template <class Params> DEV void read(const Params& p, const Tile& tile, int head, int query) {
    const i64 first =
        p.scoring.flat_head(tile, head) * p.mask.query_rows + tile.sequence.queries.start + query + lane();
    UNROLL for (int n = 0; n < EACH; n++) {
      const bool exists = query + LANES * n + lane() < tile.sequence.queries.length;
      lse[n] = exists ? p.lse[first + LANES * n] : -INF;
      delta[n] = exists ? p.delta[first + LANES * n] : 0.f;
      residual[n] = HUGE_TERMS && exists && p.lse_residual ? p.lse_residual[first + LANES * n] : 0.f;
    }
  }
  DEV bool is_fusable() const {
    bool fusable = MAY_FUSE;
    UNROLL for (int n = 0; n < EACH; n++) fusable &= lse[n] == -INF || fabsf(lse[n] * LOG2_E) < FUSABLE_OFFSET;
    return __all_sync(ALL_LANES, fusable);
  }
  DEV void write(QueryFacts& facts, bool fusable, const Scoring& scoring, const Tile& tile, int head, int query) const {
    facts.fusable = fusable;
    UNROLL for (int n = 0; n < EACH; n++) {
      const int i = LANES * n + lane();
      facts.lse[i] = lse[n] == -INF ? INF : fusable ? lse[n] * LOG2_E : lse[n];
      facts.delta[i] = delta[n];
      if constexpr (HUGE_TERMS) facts.residual[i] = residual[n];
      if constexpr (DROPOUT) facts.dropout_words[i] = Dropout::query_word(scoring, tile, head, query + i);
    }
  }
};

// One fact for each of a thread's columns. A read of shared memory queues behind the products' own, so the first
// AHEAD are read before the wait for a product rather than after it.
template <int AHEAD> struct ColumnFacts {
  const float* own;
  float ahead[AHEAD + 1];

  DEV explicit ColumnFacts(const float* all) : own(all + first_column()) {
    UNROLL for (int n = 0; n < AHEAD; n++) ahead[n] = own[n / 2 * 8 + n % 2];
  }
  // For element i of the scores.
  DEV float operator[](int i) const { return i / 4 * 2 < AHEAD ? ahead[i / 4 * 2 + i % 2] : own[i / 4 * 8 + i % 2]; }
};

// In place of a fact that has been taken away already.
struct Subtracted {
  DEV explicit Subtracted(const float*) {}
  DEV float operator[](int) const { return 0.f; }
};

// Whether dropout keeps score i of a block.
struct Kept {
  const Scoring& scoring;
  const u32* query_words;
  u32 key_words[2];

  DEV Kept(const Scoring& scoring, const QueryFacts& facts, const Place<true>& place)
      : scoring(scoring), query_words(facts.dropout_words + first_column()) {
    if constexpr (DROPOUT)
      UNROLL for (int half = 0; half < 2; half++)
        key_words[half] = Dropout::key_word(scoring, place.tile, place.head, place.row + row_in_warp(half));
  }
  DEV bool operator()(int i) const {
    return !DROPOUT || Dropout::keeps(scoring, query_words[Scores::column(i)], key_words[Scores::half(i)]);
  }
};

// What the gradients of captured tensors need of a block. The compiler keeps only what their derivatives read.
struct Unmodified {
  Scores scores;
  PackedScores probs;
};

// Takes a block's products to P and the weights: `modify`, then the kernel's own masking, `exponentiate` and `pack`.
struct Recomputation {
  const Scoring& scoring;
  const Place<true>& place;
  PackedScores bias;                // if TILED, the kernel loads it
  PackedScores cap_slopes, slopes;  // the softcap's are in float16
  float key_terms[2];

  DEV Recomputation(const Scoring& scoring, const Place<true>& place) : scoring(scoring), place(place) {
    if constexpr (KEY_TERMS)
      UNROLL for (int half = 0; half < 2; half++)
        key_terms[half] = key_term(scoring, place.tile, place.head, place.row + row_in_warp(half));
  }

  DEV void modify(Scores& scores, Unmodified& unmodified) {
    scale_scores(scores, scoring, [&](int w, float a, float b) { cap_slopes[w] = ptx::pack<FLOAT16>(a, b); });
    if constexpr (TILED) scores += bias;
    add_terms(scores, scoring, place);
    if constexpr (KEY_TERMS)
      UNROLL for (int i = 0; i < scores.SIZE; i++) scores[i] = with_key_term(scores[i], key_terms[scores.half(i)]);
    unmodified.scores = scores;
    modify_scores(scores, scoring, place, [&](int w, float a, float b) { slopes[w] = ptx::pack(a, b); });
    hide_unkept(scores, scoring, place);
  }

  template <class Lses> DEV void exponentiate(Scores& scores, const QueryFacts& facts, bool fusable, const Lses& lse) {
    const float unit = scoring.unit(), *residual = facts.residual + first_column();
    if (fusable) {
      UNROLL for (int i = 0; i < scores.SIZE; i++) scores[i] = ptx::exp2(scores[i] * (unit * LOG2_E) - lse[i]);
    } else {
      UNROLL for (int i = 0; i < scores.SIZE; i++) {
        float below = __fmul_rn(scores[i], unit) - facts.lse[first_column() + scores.column(i)];
        if constexpr (HUGE_TERMS) below -= residual[scores.column(i)];
        // Another backend's LSE may lie a rounding below this score, which at this size would overflow.
        scores[i] = ptx::exp2(ptx::at_most(below, 0.f) * LOG2_E);
      }
    }
  }

  DEV void pack(const Scores& scores, PackedScores& probs, PackedScores& weights, Unmodified& unmodified,
                const QueryFacts& facts) const {
    const Kept kept(scoring, facts, place);
    UNROLL for (int w = 0; w < probs.SIZE; w++) {
      float pair[2] = {scores[2 * w], scores[2 * w + 1]}, signed_pair[2];
      UNROLL for (int n = 0; n < 2; n++) signed_pair[n] = kept(2 * w + n) ? pair[n] : -pair[n];
      probs[w] = DROPOUT ? ptx::pack_positive(signed_pair[0], signed_pair[1]) : ptx::pack(pair[0], pair[1]);
      unmodified.probs[w] = ptx::pack(pair[0], pair[1]);
      UNROLL for (int n = 0; n < 2; n++) {
        if constexpr (SIGNED_BY_DROPOUT) pair[n] = signed_pair[n];
        // A hidden score's slope may be NaN.
        if constexpr (!UNIT_SLOPE) pair[n] = pair[n] == 0.f ? 0.f : pair[n] * slopes.element(2 * w + n);
        if constexpr (SOFTCAP) pair[n] *= ptx::unpack<FLOAT16>(cap_slopes[w], n);
      }
      weights[w] = ptx::pack(pair[0], pair[1]);
    }
  }
};

// Gives dS in float32 as well, for a bias's gradient. Leaves dP - delta in `dprobs`, with dropout.
template <class Deltas>
DEV Scores differentiate(PackedScores& dscores, Scores& dprobs, const PackedScores& weights, const Deltas& deltas,
                         const Scoring& scoring, const QueryFacts& facts, const Place<true>& place) {
  const Kept kept(scoring, facts, place);
  Scores gradients;
  UNROLL for (int i = 0; i < dprobs.SIZE; i++) {
    const float weight = weights.element(i), delta = deltas[i];
    const bool is_kept = SIGNED_BY_DROPOUT ? weight > 0.f : kept(i);
    dprobs[i] = !DROPOUT ? dprobs[i] - delta : is_kept ? dprobs[i] * scoring.keep_scale - delta : -delta;
    gradients[i] = (SIGNED_BY_DROPOUT ? fabsf(weight) : weight) * dprobs[i];
  }
  UNROLL for (int w = 0; w < dscores.SIZE; w++) dscores[w] = ptx::pack(gradients[2 * w], gradients[2 * w + 1]);
  return gradients;
}

DEV void add_captured_gradients(const Scores& dprobs, const Unmodified& unmodified, const Scoring& scoring,
                                const Place<true>& place) {
  GradientRun runs[LEARNED_LOADS + 1];
  // The place afresh, or every index is kept in a register from when the scores were modified.
  const Place<true> again{place.tile, place.head, place.row, uniform(place.column)};
  UNROLL for (int n = 0; n < Scores::SIZE; n++) {
    // Along the diagonals, on which tables of relative positions read one element.
    const int column = n / 2 % (Scores::SIZE / 4), half = n % 2, pair = n / (Scores::SIZE / 2);
    const int i = (column + half) % (Scores::SIZE / 4) * 4 + 2 * half + pair;
    const Modified modified = modify_at(unmodified.scores, i, scoring, again);
    const float probability = unmodified.probs.element(i);
    UNROLL for (int load = 0; load < LEARNED_LOADS; load++) {
      const float term = probability == 0.f ? 0.f : probability * dprobs[i] * modified.loads[load].slope;
      runs[load].add(gradient_of(scoring.score_mod, load), modified.loads[load].element, term);
    }
  }
  UNROLL for (int load = 0; load < LEARNED_LOADS; load++) runs[load].finish(gradient_of(scoring.score_mod, load));
}
