// Gathers K and V once, into rows of numbers that TMA can bring, where many tiles would each gather them again.
// A copy has the columns of the original, and for a paged one a batch element for each sequence.
#pragma once
#include "common/mask.cuh"
#include "sm90/gather.cuh"

constexpr int COPYING_THREADS = 256;

struct Copied {
  Strided from, scales, to;
};

struct CopyParams {
  Copied k, v;
  Mask mask;
  Pages pages;
  Divisor blocks;  // for each sequence
  Divisor heads, heads_per_group;
  int spare_rows;  // sequences with no more queries are not this pass's
};

// A thread takes 16 bytes at a time. A scale for a whole head is left to the consumers, so that the codes stay exact.
template <int COLUMNS, Dtype FORMAT, int GROUPS, Dtype COEFFICIENT>
DEV void copy_rows(const CopyParams& p, const Copied& rows, const Sequence& of) {
  constexpr int PIECE = FORMAT == ELEMENT ? 8 : 16, PIECES = COLUMNS / PIECE;
  const Range seen = p.mask.band(of).seen();
  const int count = seen.length * p.heads.value * PIECES, stride = p.blocks.value * COPYING_THREADS;
  for (int i = p.blocks.remainder(blockIdx.x) * COPYING_THREADS + threadIdx.x; i < count; i += stride) {
    const int piece = i % PIECES, flat_head = p.heads.remainder(i / PIECES);
    const int column = of.keys.start + seen.start + p.heads.quotient(i / PIECES);
    Head head = {PAGED || !PACKED ? of.index : 0, p.heads_per_group.quotient(flat_head),
                 p.heads_per_group.remainder(flat_head)};
    char* to = rows.to.at(head, column) + 2 * PIECE * piece;
    if constexpr (PAGED) head.batch = p.pages.id(of.index, column);
    if (PAGED && !p.pages.exists(head.batch)) {
      UNROLL for (int n = 0; n < PIECE / 8; n++) ((uint4*)to)[n] = {~0u, ~0u, ~0u, ~0u};  // NaN
      continue;
    }
    const int row = PAGED ? p.pages.size.remainder(column) : column;
    const uint4 words = __ldcs((const uint4*)rows.from.at(head, row) + piece);
    const float scale = GROUPS > 0 ? ptx::element<COEFFICIENT>(rows.scales.at(head, row)) : 1.f;
    if constexpr (FORMAT == ELEMENT) *(uint4*)to = words;
    else store_as_numbers<FORMAT, (GROUPS > 0)>(to, 0, words, scale);
  }
}

extern "C" __global__ void __launch_bounds__(COPYING_THREADS) attn_copy_keys(const __grid_constant__ CopyParams p) {
  if constexpr (COPIED) {
    const Sequence sequence = p.mask.sequence(p.blocks.quotient(blockIdx.x), false);
    if (PACKED && sequence.queries.length <= p.spare_rows) return;
    copy_rows<HEAD_DIM, KEY_FORMAT, KEY_GROUPS, KEY_COEFFICIENT>(p, p.k, sequence);
    copy_rows<VALUE_DIM, VALUE_FORMAT, VALUE_GROUPS, VALUE_COEFFICIENT>(p, p.v, sequence);
  }
}
