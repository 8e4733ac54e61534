// What a forward pass needs to know of a block's keys besides K and V. One warp fetches it for all the others.
#pragma once
#include "common/scores.cuh"

constexpr bool MASKED_BY_FACTS = LISTED || KEY_TERMS, KEY_FACTS = MASKED_BY_FACTS || DROPOUT;
static_assert(!KEY_FACTS || BLOCK_KEYS % LANES == 0, "each lane takes as many keys");

// A block's key terms, on their way from global memory.
struct KeyTerms {
  float values[ceil_div(BLOCK_KEYS, LANES)];

  DEV void read(const Scoring& scoring, const Tile& tile, int first) {
    if constexpr (KEY_TERMS)
      UNROLL for (int n = 0; n < BLOCK_KEYS / LANES; n++)
        values[n] = key_term(scoring, tile, 0, first + LANES * n + lane());
  }
  DEV bool any() const {
    bool found = false;
    if constexpr (KEY_TERMS)
      UNROLL for (int n = 0; n < BLOCK_KEYS / LANES; n++) found |= __any_sync(ALL_LANES, values[n] != 0.f);
    return found;
  }
};

// For a tile of STRIPS times 16 rows.
template <int STRIPS> struct KeyFacts {
  Buffers<BlockBits<STRIPS, BLOCK_KEYS>, LISTED> bits;
  alignas(16) float terms[KEY_TERMS ? BLOCK_KEYS : 4];
  u32 dropout_words[DROPOUT ? BLOCK_KEYS : 4];
  int has_terms;

  // All but the bits.
  DEV void write(const KeyTerms& read, bool any, const Scoring& scoring, const Tile& tile, int first) {
    if (KEY_TERMS && lane() == 0) has_terms = any;
    UNROLL for (int n = 0; n < BLOCK_KEYS / LANES; n++) {
      const int j = LANES * n + lane();
      if constexpr (KEY_TERMS) terms[j] = read.values[n];
      if constexpr (DROPOUT) dropout_words[j] = Dropout::key_word(scoring, tile, 0, first + j);
    }
  }

  DEV void add_terms_to(Accumulator<BLOCK_KEYS>& scores) const {
    if (!uniform(has_terms)) return;
    const float* own = terms + first_column();
    UNROLL for (int i = 0; i < scores.SIZE; i++) scores[i] = with_key_term(scores[i], own[scores.column(i)]);
  }
};
