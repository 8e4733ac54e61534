// Where the rows of a decoding split lie, and how their results are written.
#pragma once
#include "common/partials.cuh"
#include "common/scores.cuh"
#include "common/stream_k.cuh"

// One row of a split: a query, and one of the heads that share the split's keys.
struct Row {
  int query, in_tensor;
  Head head;
  int flat_head;

  template <class Params> DEV Row(const Params& p, const Split& split, int row) {
    const StreamKParams& s = p.stream_k;
    const int merged = split.first_row + min(row, split.rows - 1);  // rows that do not exist repeat the last
    query = s.heads_per_kv_head.quotient(merged), in_tensor = split.sequence.queries.start + query;
    head = split.kv_head;
    head.index = head.index * s.heads_per_kv_head.value + s.heads_per_kv_head.remainder(merged);
    flat_head = head.group * s.kv_heads_per_group.value * s.heads_per_kv_head.value + head.index;
  }
  template <class Params> DEV float* lse(const Params& p) const {
    return p.lse + ((i64)head.batch * p.scoring.heads + flat_head) * p.mask.query_rows + in_tensor;
  }
};

// Four features of a row, once all its keys are in `whole`.
template <class Params>
DEV void write(const Params& p, const Split& split, int row_number, int feature, const Partial& whole) {
  const Row row(p, split, row_number);
  const RowTotals totals =
      Softmax::totals(whole.max, whole.sum, p.scoring.unit(), SINKS ? p.sinks[row.flat_head] : -INF);
  whole.write<OUT_TYPE>(p.out.at(row.head, row.in_tensor), feature, totals.inverse);
  if (p.lse && feature == 0) *row.lse(p) = totals.lse;
}
