// What happens to q.k before the softmax (scale, softcap, bias, ALiBi, score_mod), and dropout after it.
#pragma once
#include "common/scheduler.cuh"
#include "common/score_mod.cuh"

// Plain scores stay as the tensor cores left them, and the scale rides on the exponential's multiply-add.
// Any feature needs true scores first. So does a scale that is not positive: it would turn -inf and the maximum over.
constexpr bool TRUE_SCORES = SOFTCAP || ALIBI || BIAS != NO_BIAS || SCORE_MOD || !POSITIVE_SCALE;
// But where nothing follows a softcap, its own factor rides there instead.
constexpr bool BARE_TANH = SOFTCAP && !(ALIBI || BIAS != NO_BIAS || SCORE_MOD);
constexpr bool TILED = BIAS == TILED_BIAS;
// A bias or `keep` that all queries share, as with key padding, is read once for each key.
constexpr bool KEY_TERMS = BIAS == KEY_BIAS || KEY_KEEP;
// Such terms may be so large that the LSE needs its residual.
constexpr bool HUGE_TERMS = BIAS != NO_BIAS || SCORE_MOD;

struct Scoring {
  Dense bias, second_bias, keep;
  const float* slopes;
  i64 slope_sequence_stride, slope_head_stride;
  const u32* seed;
  float scale, softcap, keep_scale;
  u32 drop_below;
  int heads;
  ScoreMod score_mod;

  // From the units in which the softmax gets its scores to natural ones.
  DEV float unit() const { return BARE_TANH ? softcap : TRUE_SCORES ? 1.f : scale; }
  DEV float slope(const Sequence& of, int head) const {
    return slopes[of.index * slope_sequence_stride + head * slope_head_stride];
  }
  DEV i64 flat_head(const Tile& tile, int head = 0) const {
    return (i64)tile.query_head.batch * heads + tile.head + head;
  }
};

// Where a warp's block of scores lies in its sequence. With BY_KEYS rows are keys and columns are queries.
template <bool BY_KEYS> struct Place {
  const Tile& tile;
  int head;  // counted from the tile's first
  int row, column;

  template <int N> DEV int2 query_and_key(const Accumulator<N>& scores, int i) const {
    const int r = row + row_in_warp(scores.half(i)), c = column + first_column() + scores.column(i);
    return BY_KEYS ? int2{c, r} : int2{r, c};
  }
};

// Scales and caps, by a whole warp. `derivative(w, a, b)` is given the cap's slope at elements 2w and 2w + 1.
template <int N, class Derivative>
DEV void scale_scores(Accumulator<N>& scores, const Scoring& s, Derivative derivative) {
  if constexpr (SOFTCAP) {
    const float inner = 4 * s.scale * ptx::reciprocal(s.softcap);
    scores.scale_rows({inner, inner});
    tanh_of_quarters(scores);
    UNROLL for (int i = 0; i < scores.SIZE; i += 2)
      derivative(i / 2, 1.f - scores[i] * scores[i], 1.f - scores[i + 1] * scores[i + 1]);
    if constexpr (!BARE_TANH) scores.scale_rows({s.softcap, s.softcap});
  } else if constexpr (TRUE_SCORES) {
    scores.scale_rows({s.scale, s.scale});
  }
}

// Calls `use(i, element)` with the address of each score's element. Scores outside the sequence, which
// the mask hides, borrow its last.
template <bool BY_KEYS, int N, class Use>
DEV void gather(const Dense& dense, const Accumulator<N>& scores, const Place<BY_KEYS>& place, Use use) {
  const Range queries = place.tile.sequence.queries, keys = place.tile.sequence.keys;
  if (queries.length == 0 || keys.length == 0) return;
  const char* origin =
      dense.rows.at(place.tile.query_head.plus(place.head), queries.start) + keys.start * dense.column_stride;
  UNROLL for (int i = 0; i < scores.SIZE; i++) {
    // Beside wide gradients there are no registers for all the reads at once. A way out keeps ptxas from trying.
    if (BY_KEYS && VALUE_DIM > 128 && i > 0 && i % 8 == 0 && place.column + scores.column(i) >= queries.length) return;
    const int2 at = place.query_and_key(scores, i);
    use(i, origin + min(at.x, queries.length - 1) * dense.rows.row_stride
                  + min(at.y, keys.length - 1) * dense.column_stride);
  }
}

