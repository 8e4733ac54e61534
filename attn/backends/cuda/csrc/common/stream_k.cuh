// Stream-K: shares decoding out among blocks, by the lengths on the device.
//
// A unit is one tile of rows (queries times the heads that share keys) on one KV head, and takes some steps to cross
// its keys. The steps of all units are laid end to end and each worker takes an equal range, so it meets a unit whole
// or as a split. A worker is several blocks, its columns, which take the same keys in neighbouring heads: they read
// neighbouring memory at the same time.
#pragma once
#include "common/scheduler.cuh"

struct StreamKParams {
  Divisor columns, kv_heads_per_group, heads_per_kv_head;
  int workers;
  int heads_per_column;
  int most_queries;    // sequences with more are left alone
  int idle_steps;      // end each unit, and stand for the cost of starting the next
  float combine_cost;  // of one split, in steps
  int cut_cost;        // in steps: of cutting units at all
  int top_k;           // the length of each query's list of keys
};

struct Split {
  Sequence sequence;
  Head kv_head;
  int first_row, rows;
  int first_key, end_key;
  int lowest_key;  // that the unit sees. Its first split may start a little before.
  int opener, closer;  // the workers that have the unit's first and last keys
};

// ROWS is the height of a tile, and KEYS the length of a step. Steps start at columns that are multiples of ALIGNMENT.
template <int ROWS, int KEYS, int ALIGNMENT> struct StreamK {
  // A packed batch has one more sequence, of the rows that its tables leave out.
  static constexpr int EXTRA = PACKED ? 1 : 0;

  struct Scratch {
    int totals[THREADS / LANES], longest[THREADS / LANES];
    // The range itself stays here too, where it takes no register from the loop over keys.
    int worker, column, size, start, end;
    int first_sequence, first_sequence_start;
    bool disordered;
  };

  const StreamKParams& params;
  const Mask& mask;
  Scratch& scratch;

  // By the whole block, in which each thread measures a run of sequences. False if nothing is left for this worker.
  DEV bool find() const {
    const int run = ceil_div(mask.sequences + EXTRA, THREADS), first = threadIdx.x * run;
    mask.prefetch(first);
    const bool disordered = mask.is_disordered();
    const int worker = params.columns.quotient(blockIdx.x), column = params.columns.remainder(blockIdx.x);
    if (threadIdx.x == 0) scratch.disordered = disordered, scratch.worker = worker, scratch.column = column;
    int own = 0, longest = 0;
#pragma unroll 1
    for (int s = first; s < min(first + run, mask.sequences + EXTRA); s++) {
      const Work work = work_of(s, disordered);
      own += work.units * work.span, longest = max(longest, work.units ? work.steps : 0);
    }
    int before = running_total(own) - own;
    longest = __reduce_max_sync(ALL_LANES, longest);
    if (const int warp = threadIdx.x / LANES; lane() == LANES - 1)
      scratch.totals[warp] = before + own, scratch.longest[warp] = longest;
    __syncthreads();

    int total = -params.idle_steps;
    UNROLL for (int warp = 0; warp < THREADS / LANES; warp++) {
      total += scratch.totals[warp], longest = max(longest, scratch.longest[warp]);
      before += warp < threadIdx.x / LANES ? scratch.totals[warp] : 0;
    }
    // One block combines a unit's splits, so below this size a smaller range costs more than it saves.
    const int smallest = 1 + (int)sqrtf(longest * params.combine_cost);
    // Where units are alike, a slightly longer range may cut none.
    const int even = max(ceil_div(total, params.workers), smallest), span = longest + params.idle_steps;
    const int spare = params.cut_cost > 0 ? span - 1 - (even - 1) % span : 0;
    const int size = spare <= params.cut_cost ? even + spare : even, start = worker * size;
    if (uniform(start >= total)) return false;
    if (threadIdx.x == 0) scratch.size = size, scratch.start = start, scratch.end = min(start + size, total);

    for (int s = first; own > 0 && before <= start; s++) {
      const Work work = work_of(s, disordered);
      const int steps = work.units * work.span;
      if (start < before + steps) scratch.first_sequence = s, scratch.first_sequence_start = before;
      before += steps, own -= steps;
    }
    __syncthreads();
    return true;
  }

  template <class Visit> DEV void for_each_split(Visit visit) const {
    const int &worker = scratch.worker, &size = scratch.size, &start = scratch.start, &end = scratch.end;
    for (int s = scratch.first_sequence, at = scratch.first_sequence_start; at < end; s++) {
      if (s == mask.sequences + EXTRA) break;
      const Work work = work_of(s, PACKED && scratch.disordered);
      for (int unit = at < start ? (start - at) / work.span : 0; unit < work.units; unit++) {
        const int origin = at + unit * work.span, from = max(start - origin, 0), to = min(end - origin, work.steps);
        if (to <= 0) break;
        if (from >= to) continue;
        const int round = unit < params.heads_per_column ? unit : unit % params.heads_per_column;
        const int row = unit < params.heads_per_column ? 0 : unit / params.heads_per_column * unit_rows();
        const int head = round * params.columns.value + scratch.column;
        const Divisor& per_group = params.kv_heads_per_group;
        visit(Split{work.sequence,
                    {PACKED ? 0 : s, per_group.quotient(head), per_group.remainder(head)},
                    row, min(work.rows - row, unit_rows()),
                    work.keys.start + from * KEYS, work.keys.start + min(to * KEYS, work.keys.length), work.lowest_key,
                    from > 0 ? origin / size : worker, to < work.steps ? (origin + work.steps - 1) / size : worker});
      }
      at += work.units * work.span;
    }
  }

 private:
  struct Work {
    Sequence sequence;
    Range keys;  // that any of its queries sees
    int lowest_key;
    int rows, units;
    int steps, span;  // of each unit, without and with the idle ones
  };

  // With TOP_K a unit has one query, and counts places in its list rather than keys.
  DEV int unit_rows() const { return TOP_K ? params.heads_per_kv_head.value : ROWS; }

  DEV Work work_of(int s, bool disordered) const {
    const Sequence sequence = mask.sequence(s, disordered);
    const int queries = sequence.queries.length;
    const Range reach = mask.band(sequence).template reach<1>(0, queries);
    const int lead = reach.length > 0 ? (sequence.keys.start + reach.start) % ALIGNMENT : 0;
    const Range keys =
        TOP_K ? Range{0, reach.length > 0 ? params.top_k : 0} : Range{reach.start - lead, reach.length + lead};
    const int rows = queries <= params.most_queries ? queries * params.heads_per_kv_head.value : 0;
    const int steps = max(ceil_div(keys.length, KEYS), 1);
    const int units = ceil_div(rows, unit_rows()) * params.heads_per_column;
    return {sequence, keys, reach.start, rows, units, steps, steps + params.idle_steps};
  }
};
