// The float32 sums in global memory to which the backward kernel adds, four values at a time.
#pragma once
#include "common/tensor.cuh"
#include "sm90/tiles.cuh"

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
    // As numbers, or the compiler works each address out from the start.
    const auto first = [&](int half) { return (u64)own(to + min(row_in_warp(half), count - 1) * 16, 0); };
    const auto add_strip = [&](u64& sum, int column, int half) {
      const int i = column / 2 + 2 * half;
      if (column + 8 < N) ptx::add_to((float*)sum, dq[i], dq[i + 1], dq[i + 4], dq[i + 5]);
      else ptx::add_to((float*)sum, dq[i], dq[i + 1]);
      sum += offset(16) * sizeof(float);
    };
    if constexpr (ORDERED && !(SPLIT && BIAS == TILED_BIAS)) {  // each order spills in the other's kernels
      u64 sums[2] = {first(0), first(1)};
      UNROLL for (int column = 0; column < N; column += 16)
        UNROLL for (int half = 0; half < 2; half++) add_strip(sums[half], column, half);
    } else {
      UNROLL for (int half = 0; half < 2; half++) {
        u64 sum = first(half);
        UNROLL for (int column = 0; column < N; column += 16) add_strip(sum, column, half);
      }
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

  // For the passes over rows.
  DEV void zero(i64 head, int row) const {
    UNROLL for (int column = 0; column < HEAD_DIM; column += 16) *own(at(head, row), column) = {};
  }
  DEV void read(Accumulator<HEAD_DIM>& dq, i64 head, int row) const { load(dq, at(head, row), rows - row); }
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

constexpr int BIAS_THREADS = 128;

struct BiasParams {
  const float4* sums;
  char* dbias;  // contiguous
  int jobs, queries, keys, strips;
};

// Rounds the bias's gradient and turns it back. A thread takes one key's strip of 16 queries.
extern "C" __global__ void __launch_bounds__(BIAS_THREADS) attn_backward_bias(const __grid_constant__ BiasParams p) {
  constexpr Dtype TYPE = BIAS == TILED_BIAS ? ELEMENT : BIAS_TYPE;
  const u32 job = blockIdx.x * BIAS_THREADS + threadIdx.x, key = job % p.keys, strip = job / p.keys;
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
