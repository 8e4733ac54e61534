// Makes the operands of attn/core/blockscaled.py. One pass reads K and V, once a small kernel has found K's centres.
// The forward kernel quantizes Q itself, unless the codes are to be kept or it has no registers for that.
#include "common/mask.cuh"
#include "common/tensor.cuh"
#include "sm90/ptx.cuh"
#include "sm90/rotation.cuh"

static_assert(THREADS / LANES * WARP_ROWS == BLOCK && CENTRE_SAMPLES == BLOCK, "each warp takes 16 rows");

struct Params {
  Strided rows, values;  // the first are Q or K
  Mask mask;
  char *codes, *value_codes;
  float *scales, *value_scales;  // for Q, the first are its terms
  float* centres;
  Divisor slots, heads, heads_per_group, heads_per_centre;

  DEV Head head_of(const Sequence& of, int flat) const {
    return {PACKED ? 0 : of.index, heads_per_group.quotient(flat), heads_per_group.remainder(flat)};
  }
  DEV float* centre_of(const Sequence& of, int flat_head) const {
    return centres + (i64)heads_per_centre.quotient(of.index * heads.value + flat_head) * HEAD_DIM;
  }
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");

DEV int own_row(int half) { return threadIdx.x / LANES * WARP_ROWS + row_in_warp(half); }

// A block of one head's keys or queries. Heads vary fastest, as they do in memory.
template <bool OF_KEYS> struct Block {
  Sequence sequence;
  Head head;
  int flat_head, first;  // of its sequence's rows
  i64 index;             // among all heads' slots

  DEV Block(const Params& p, int job) : flat_head(p.heads.remainder(job)) {
    const int slot = p.slots.remainder(p.heads.quotient(job));
    int s = p.slots.quotient(p.heads.quotient(job));
    index = ((i64)s * p.heads.value + flat_head) * p.slots.value + slot;
    const auto first_slot = [&](int of) { return PACKED ? rows_of(p.mask.sequence(of, false)).start / BLOCK + of : 0; };
    for (int beyond = PACKED ? p.mask.sequences : 0; beyond - s > 1;) {
      const int middle = (s + beyond) / 2;
      if (first_slot(middle) <= slot) s = middle;
      else beyond = middle;
    }
    sequence = p.mask.sequence(s, false), head = p.head_of(sequence, flat_head), first = (slot - first_slot(s)) * BLOCK;
  }
  static DEV Range rows_of(const Sequence& of) { return OF_KEYS ? of.keys : of.queries; }
  DEV bool is_owned() const { return first >= 0 && first < rows_of(sequence).length; }
  DEV const char* row(const Strided& of, int own) const { return of.at(head, rows_of(sequence).start + first + own); }
};

// By the whole block.
template <Dtype CODES> DEV float common_scale(float own_largest, float* to) {
  extern __shared__ float largest[];
  const float of_warp = largest_of_lanes<LANES>(own_largest);
  if (lane() == 0) largest[threadIdx.x / LANES] = of_warp;
  __syncthreads();
  const float scale = scale_for<CODES>(largest_of_lanes<THREADS / LANES>(largest[lane() % (THREADS / LANES)]));
  if (threadIdx.x == 0) *to = scale;
  return scale;
}

DEV void quantize_keys(const Params& p, const Block<true>& block, Range seen) {
  const bool present[2] = {seen.holds(block.first + own_row(0)), seen.holds(block.first + own_row(1))};
  RotatedRows keys(present, [&](int half) { return block.row(p.rows, own_row(half)); });
  ptx::await_earlier_kernels();
  keys.beside(p.centre_of(block.sequence, block.flat_head),
              [&](int half, int i, float centre) { keys.x[half][i] = keys.x[half][i] * keys.UNIT - centre; });
  const float largest = larger(present[0] ? keys.own_largest(0) : 0.f, present[1] ? keys.own_largest(1) : 0.f);
  const float factor = ptx::reciprocal(common_scale<SCORE_CODES>(largest, p.scales + block.index));
  UNROLL for (int half = 0; half < 2; half++) {
    char* row = p.codes + (block.index * BLOCK + own_row(half)) * HEAD_DIM;
    keys.encode(half, present[half] ? factor : 0.f, [&](int feature, uint4 codes) { (uint4&)row[feature] = codes; });
  }
}

// A thread transposes eight keys by eight features at a time.
DEV void quantize_values(const Params& p, const Block<true>& block, Range seen) {
  constexpr int AT_ONCE = 128, ROUNDS = ceil_div(VALUE_DIM, AT_ONCE);
  const int warp = threadIdx.x / LANES, place = 8 * (warp % 4 * 4 + lane() % 4);
  const int feature = 8 * (warp / 4 * 8 + lane() / 4);
  uint4 words[ROUNDS][8] = {};
  const auto number = [&](int round, int key, int i) { return ptx::unpack(((u32*)&words[round][key])[i / 2], i % 2); };
  UNROLL for (int n = 0; n < 8; n++) {
    const int key = place & ~15 | (place & 8 | n & 4) >> 1 | (n & 2) << 2 | n & 1;
    UNROLL for (int round = 0; round < ROUNDS; round++)
      if (seen.holds(block.first + key) && feature < VALUE_DIM)
        words[round][n] = __ldg((const uint4*)(block.row(p.values, key) + 2 * (round * AT_ONCE + feature)));
  }
  float largest = 0.f;
  UNROLL for (int n = 0; n < ROUNDS * 64; n++) largest = larger(largest, number(n / 64, n / 8 % 8, n % 8));
  const float factor = ptx::reciprocal(common_scale<E4M3>(largest, p.value_scales + block.index));
  if (feature >= VALUE_DIM) return;
  char* codes = p.value_codes + (block.index * VALUE_DIM + feature) * BLOCK + place;
  UNROLL for (int round = 0; round < ROUNDS; round++)
    UNROLL for (int i = 0; i < 8; i++) {
      const auto of_key = [&](int key) { return number(round, key, i); };
      (uint2&)codes[(round * AT_ONCE + i) * BLOCK] = {four_codes<E4M3>(of_key, 0, factor),
                                                      four_codes<E4M3>(of_key, 4, factor)};
    }
}

// The first half of the grid takes V, which need not wait for the centres.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
attn_quantize_keys(const __grid_constant__ Params p) {
  const bool of_keys = blockIdx.x >= gridDim.x / 2;
  const Block<true> block(p, blockIdx.x - of_keys * (gridDim.x / 2));
  if (!block.is_owned()) return ptx::await_earlier_kernels();
  if (of_keys) quantize_keys(p, block, p.mask.band(block.sequence).seen());
  else quantize_values(p, block, p.mask.band(block.sequence).seen());
}

// A block takes one head of one sequence, and in the end each thread one feature.
extern "C" __global__ void __launch_bounds__(THREADS) attn_find_centres(const __grid_constant__ Params p) {
  extern __shared__ float samples[];
  constexpr int PITCH = HEAD_DIM + 1;
  ptx::await_earlier_kernels();
  const Sequence sequence = p.mask.sequence(p.heads.quotient(blockIdx.x), false);
  const Range seen = p.mask.band(sequence).seen();
  const int flat_head = p.heads.remainder(blockIdx.x), step = max(ceil_div(seen.length, CENTRE_SAMPLES), 1);
  const int count = ceil_div(seen.length, step);
  const RotatedRows keys({own_row(0) < count, own_row(1) < count}, [&](int half) {
    return p.rows.at(p.head_of(sequence, flat_head), sequence.keys.start + seen.start + own_row(half) * step);
  });
  UNROLL for (int half = 0; half < 2; half++)
    UNROLL for (int i = 0; i < keys.OWN; i++)
      samples[own_row(half) * PITCH + keys.feature(i, lane())] = keys.x[half][i] * keys.UNIT;
  __syncthreads();
  if (threadIdx.x >= HEAD_DIM) return;

  const float* own = samples + threadIdx.x;
  float lowest = INF, highest = -INF, sum = 0.f, inner = 0.f;
  for (int n = 0; n < count; n++) lowest = fminf(lowest, own[n * PITCH]), highest = fmaxf(highest, own[n * PITCH]);
  for (int n = 0; n < count; n++)
    if (own[n * PITCH] > lowest && own[n * PITCH] < highest) sum += own[n * PITCH], inner++;
  const float nearest_to_zero = count > 0 ? fminf(fmaxf(lowest, 0.f), highest) : 0.f;
  p.centre_of(sequence, flat_head)[threadIdx.x] = inner > 0.f ? sum / inner : nearest_to_zero;
}

extern "C" __global__ void __launch_bounds__(THREADS) attn_quantize_queries(const __grid_constant__ Params p) {
  const Block<false> block(p, blockIdx.x);
  if (!block.is_owned()) return;
  const Range queries = block.sequence.queries;
  const bool present[2] = {block.first + own_row(0) < queries.length, block.first + own_row(1) < queries.length};
  const i64 head = (i64)block.head.batch * p.heads.value + block.flat_head;
  const i64 first = head * p.mask.query_rows + queries.start + block.first;
  const RotatedRows rows(present, [&](int half) { return block.row(p.rows, own_row(half)); });
  RowTerms terms[2];
  rows.quantize(p.centre_of(block.sequence, block.flat_head), terms, [&](int half, int feature, uint4 codes) {
    if (present[half]) (uint4&)p.codes[(first + own_row(half)) * HEAD_DIM + feature] = codes;
  });
  UNROLL for (int half = 0; half < 2; half++)
    if (present[half] && first_column() == 0) ((RowTerms*)p.scales)[first + own_row(half)] = terms[half];
}
