// The passes over query rows that come before and after the backward kernel. Both run at the speed of memory.
#pragma once
#include "common/scheduler.cuh"
#include "common/semaphore.cuh"
#include "sm90/epilogue.cuh"

// dQ while it is being summed: float32 [batch * head][16 columns][row][16]. A row's 16 values lie in the order in
// which its four lanes hold them, so that a warp adds to 512 bytes in one piece, wherever its sequence starts.
struct QuerySums {
  static constexpr int STRIPS = CLUSTER_SIZE * ceil_div(DQ_COLUMNS, 16);
  float* data;
  int rows;

  DEV i64 offset(int column) const { return (i64)(column / 16) * rows * 16; }
  DEV float* at(i64 head, int row) const { return data + (head * STRIPS * rows + row) * 16; }
  DEV float4* own(float* row, int column) const { return (float4*)(row + offset(column)) + lane() % 4; }

  // `to` is at the warp's first row, and `count` of its rows exist. The others hold zeros, and add them to the last.
  template <int N> DEV void add(const Accumulator<N>& dq, float* to, int count) const {
    UNROLL for (int column = 0; column < N; column += 16)
      UNROLL for (int half = 0; half < 2; half++) {
        const int i = column / 2 + 2 * half, row = row_in_warp(half);
        float* sum = (float*)own(to + min(row, count - 1) * 16, column);
        if (column + 8 < N) ptx::add_to(sum, dq[i], dq[i + 1], dq[i + 4], dq[i + 5]);
        else ptx::add_to(sum, dq[i], dq[i + 1]);
      }
  }
  template <int N> DEV void store(const Accumulator<N>& dq, float* to, int count) const {
    UNROLL for (int column = 0; column < N; column += 16)
      UNROLL for (int half = 0; half < 2; half++) {
        const int i = column / 2 + 2 * half, next = column + 8 < N ? i + 4 : i, row = row_in_warp(half);
        const u32 words[4] = {__float_as_uint(dq[i]), __float_as_uint(dq[i + 1]), __float_as_uint(dq[next]),
                              __float_as_uint(dq[next + 1])};
        ptx::store(row < count, own(to + row * 16, column), words);
      }
  }
  template <int N> DEV void load(Accumulator<N>& dq, float* from, int count) const {
    UNROLL for (int half = 0; half < 2; half++)
      UNROLL for (int column = 0; column < N; column += 16) {
        const float4 sum = __ldcg(own(from + min(row_in_warp(half), count - 1) * 16, column));
        const int i = column / 2 + 2 * half;
        dq[i] = sum.x, dq[i + 1] = sum.y;
        if (column + 8 < N) dq[i + 4] = sum.z, dq[i + 5] = sum.w;
      }
  }
};

// A bias's gradient while it is being summed. Each head's lies as dQ's sums do, with keys for rows.
struct BiasSums {
  Strided heads;
  int keys;

  // A warp's scores from `key` and `query`, which is a multiple of 16. `count` of its keys exist.
  template <int N> DEV void add(const Accumulator<N>& gradients, Head head, int key, int query, int count) const {
    const QuerySums sums{(float*)heads.at(head, key), keys};
    if (count > 0) sums.add(gradients, sums.data + sums.offset(query), count);
  }
};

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

constexpr int ROW_THREADS = 128;

// A warp's 16 rows. Blocks go from the last head to the first, so each kernel starts on what the one before left in L2.
struct WarpRows {
  int flat_head, first;
  Head head;

  DEV explicit WarpRows(const RowParams& p) {
    const int block = gridDim.x - 1 - blockIdx.x;
    flat_head = p.row_blocks.quotient(block);
    first = p.row_blocks.remainder(block) * GROUP_ROWS + threadIdx.x / LANES * WARP_ROWS;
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

// delta = sum(dout * out) - dlse. Zeroes dQ's sums, or when ORDERED their semaphores.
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
    if constexpr (!ORDERED)
      UNROLL for (int column = 0; column < HEAD_DIM; column += 16)
        *p.sums.own(p.sums.at(rows.flat_head, row), column) = {};
    else if (p.has_empty_rows)
      for (int byte = lane() % 4 * 16; byte < 2 * HEAD_DIM; byte += 64) *(uint4*)(p.dq.at(rows.head, row) + byte) = {};
  }
  if constexpr (ORDERED) {
    uint2* own = (uint2*)p.semaphores.at(rows.flat_head, 0, 0, 0);
    const int in_head = rows.first / GROUP_ROWS + threadIdx.x * p.row_blocks.value;
    for (int n = in_head; n < p.semaphores.per_head; n += ROW_THREADS * p.row_blocks.value) own[n] = {};
  }
}

// Scales dQ and rounds it.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) attn_backward_finish(const __grid_constant__ RowParams p) {
  const WarpRows rows(p);
  Accumulator<HEAD_DIM> dq;
  p.sums.load(dq, p.sums.at(rows.flat_head, rows.first), p.sums.rows - rows.first);
  store_direct<ELEMENT>(dq, {p.scale, p.scale}, p.dq.at(rows.head, rows.first), p.dq.row_stride,
                        p.sums.rows - rows.first);
}

struct BiasParams {
  const float4* sums;
  char* dbias;  // contiguous
  int jobs, queries, keys, strips;
};

// Rounds the bias's gradient and turns it back. A thread takes one key's strip of 16 queries.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) attn_backward_bias(const __grid_constant__ BiasParams p) {
  constexpr Dtype TYPE = BIAS == TILED_BIAS ? ELEMENT : BIAS_TYPE;
  const u32 job = blockIdx.x * ROW_THREADS + threadIdx.x, key = job % p.keys, strip = job / p.keys;
  if (job >= p.jobs) return;
  UNROLL for (int quarter = 0; quarter < (DBIAS ? 4 : 0); quarter++) {
    const float4 four = __ldcs(p.sums + 4ll * job + quarter);
    UNROLL for (int n = 0; n < 4; n++) {
      const int query = strip % p.strips * 16 + n / 2 * 8 + 2 * quarter + n % 2;
      if (query >= p.queries) continue;
      const i64 at = ((i64)(strip / p.strips) * p.queries + query) * p.keys + key;
      const float sum = ((const float*)&four)[n];
      if constexpr (TYPE == FLOAT32) ((float*)p.dbias)[at] = sum;
      else ((u16*)p.dbias)[at] = ptx::pack<TYPE>(sum, 0.f);
    }
  }
}
