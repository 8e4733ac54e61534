// Decoding on Hopper: a few rows of queries on many keys, at the speed of memory.
//
// Each block takes an equal share of all sequences' keys (shares.cuh). Its loading warps stream them through a ring,
// and never pause between sequences. Its computing warps each take a step of every stage, and join their results at
// the end of a piece. Where a unit was cut, the worker that has its last keys joins the pieces, so there is no second kernel.
#include "codes.cuh"
#include "partials.cuh"
#include "scores.cuh"
#include "shares.cuh"

constexpr int STAGE_KEYS = WARPS * STEP_KEYS, COMPUTE_THREADS = 32 * WARPS;
constexpr int LOADERS = STAGES < 4 ? STAGES : 4;  // more could get two laps ahead, which a barrier's parity cannot tell
constexpr int LOADER_REGISTERS = WARPS == 8 ? 88 : 80, COMPUTE_REGISTERS = WARPS == 8 ? 208 : 144;
constexpr int HALVES = ROWS / 8;  // of a product's 16 rows that are in use

struct Params {
  Stored k, v;
  Strided q, out;
  Mask mask;
  Scoring scoring;
  Pages pages;
  const float* sinks;
  float* lse;
  Mailbox<ROWS>* mailboxes;
  u64 mailbox_key;
  Sharing sharing;
};

using KStages = CodedStages<STAGE_KEYS, HEAD_DIM, KEY_FORMAT, KEY_GROUPS, KEY_COEFFICIENT>;
using VStages = CodedStages<STAGE_KEYS, VALUE_DIM, VALUE_FORMAT, VALUE_GROUPS, VALUE_COEFFICIENT>;
using Keys = Share<ROWS, STEP_KEYS, UNALIGNED ? RUN : 1>;

// Codes are cheapest to unpack to float16. But a small weight times its key's small scale would underflow that.
constexpr Dtype QUERY_TYPE = KStages::CODED ? FLOAT16 : ELEMENT;
constexpr Dtype WEIGHT_TYPE = VStages::SCALED_BY_KEY ? BFLOAT16 : VStages::CODED ? FLOAT16 : ELEMENT;
constexpr bool COEFFICIENTS = KEY_GROUPS + VALUE_GROUPS > 0;

struct Shared {
  KStages k;
  VStages v;
  PartialRow partials[WARPS][ROWS];
  Ring<STAGES> ring;
  Keys::Scratch scratch;
  Piece closing;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");
static_assert(sizeof(Mailbox<ROWS>) <= MAILBOX_BYTES, "the host's sizes are off");

// One row of a piece: a query, and one of the heads that share the piece's keys.
struct Row {
  int query, in_tensor;
  Head head;
  int flat_head;

  DEV Row(const Params& p, const Piece& piece, int row) {
    const Sharing& s = p.sharing;
    const int merged = piece.first_row + min(row, piece.rows - 1);  // rows that do not exist repeat the last
    query = s.heads_per_kv_head.quotient(merged), in_tensor = piece.sequence.queries.start + query;
    head = piece.kv_head;
    head.index = head.index * s.heads_per_kv_head.value + s.heads_per_kv_head.remainder(merged);
    flat_head = head.group * s.kv_heads_per_group.value * s.heads_per_kv_head.value + head.index;
  }
};

// The loading warps take stages in turn, so that each has time to look up its pages.

// A stage comes in runs of RUN keys, one for each lane. TMA makes up the last run with zeros.
DEV void load_stage(const Params& p, Shared& shared, const Piece& piece, int key, u32 step) {
  constexpr int WHOLE = RUN > STEP_KEYS ? RUN : STEP_KEYS;
  const int keys = min(ceil_div(piece.end_key - key, WHOLE) * WHOLE, STAGE_KEYS), start = piece.sequence.keys.start;
  const int own = lane() * RUN, column = start + key + own, present = clamp(piece.end_key - key - own, 0, RUN);
  Head head = piece.kv_head;
  if constexpr (PAGED) head.batch = own < keys && present > 0 ? p.pages.holding(piece.sequence.index, column) : 0;
  const int row = present == 0 ? 0 : PAGED ? p.pages.size.remainder(column) : column;
  const KStages::Fetcher k_fetcher(p.k, head);
  const VStages::Fetcher v_fetcher(p.v, head);

  const u32 stage = shared.ring.reserve(step), barrier = shared.ring.barrier(step);
  if (lane() == 0) shared.ring.expect(step, keys * (KStages::ROW_BYTES + VStages::ROW_BYTES));
  if (own < keys) {
    p.k.rows.slice(head, row, present).load(shared.k.rows[stage], barrier, 0, 0, own);
    p.v.rows.slice(head, row, present).load(shared.v.rows[stage], barrier, 0, 0, own);
  }
  __syncwarp();
  if constexpr (COEFFICIENTS) {
    UNROLL for (int first = 0; first < STAGE_KEYS; first += 32) {
      // Keys outside the piece borrow a neighbour's. They get no weight, and must not bring NaN.
      const int lender = clamp(first + lane(), piece.lowest_key - key, piece.end_key - 1 - key);
      const int page = PAGED ? __shfl_sync(ALL_LANES, head.batch, lender / RUN) : 0;
      const int its_row = PAGED ? __shfl_sync(ALL_LANES, row, lender / RUN) + (u32)lender % RUN : start + key + lender;
      k_fetcher.fetch(shared.k, stage, first + lane(), page, its_row);
      v_fetcher.fetch(shared.v, stage, first + lane(), page, its_row);
    }
    ptx::arrive_after_copies(barrier);
  }
}

DEV void load(const Params& p, Shared& shared, const Keys& share, int loader) {
  u32 step = 0;
  share.for_each_piece([&](const Piece& piece) {
    if (step > 0 && loader == 0) {
      const Row row(p, piece, lane() % ROWS);
      for (int byte = lane() / ROWS * 128; byte < 2 * HEAD_DIM; byte += 32 / ROWS * 128) ptx::prefetch(p.q.at(row.head, row.in_tensor) + byte);
    }
    for (int key = piece.first_key; key < piece.end_key; key += STAGE_KEYS, step++)
      if (step % LOADERS == loader) load_stage(p, shared, piece, key, step);
  });
  ptx::wait_for_copies();
}

// The computing warps. Their products have keys or features for rows, so that eight queries take half the work of 16.

// The weighted sums of V.
struct Weighted {
  // [half][2 * octet + i] is feature `lane() / 4` of the octet, in row `first_column() + i` of the half.
  float sums[HALVES][2 * VStages::OCTETS] = {};