// All that is added to scores, but for a TILED bias, which comes through shared memory.
template <bool BY_KEYS, int N>
DEV void add_terms(Accumulator<N>& scores, const Scoring& s, const Place<BY_KEYS>& place) {
  if constexpr (BIAS == GATHERED_BIAS)
    gather(s.bias, scores, place, [&](int i, const char* element) { scores[i] += ptx::element<BIAS_TYPE>(element); });
  if constexpr (SECOND_BIAS)
    gather(s.second_bias, scores, place, [&](int i, const char* element) {
      scores[i] += ptx::element<SECOND_BIAS_TYPE>(element);
    });
  if constexpr (ALIBI) {
    const Sequence& sequence = place.tile.sequence;
    const float slope = s.slope(sequence, place.tile.head + place.head);
    const int2 at = place.query_and_key(scores, 0);
    const float distance = BY_KEYS ? at.y - at.x - sequence.offset : at.x + sequence.offset - at.y;
    UNROLL for (int i = 0; i < scores.SIZE; i++)
      scores[i] -= slope * fabsf(distance + (8 * scores.half(i) - scores.column(i)));
  }
}

// The user's function at score i.
template <bool BY_KEYS, int N>
DEV Modified modify_at(const Accumulator<N>& scores, int i, const Scoring& s, const Place<BY_KEYS>& place) {
  const int2 at = place.query_and_key(scores, i);
  return modify(s.score_mod, scores[i], place.tile.sequence.index, place.tile.head + place.head, at.x, at.y);
}

// `derivative` is as in `scale_scores`.
template <bool BY_KEYS, int N, class Derivative>
DEV void modify_scores(Accumulator<N>& scores, const Scoring& s, const Place<BY_KEYS>& place, Derivative derivative) {
  if constexpr (SCORE_MOD)
    UNROLL for (int i = 0; i < scores.SIZE; i += 2) {
      const Modified a = modify_at(scores, i, s, place), b = modify_at(scores, i + 1, s, place);
      scores[i] = a.score, scores[i + 1] = b.score;
      derivative(i / 2, a.slope, b.slope);
    }
}

template <bool BY_KEYS, int N>
DEV void hide_unkept(Accumulator<N>& scores, const Scoring& s, const Place<BY_KEYS>& place) {
  if constexpr (KEEP)
    gather(s.keep, scores, place, [&](int i, const char* element) { if (!__ldg(element)) scores[i] = -INF; });
}

// What KEY_TERMS add to a key's scores: -inf where `keep` hides it.
DEV float key_term(const Scoring& s, const Tile& tile, int head, int key) {
  if (key >= tile.sequence.keys.length) return 0.f;
  const auto at = [&](const Dense& of) { return of.at(tile.query_head.plus(head), 0, tile.sequence.keys.start + key); };
  const float term = BIAS == KEY_BIAS ? ptx::element<BIAS_TYPE>(at(s.bias)) : 0.f;
  return KEY_KEEP && !__ldg(at(s.keep)) ? -INF : term;
}
// `keep` hides a score whatever it is, NaN too.
DEV float with_key_term(float score, float term) {
  return KEY_KEEP && term == -INF ? -INF : BIAS == KEY_BIAS ? score + term : score;
}

// The rule of attn/core/dropout.py: a score is kept when the product of its query's and its key's words is high enough.
struct Dropout {
  static DEV u32 mix(u32 x) {
    x = (x ^ x >> 16) * MIX_1;
    x = (x ^ x >> 15) * MIX_2;
    return x ^ x >> 16;
  }
  static DEV u32 query_word(const Scoring& s, const Tile& tile, int head, int query) {
    return mix(mix(__ldg(s.seed) + (u32)s.flat_head(tile, head)) ^ tile.sequence.queries.start + query) | 1;
  }
  static DEV u32 key_word(const Scoring& s, const Tile& tile, int head, int key) {
    return mix(mix(__ldg(s.seed + 1) + (u32)s.flat_head(tile, head)) + tile.sequence.keys.start + key) | 1;
  }
  static DEV bool keeps(const Scoring& s, u32 query_word, u32 key_word) {
    return query_word * key_word >= s.drop_below;
  }
};
