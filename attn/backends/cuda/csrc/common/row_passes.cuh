// The passes over query rows that come before and after the backward kernel. Both run at the speed of memory.
// How `QuerySums` lie depends on the card, so the kernel includes its own sums.cuh first.
#pragma once
#include "common/epilogue.cuh"
#include "common/semaphore.cuh"
#include "common/tensor.cuh"

struct RowParams {
  Strided out, dout, dq;
  QuerySums sums;
  const float* dlse;
  float* delta;
  Divisor row_blocks, heads, heads_per_group;
  float scale;
  int has_empty_rows;  // or may have: no tile visits them
  Semaphores semaphores;
};

constexpr int ROW_THREADS = 128, BLOCK_ROWS = ROW_THREADS / LANES * WARP_ROWS;

// A warp's 16 rows. Blocks go from the last head to the first, so each kernel starts on what the one before left in L2.
struct WarpRows {
  int flat_head, first;
  Head head;

  DEV explicit WarpRows(const RowParams& p) {
    const int block = gridDim.x - 1 - blockIdx.x;
    flat_head = p.row_blocks.quotient(block);
    first = p.row_blocks.remainder(block) * BLOCK_ROWS + threadIdx.x / LANES * WARP_ROWS;
    const int in_batch = p.heads.remainder(flat_head);
    head = {p.heads.quotient(flat_head), p.heads_per_group.quotient(in_batch), p.heads_per_group.remainder(in_batch)};
  }
};

template <Dtype TYPE> struct EightValues {
  uint4 words[TYPE == FLOAT32 ? 2 : 1];

  DEV EightValues(const char* row, int column) { *this = ((const EightValues*)row)[column / 8]; }
  DEV float operator[](int i) const {
    if constexpr (TYPE == FLOAT32) return ((const float*)words)[i];
    else return ptx::unpack<TYPE>(((const u32*)words)[i / 2], i % 2);
  }
};

// delta = sum(dout * out) - dlse. Zeroes dQ's sums, or when ORDERED their semaphores and what no tile may visit.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) attn_backward_start(const __grid_constant__ RowParams p) {
  const WarpRows rows(p);
  float delta[2] = {0.f, 0.f};
  UNROLL for (int half = 0; half < 2; half++) {
    const int row = min(rows.first + row_in_warp(half), p.sums.rows - 1);
    UNROLL for (int step = 0; step < VALUE_DIM; step += 32) {
      const int column = step + lane() % 4 * 8;
      if (step + 32 > VALUE_DIM && column >= VALUE_DIM) continue;
      const EightValues<OUT_TYPE> out(p.out.at(rows.head, row), column);
      const EightValues<ELEMENT> dout(p.dout.at(rows.head, row), column);
      UNROLL for (int i = 0; i < 8; i++) delta[half] += out[i] * dout[i];
    }
  }
  UNROLL for (int half = 0; half < 2; half++) {
    const int row = rows.first + row_in_warp(half);
    const i64 index = (i64)rows.flat_head * p.sums.rows + row;
    const float total = row_sum(delta[half]);
    if (row >= p.sums.rows) continue;
    if (first_column() == 0) p.delta[index] = p.dlse ? total - p.dlse[index] : total;
    if (ORDERED && !p.has_empty_rows) continue;
    if constexpr (ROUNDS)
      for (int byte = lane() % 4 * 16; byte < 2 * HEAD_DIM; byte += 64) *(uint4*)(p.dq.at(rows.head, row) + byte) = {};
    else p.sums.zero(rows.flat_head, row);
  }
  if constexpr (ORDERED) {
    uint2* own = (uint2*)p.semaphores.at(rows.flat_head, 0, 0, 0);
    const int in_head = rows.first / BLOCK_ROWS + threadIdx.x * p.row_blocks.value;
    for (int n = in_head; n < p.semaphores.per_head; n += ROW_THREADS * p.row_blocks.value) own[n] = {};
  }
}

// Scales dQ and rounds it.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) attn_backward_finish(const __grid_constant__ RowParams p) {
  const WarpRows rows(p);
  Accumulator<HEAD_DIM> dq;
  p.sums.read(dq, rows.flat_head, rows.first);
  store_direct<ELEMENT>(dq, {p.scale, p.scale}, p.dq.at(rows.head, rows.first), p.dq.row_stride,
                        p.sums.rows - rows.first);
}