  DEV void scale_rows(const float (&factor)[2]) {
    UNROLL for (int half = 0; half < HALVES; half++)
      UNROLL for (int i = 0; i < 2; i++) {
        const float own = __shfl_sync(ALL_LANES, factor[half], 4 * (first_column() + i));
        UNROLL for (int n = 0; n < VStages::OCTETS; n++) sums[half][2 * n + i] *= own;
      }
  }

  DEV void store(PartialRow (&rows)[ROWS], float scale) const {
    UNROLL for (int half = 0; half < HALVES; half++)
      UNROLL for (int i = 0; i < 2 * VStages::OCTETS; i++)
        rows[8 * half + first_column() + i % 2].weighted[VStages::feature(i / 2, lane() / 4)] = sums[half][i] * scale;
  }
};

// One warp's part of a piece.
struct Attender {
  const Params& p;
  const KStages::Reader keys;
  const VStages::Reader values;
  const int lowest_key;

  u32 q[HALVES][KStages::OCTETS];
  float product_scale[HALVES], slope[HALVES];
  int2 seen[HALVES];
  int diagonal[HALVES];

  Weighted out;
  Softmax softmax = {{-INF, -INF}, {0.f, 0.f}};

  DEV Attender(const Params& p, const Shared& shared, const Piece& piece)
      : p(p), keys(shared.k, p.k, piece.kv_head), values(shared.v, p.v, piece.kv_head), lowest_key(piece.lowest_key) {
    const Band band = p.mask.band(piece.sequence);
    UNROLL for (int half = 0; half < HALVES; half++) {
      const Row row(p, piece, row_in_warp(half));
      load_query(p.q.at(row.head, row.in_tensor), q[half]);
      product_scale[half] = keys.whole_head * (QUERY_TYPE == ELEMENT ? 1.f : fit_float16(q[half]));
      seen[half] = {max(row.query + band.before, 0), min(row.query + band.after + 1, piece.end_key)};
      diagonal[half] = row.query + piece.sequence.offset;
      if constexpr (ALIBI) slope[half] = p.scoring.slope(piece.sequence, row.flat_head);
    }
  }

  // In the order of K's octets.
  static DEV void load_query(const char* row, u32 (&pairs)[KStages::OCTETS]) {
    constexpr int PLANES = KStages::PLANES;
    struct alignas(4 * PLANES) Run { u32 pairs[PLANES]; };
    UNROLL for (int n = 0; n < KStages::OCTETS; n += PLANES) {
      const Run run = ((const Run*)row)[4 * n / PLANES + lane() % 4];
      UNROLL for (int plane = 0; plane < PLANES; plane++)
        pairs[n + plane] = PLANES == 1 ? run.pairs[0]
                                       : __byte_perm(run.pairs[plane / 2], run.pairs[(PLANES + plane) / 2], plane % 2 ? 0x7632 : 0x5410);
    }
  }

