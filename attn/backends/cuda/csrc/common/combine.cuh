// Combines the results of a forward pass whose keys were split.
#pragma once
#include "common/partials.cuh"
#include "common/tensor.cuh"

struct CombineParams {
  const float4* outputs;          // [batch, head, row, split, feature]
  const float *lses, *residuals;  // [batch, head, row, MOST_SPLITS]
  Strided out;
  float* lse;
  Divisor rows, heads, heads_per_group;
  int splits, all_rows;
};

// A thread takes four features of one row.
extern "C" __global__ void attn_combine(const __grid_constant__ CombineParams p) {
  if constexpr (SPLITS) {
    const int job = blockIdx.x * blockDim.x + threadIdx.x, index = job / (VALUE_DIM / 4), four = job % (VALUE_DIM / 4);
    if (index >= p.all_rows) return;
    const Partial whole = Partial::combine<4>(p.splits, LOG2_E, [&](int split) {
      const float4 mean = p.outputs[((i64)index * p.splits + split) * (VALUE_DIM / 4) + four];
      const float lse = p.lses[index * MOST_SPLITS + split];
      const float sum = lse == -INF ? 0.f : ptx::exp2(p.residuals[index * MOST_SPLITS + split] * LOG2_E);
      return Partial{{mean.x * sum, mean.y * sum, mean.z * sum, mean.w * sum}, lse, sum};
    });
    const RowTotals totals = Softmax::totals(whole.max, whole.sum, 1.f, -INF);
    const int flat_head = p.rows.quotient(index), head = p.heads.remainder(flat_head);
    const Head at = {p.heads.quotient(flat_head), p.heads_per_group.quotient(head), p.heads_per_group.remainder(head)};
    whole.write<COMBINED_TYPE>(p.out.at(at, p.rows.remainder(index)), 4 * four, totals.inverse);
    if (p.lse && four == 0) p.lse[index] = totals.lse;
  }
}
