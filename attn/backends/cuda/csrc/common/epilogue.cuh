// From a warp's 16 rows of an accumulator to global memory, each row scaled on the way.
#pragma once
#include "common/accumulator.cuh"

template <Dtype TYPE, int N> DEV u32 scaled_word(const Accumulator<N>& values, const float (&factor)[2], int w) {
  return 2 * w < values.SIZE ? ptx::pack<TYPE>(values[2 * w] * factor[w % 2], values[2 * w + 1] * factor[w % 2]) : 0;
}

// The four lanes of a row trade words until lane l holds what each had in `words[l]`.
DEV void transpose_quad(u32 (&words)[4]) {
  UNROLL for (int gap = 1; gap <= 2; gap *= 2) {
    const bool upper = lane() & gap;
    UNROLL for (int w = 0; w < 4; w++) {
      if (w & gap) continue;
      const u32 received = __shfl_xor_sync(ALL_LANES, upper ? words[w] : words[w + gap], gap);
      words[w] = upper ? received : words[w];
      words[w + gap] = upper ? words[w + gap] : received;
    }
  }
}

// Straight from registers, to where `row_at(half)` says that a thread's rows start, if they exist.
// With ADD, float32 values are added to what is there, and a row that does not exist must borrow one that does.
template <Dtype TYPE, bool ADD = false, int N, class RowAt>
DEV void store_rows(const Accumulator<N>& values, const float (&factor)[2], const bool (&rows_exist)[2], RowAt row_at,
                    int columns = N) {
  UNROLL for (int half = 0; half < 2; half++) {
    char* row = row_at(half);
    const bool exists = rows_exist[half];
    if constexpr (TYPE == FLOAT32) {
      UNROLL for (int i = 2 * half; i < values.SIZE; i += 4) {
        float* pair = (float*)row + first_column() + values.column(i);
        const float a = values[i] * factor[half], b = values[i + 1] * factor[half];
        if constexpr (ADD) ptx::add_to(pair, exists ? a : 0.f, exists ? b : 0.f);
        else ptx::store(exists, pair, a, b);
      }
    } else {
      UNROLL for (int column = 0; column < N; column += 32) {
        u32 words[4];
        UNROLL for (int w = 0; w < 4; w++) words[w] = scaled_word<TYPE>(values, factor, column / 4 + 2 * w + half);
        transpose_quad(words);
        const int own = column + lane() % 4 * 8;
        ptx::store(exists && (column + 32 <= columns || own < columns), row + own * 2, words);
      }
    }
  }
}

// The same for rows at even steps. `rows` of the warp's 16 exist, the first at `to`.
template <Dtype TYPE, bool ADD = false, int N>
DEV void store_direct(const Accumulator<N>& values, const float (&factor)[2], char* to, i64 row_stride, int rows,
                      int columns = N) {
  if (uniform(rows) <= 0) return;
  const auto row_at = [&](int half) { return to + min(row_in_warp(half), rows - 1) * row_stride; };
  store_rows<TYPE, ADD>(values, factor, {row_in_warp(0) < rows, row_in_warp(1) < rows}, row_at, columns);
}