  // Takes a bfloat16 row to the top of float16's range, where it is exact but for features 2^31 times smaller than
  // its largest. Returns the power of two that undoes this.
  static DEV float fit_float16(u32 (&pairs)[KStages::OCTETS]) {
    float largest = 0x1p-100f;
    UNROLL for (u32 pair : pairs) largest = fmaxf(largest, fmaxf(fabsf(ptx::unpack(pair, 0)), fabsf(ptx::unpack(pair, 1))));
    const int exponent = (int)(__float_as_uint(row_max(largest)) >> 23) - 127 - 14;
    const float factor = __int_as_float(127 - exponent << 23);
    UNROLL for (u32& pair : pairs) pair = ptx::pack<FLOAT16>(ptx::unpack(pair, 0) * factor, ptx::unpack(pair, 1) * factor);
    return __int_as_float(127 + exponent << 23);
  }

  // The step from `key`, which is row `first` of its stage.
  DEV void add(int stage, int first, int key) {
    Accumulator<STEP_KEYS> scores = {}, weights = {};
    UNROLL for (int n = 0; n < STEP_KEYS; n += 16) multiply_keys(scores.x + n / 2, stage, first + n);
    scale_scores(scores, p.scoring, [](int, float, float) {});
    UNROLL for (int i = 0; i < scores.SIZE; i++) {
      const int half = scores.half(i), j = key + first_column() + scores.column(i);
      if (half >= HALVES) continue;
      if constexpr (ALIBI) scores[i] -= slope[half] * abs(diagonal[half] - j);
      if (j >= seen[half].y || (LEFT_BOUND || UNALIGNED) && j < seen[half].x) scores[i] = -INF;
    }
    Packed<STEP_KEYS> unused;
    softmax.add<false, HALVES>(scores, unused, out, p.scoring.unit() * LOG2_E, [&](int i, float weight) { return weights[i] = weight; });
    UNROLL for (int n = 0; n < STEP_KEYS; n += 16) add_values(weights.x + n / 2, stage, first + n, key + n);
  }

  // Each of these two takes 16 keys, and so a thread's eight elements of an Accumulator.
  DEV void multiply_keys(float* scores, int stage, int first) const {
    float products[HALVES][2][4] = {};  // two chains of sums, which need not wait for each other
    keys.for_each_operand<QUERY_TYPE, false>(stage, first, {~0u, ~0u}, [&](int n, const u32 (&operand)[4]) {
      UNROLL for (int half = 0; half < HALVES; half++)
        ptx::warp_multiply_add<QUERY_TYPE>(products[half][n / 2 % 2], operand, q[half][n], q[half][n + 1]);
    });
    UNROLL for (int half = 0; half < HALVES; half++)
      UNROLL for (int eight = 0; eight < 2; eight++) {
        float pair[2];
        UNROLL for (int i = 0; i < 2; i++) {
          pair[i] = products[half][0][2 * eight + i] + products[half][1][2 * eight + i];
          if constexpr (KStages::SCALED_BY_KEY) pair[i] *= keys.scale(stage, first + row_in_warp(eight));
        }
        transpose_8x8(pair);
        UNROLL for (int i = 0; i < 2; i++) scores[4 * eight + 2 * half + i] = pair[i] * product_scale[half];
      }
  }

  DEV void add_values(const float* weights, int stage, int first, int key) {
    u32 packed[HALVES][2], kept[2] = {~0u, ~0u};
    UNROLL for (int eight = 0; eight < 2; eight++) {
      const int own = 8 * eight + first_column();
      const auto scale = [&](int i) { return VStages::SCALED_BY_KEY ? values.scale(stage, first + own + i) : 1.f; };
      UNROLL for (int half = 0; half < HALVES; half++) {
        const float* pair = weights + 4 * eight + 2 * half;
        packed[half][eight] = ptx::pack<WEIGHT_TYPE>(pair[0] * scale(0), pair[1] * scale(1));
      }
      // A run that starts with its page may bring keys from before the piece, which may hold NaN.
      if constexpr (UNALIGNED) kept[eight] = key + own >= lowest_key ? ~0u : key + own + 1 == lowest_key ? 0xffff0000 : 0;
    }
    values.for_each_operand<WEIGHT_TYPE, true>(stage, first, kept, [&](int n, const u32 (&operand)[4]) {
      UNROLL for (int half = 0; half < HALVES; half++)
        ptx::warp_multiply_add<WEIGHT_TYPE>(out.sums[half] + 2 * n, operand, packed[half][0], packed[half][1]);
    });
  }

