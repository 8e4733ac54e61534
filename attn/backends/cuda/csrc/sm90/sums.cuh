// The float32 sums in global memory to which the backward kernel adds, four values at a time.
#pragma once
#include "common/tensor.cuh"
#include "sm90/tiles.cuh"

// Where a thread's sums of its two rows start. As numbers, or the compiler works each address out from the start.
struct OwnSums {
  u64 halves[2];
};

// dQ while it is being summed: float32 [batch * head][16 columns][row][16]. A row's 16 values lie in the order in
// which its four lanes hold them, so that a warp adds to 512 bytes in one piece, wherever its sequence starts.
struct QuerySums {
  static constexpr int STRIPS = CLUSTER_SIZE * ceil_div(DQ_COLUMNS, 16);
  float* data;
  int rows;

  DEV i64 offset(int column) const { return (i64)(column / 16) * rows * 16; }
  DEV i64 head_stride() const { return offset(16 * STRIPS); }
  DEV float* at(i64 head, int row) const { return data + head * head_stride() + (i64)row * 16; }
  // `first` is at the warp's first row, and `count` of its rows exist. The others borrow the last.
  static DEV OwnSums own(const float* first, int count) {
    const auto of = [&](int half) { return (u64)(first + (min(row_in_warp(half), count - 1) * 16 + lane() % 4 * 4)); };
    return {of(0), of(1)};
  }
  DEV OwnSums plus(OwnSums own, int columns) const {
    for (u64& half : own.halves) half += offset(columns) * sizeof(float);
    return own;
  }

  // Calls `visit(sums, half, i, next)` for each four of a thread's values: elements i and i + 1, `next` and `next + 1`.
  template <int N, class Visit> DEV void for_each_four(OwnSums own, Visit visit) const {
    UNROLL for (int column = 0; column < N; column += 16, own = plus(own, 16))
      UNROLL for (int half = 0; half < 2; half++) {
        const int i = column / 2 + 2 * half;
        visit((float*)own.halves[half], half, i, column + 8 < N ? i + 4 : i);
      }
  }
  // Rows that do not exist must hold zeros.
  template <int N> DEV void add(const Accumulator<N>& dq, OwnSums own) const {
    for_each_four<N>(own, [&](float* sums, int, int i, int next) {
      if (next > i) ptx::add_to(sums, dq[i], dq[i + 1], dq[next], dq[next + 1]);
      else ptx::add_to(sums, dq[i], dq[i + 1]);
    });
  }
  template <int N> DEV void store(const Accumulator<N>& dq, OwnSums own, int count) const {
    for_each_four<N>(own, [&](float* sums, int half, int i, int next) {
      const auto bits = [&](int n) { return __float_as_uint(dq[n]); };
      ptx::store(row_in_warp(half) < count, sums, {bits(i), bits(i + 1), bits(next), bits(next + 1)});
    });
  }
  template <int N> DEV void load(Accumulator<N>& dq, OwnSums own) const {
    for_each_four<N>(own, [&](float* sums, int, int i, int next) {
      const float4 four = __ldcg((const float4*)sums);
      dq[next] = four.z, dq[next + 1] = four.w, dq[i] = four.x, dq[i + 1] = four.y;
    });
  }
  // By one warp, for a block's own columns. Rows that have been read for the last time need not go from L2 to memory.
  DEV void discard(i64 head, int row, int count) const {
    constexpr int LINE = 128, ROW = 16 * sizeof(float);
#pragma unroll 1
    for (int column = 0; column < DQ_COLUMNS; column += 16) {
      const char* strip = (const char*)(at(head, row) + offset(cta_rank() * DQ_COLUMNS + column));
      // A line that holds a neighbour's row too must stay.
      UNROLL for (int first = 0; first < BLOCK_QUERIES * ROW; first += LANES * LINE) {
        const int byte = -(u64)strip % LINE + first + lane() * LINE;
        ptx::discard(byte + LINE <= count * ROW, strip + byte);
      }
    }
  }

  // For the passes over rows.
  DEV void zero(i64 head, int row) const {
    UNROLL for (int column = 0; column < HEAD_DIM; column += 16)
      ((float4*)(at(head, row) + offset(column)))[lane() % 4] = {};
  }
  DEV void read(Accumulator<HEAD_DIM>& dq, i64 head, int row) const { load(dq, own(at(head, row), rows - row)); }
};

// A bias's gradient while it is being summed. Each head's lies as dQ's sums do, with keys for rows.
struct BiasSums {
  Strided heads;
  int keys;

  // A warp's scores from `key` and `query`, which is a multiple of 16. `count` of its keys exist.
  template <int N> DEV void add(const Accumulator<N>& gradients, Head head, int key, int query, int count) const {
    const QuerySums sums{(float*)heads.at(head, key), keys};
    if (count > 0) sums.add(gradients, sums.own(sums.data + sums.offset(query), count));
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