  DEV void store(PartialRow (&rows)[ROWS]) const {
    out.store(rows, values.whole_head);
    UNROLL for (int half = 0; half < HALVES; half++) {
      PartialRow& row = rows[row_in_warp(half)];
      const float sum = row_sum(softmax.sum[half]);
      if (first_column() == 0) row.top = softmax.top[half], row.sum = sum;
    }
  }
};

DEV void meet() { ptx::named_sync(1, COMPUTE_THREADS); }

// Shares a piece's results among the computing threads: `visit(row, feature)` stands for four features.
template <class Visit> DEV void for_each_result(const Piece& piece, Visit visit) {
  for (int i = 4 * threadIdx.x; i < piece.rows * VALUE_DIM; i += 4 * COMPUTE_THREADS) visit(i / VALUE_DIM, i % VALUE_DIM);
}

DEV void write(const Params& p, const Piece& piece, int row_number, int feature, const Partial& whole) {
  const Row row(p, piece, row_number);
  const RowTotals totals = Softmax::totals(whole.top, whole.sum, p.scoring.unit(), SINKS ? p.sinks[row.flat_head] : -INF);
  const float4 w = whole.weighted, values = {w.x * totals.inverse, w.y * totals.inverse, w.z * totals.inverse, w.w * totals.inverse};
  char* out = p.out.at(row.head, row.in_tensor);
  if constexpr (OUT_TYPE == FLOAT32) ((float4*)out)[feature / 4] = values;
  else ((uint2*)out)[feature / 4] = {ptx::pack<OUT_TYPE>(values.x, values.y), ptx::pack<OUT_TYPE>(values.z, values.w)};
  if (p.lse && feature == 0)
    p.lse[((i64)row.head.batch * p.scoring.heads + row.flat_head) * p.mask.query_rows + row.in_tensor] = totals.lse;
}

// Waits only for lower blocks, which started earlier and post before they wait themselves.
DEV void join_workers(const Params& p, const Piece& piece, int worker) {
  const int others = worker - piece.opener;
  const auto mailbox = [&](int n) -> auto& { return p.mailboxes[blockIdx.x - (others - n) * p.sharing.columns.value]; };
  for (int n = threadIdx.x; n < others; n += COMPUTE_THREADS) mailbox(n).collect(p.mailbox_key);
  meet();
  for_each_result(piece, [&](int row, int feature) {
    write(p, piece, row, feature, Partial::join<16>(others + 1, p.scoring.unit() * LOG2_E, [&](int n) {
      return Partial::of((n < others ? mailbox(n).open : mailbox(n).closing)[row], feature);
    }));
  });
}

DEV void compute(const Params& p, Shared& shared, const Keys& share, int warp) {
  Mailbox<ROWS>& mailbox = p.mailboxes[blockIdx.x];
  bool closes_another = false;
  u32 step = 0;
  share.for_each_piece([&](const Piece& piece) {
    Attender attender(p, shared, piece);
    for (int key = piece.first_key; key < piece.end_key; key += STAGE_KEYS, step++) {
      const int stage = shared.ring.acquire(step), first = warp * STEP_KEYS;
      if (key + first < piece.end_key) attender.add(stage, first, key + first);
      shared.ring.release_to_tma(step);
    }
    meet(), attender.store(shared.partials[warp]), meet();

    const bool opens = piece.opener == share.worker;
    for_each_result(piece, [&](int row, int feature) {
      const Partial joined = Partial::join<WARPS>(WARPS, p.scoring.unit() * LOG2_E, [&](int n) {
        return Partial::of(shared.partials[n][row], feature);
      });
      if (opens && piece.closes) write(p, piece, row, feature, joined);
      else joined.store((piece.closes ? mailbox.closing : mailbox.open)[row], feature);
    });
    if (piece.closes && !opens) {
      closes_another = true;
      if (threadIdx.x == 0) shared.closing = piece;
    } else if (!piece.closes) {
      meet();
      if (threadIdx.x == 0) mailbox.post(p.mailbox_key);
    }
  });
  // Last, by when the other workers are done too.
  if (closes_another) meet(), join_workers(p, shared.closing, share.worker);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attn_decode(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) shared.ring.init(COEFFICIENTS ? 1 + 32 : 1, WARPS), ptx::fence_async();
  if (threadIdx.x == 32) ptx::prefetch_map(p.k.rows.map), ptx::prefetch_map(p.v.rows.map);

  // With no tables to read, the share can be found while earlier kernels still run.
  const bool has_tables = RAGGED || p.mask.offsets;
  if (has_tables) ptx::follow_earlier_kernels();
  Keys share{p.sharing, p.mask};
  const bool has_share = share.find(shared.scratch);
  if (!has_tables) ptx::follow_earlier_kernels();
  if (!has_share) return;

  const int warp = warp_index();
  if (warp < WARPS) {
    if constexpr (THREADS > 256) ptx::set_registers<COMPUTE_REGISTERS>();
    compute(p, shared, share, warp);
  } else {
    if constexpr (THREADS > 256) ptx::set_registers<LOADER_REGISTERS>();
    if (warp - WARPS < LOADERS) load(p, shared, share, warp - WARPS);
  }
}
