// Decoding on Hopper: a few rows of queries on many keys, at the speed of memory.
//
// Each block takes an equal share of all sequences' keys (shares.cuh). Its loading warps stream them through a ring,
// and never pause between sequences. Its computing warps each take a step of every stage, and join their results at
// the end of a piece. Where a unit was cut, the worker that has its last keys joins the pieces, so there is no second kernel.
#define HINTED
#include "codes.cuh"
#include "partials.cuh"
#include "scores.cuh"
#include "shares.cuh"

constexpr int STAGE_KEYS = WARPS * STEP_KEYS, COMPUTE_THREADS = 32 * WARPS, LOADERS = THREADS / 32 - WARPS;
constexpr int HALVES = ROWS / 8;  // of a product's 16 rows that are in use
static_assert(LOADERS <= STAGES, "a loader could be two laps ahead, which a barrier's parity cannot tell");

struct Params {
  Strided q, out;
  Stored k, v;
  Mask mask;
  Scoring scoring;
  Pages pages;
  const float* sinks;
  float* lse;
  Mailbox<ROWS>* mailboxes;
  u64 mailbox_key;
  Sharing sharing;
};

using KTile = CodedTile<STAGE_KEYS, HEAD_DIM, KEY_FORMAT, KEY_GROUPS, KEY_SHIFTED, KEY_COEFFICIENT>;
using VTile = CodedTile<STAGE_KEYS, VALUE_DIM, VALUE_FORMAT, VALUE_GROUPS, VALUE_SHIFTED, VALUE_COEFFICIENT>;
using Keys = Share<ROWS, STEP_KEYS>;

// A small weight times a key's small scale would underflow float16. Without that, it is the cheapest to unpack to.
constexpr bool SCALED_WEIGHTS = VTile::BY_KEY;
constexpr Dtype WEIGHT_TYPE = SCALED_WEIGHTS ? BFLOAT16 : VTile::CODED ? FLOAT16 : ELEMENT;

struct Shared {
  KTile k[STAGES];
  VTile v[STAGES];
  PartialRow partials[WARPS][ROWS];
  Ring<STAGES> ring;
  Keys::Scratch scratch;
  Piece closing;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");
static_assert(sizeof(Mailbox<ROWS>) <= MAILBOX_BYTES, "the host's sizes are off");

// The loading warps take stages in turn, so that each has time to look up its pages.

DEV void load(const Params& p, Shared& shared, const Keys& share, int loader) {
  constexpr int RUNS = STAGE_KEYS / 32;  // of a key for each lane
  u32 step = 0;
  share.for_each_piece([&](const Piece& piece) {
    // Keys past the piece repeat its last. They get no weight, and must not bring NaN.
    const auto column = [&](int first) { return piece.sequence.keys.start + min(first + lane(), piece.end_key - 1); };
    for (int key = piece.first_key; key < piece.end_key; key += STAGE_KEYS, step++) {
      if (step % LOADERS != loader) continue;
      int pages[RUNS];
      UNROLL for (int n = 0; n < RUNS; n++) pages[n] = PAGED ? p.pages.holding(piece.sequence.index, column(key + 32 * n)) : 0;
      const u32 stage = shared.ring.reserve(step);
#pragma unroll 1
      for (int row = 0; row < min(STAGE_KEYS, piece.end_key - key); row += 32) {
        const int own = column(key + row);
        const Slot slot = PAGED ? Slot{pages[0], p.pages.size.remainder(own)} : Slot{piece.kv_head.batch, own};
        shared.k[stage].fetch(row, p.k, piece.kv_head, slot);
        shared.v[stage].fetch(row, p.v, piece.kv_head, slot);
        UNROLL for (int n = 1; n < RUNS; n++) pages[n - 1] = pages[n];
      }
      ptx::arrive_after_copies(shared.ring.barrier(step));
    }
  });
  ptx::wait_for_copies();
}

// The computing warps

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

// The weighted sums of V, held transposed: eight rows then take half the registers and half the products.
struct Weighted {
  // [half][2 * octet + i] is feature `lane() / 4` of the octet, in row `first_column() + i` of the half.
  float codes[HALVES][2 * VTile::OCTETS] = {};
  float shifts[HALVES][VTile::GROUPS] = {};  // a thread's share, in its rows of the scores

  static DEV float of_row(float value, int i) { return __shfl_sync(ALL_LANES, value, 4 * (first_column() + i)); }

  DEV void scale_rows(const float (&factor)[2]) {
    UNROLL for (int half = 0; half < HALVES; half++) {
      const float own[2] = {of_row(factor[half], 0), of_row(factor[half], 1)};
      UNROLL for (int i = 0; i < 2 * VTile::OCTETS; i++) codes[half][i] *= own[i % 2];
      UNROLL for (float& shift : shifts[half]) shift *= factor[half];
    }
  }

  DEV void store(PartialRow (&rows)[ROWS], float scale) const {
    UNROLL for (int half = 0; half < HALVES; half++)
      UNROLL for (int group = 0; group < VTile::GROUPS; group++)
        UNROLL for (int i = 0; i < 2; i++) {
          const float shift = VTile::HAS_SHIFT ? of_row(row_sum(shifts[half][group]), i) : 0.f;
          UNROLL for (int n = group * VTile::GROUP_OCTETS; n < (group + 1) * VTile::GROUP_OCTETS; n++)
            rows[8 * half + first_column() + i].weighted[VTile::feature(n, lane() / 4)] = codes[half][2 * n + i] * scale + shift;
        }
  }
};

// One warp's part of a piece.
struct Attender {
  const Params& p;
  const KTile::Scaling key_scaling;
  const VTile::Scaling value_scaling;

  u32 q[KTile::OCTETS][2] = {};
  float q_sums[KTile::GROUPS][HALVES] = {};  // which K's shifts multiply
  int2 seen[HALVES];
  float slope[HALVES];
  int diagonal[HALVES];

  Weighted out;
  Softmax softmax = {{-INF, -INF}, {0.f, 0.f}};

  DEV Attender(const Params& p, const Piece& piece) : p(p), key_scaling(p.k, piece.kv_head), value_scaling(p.v, piece.kv_head) {
    const Band band = p.mask.band(piece.sequence);
    UNROLL for (int half = 0; half < HALVES; half++) {
      const Row row(p, piece, row_in_warp(half));
      load_query(p.q.at(row.head, row.in_tensor), half);
      seen[half] = {row.query + band.before, min(row.query + band.after + 1, piece.end_key)};
      diagonal[half] = row.query + piece.sequence.offset;
      if constexpr (ALIBI) slope[half] = p.scoring.slope(piece.sequence, row.flat_head);
    }
  }

  // In the order of K's octets.
  DEV void load_query(const char* row, int half) {
    constexpr int PLANES = KTile::PLANES;
    struct alignas(4 * PLANES) Run { u32 pairs[PLANES]; };
    UNROLL for (int chunk = 0; chunk < KTile::CHUNKS; chunk++) {
      const Run run = ((const Run*)row)[4 * chunk + lane() % 4];
      UNROLL for (int plane = 0; plane < PLANES; plane++) {
        const int octet = chunk * PLANES + plane;
        const u32 pair = PLANES == 1 ? run.pairs[0]
                                     : __byte_perm(run.pairs[plane / 2], run.pairs[(PLANES + plane) / 2], plane % 2 ? 0x7632 : 0x5410);
        q[octet][half] = pair;
        q_sums[octet / KTile::GROUP_OCTETS][half] += ptx::unpack(pair, 0) + ptx::unpack(pair, 1);
      }
    }
    if constexpr (KTile::HAS_SHIFT) UNROLL for (auto& sums : q_sums) sums[half] = row_sum(sums[half]);
  }

  // The step from `key`, which is the tiles' row `first`.
  DEV void add(const KTile& k, const VTile& v, int first, int key) {
    Accumulator<STEP_KEYS> scores = {};
    UNROLL for (int n = 0; n < STEP_KEYS; n += 16) multiply_keys(scores.x + n / 2, k, first + n);
    scale_scores(scores, p.scoring, [](int, float, float) {});
    UNROLL for (int i = 0; i < scores.SIZE; i++) {
      const int half = scores.half(i), j = key + first_column() + scores.column(i);
      if (half >= HALVES) continue;
      if constexpr (ALIBI) scores[i] -= slope[half] * abs(diagonal[half] - j);
      if (j >= seen[half].y || LEFT_BOUND && j < seen[half].x) scores[i] = -INF;
    }

    Accumulator<STEP_KEYS> weights = {};
    Packed<STEP_KEYS> unused;
    softmax.add<false, HALVES>(scores, unused, out, p.scoring.unit() * LOG2_E, [&](int i, float weight) { return weights[i] = weight; });
    UNROLL for (int n = 0; n < STEP_KEYS; n += 16) add_values(weights.x + n / 2, v, first + n);
  }

  // Each of these two takes 16 keys, and so a thread's eight elements of an Accumulator.
  DEV void multiply_keys(float* scores, const KTile& k, int first) const {
    const auto codes = k.fragment<false>(first);
    UNROLL for (int group = 0; group < KTile::GROUPS; group++) {
      Accumulator<16> products = {};
      UNROLL for (int n = group * KTile::GROUP_OCTETS; n < (group + 1) * KTile::GROUP_OCTETS; n += 2)
        UNROLL for (int eight = 0; eight < 2; eight++)
          ptx::warp_multiply_add<ELEMENT>(products.x + 4 * eight, {q[n][0], q[n][1], q[n + 1][0], q[n + 1][1]},
                                          codes.octet<ELEMENT>(n, eight), codes.octet<ELEMENT>(n + 1, eight));
      UNROLL for (int i = 0; i < products.SIZE; i++) {
        if (products.half(i) >= HALVES) continue;
        const float2 coefficients = key_scaling.of(k, first + first_column() + products.column(i), group);
        scores[i] = group ? scores[i] + products[i] * coefficients.x : products[i] * coefficients.x;
        if constexpr (KTile::HAS_SHIFT) scores[i] += q_sums[group][products.half(i)] * coefficients.y;
      }
    }
  }

  DEV void add_values(const float* weights, const VTile& v, int first) {
    const auto codes = v.fragment<true>(first);
    UNROLL for (int group = 0; group < VTile::GROUPS; group++) {
      Accumulator<16> scaled = {};
      UNROLL for (int i = 0; i < scaled.SIZE; i++) {
        if (scaled.half(i) >= HALVES) continue;
        const float2 coefficients = value_scaling.of(v, first + first_column() + scaled.column(i), group);
        scaled[i] = SCALED_WEIGHTS ? weights[i] * coefficients.x : weights[i];
        if constexpr (VTile::HAS_SHIFT) out.shifts[scaled.half(i)][group] += weights[i] * coefficients.y;
      }
      Packed<16> packed;
      UNROLL for (int w = 0; w < packed.SIZE; w++) packed[w] = ptx::pack<WEIGHT_TYPE>(scaled[2 * w], scaled[2 * w + 1]);
      UNROLL for (int n = group * VTile::GROUP_OCTETS; n < (group + 1) * VTile::GROUP_OCTETS; n += 2) {
        u32 values[4];
        UNROLL for (int w = 0; w < 4; w++) values[w] = codes.octet<WEIGHT_TYPE>(n + w % 2, w / 2);
        UNROLL for (int half = 0; half < HALVES; half++)
          ptx::warp_multiply_add<WEIGHT_TYPE>(out.codes[half] + 2 * n, values, packed[half], packed[half + 2]);
      }
    }
  }

  DEV void store(PartialRow (&rows)[ROWS]) const {
    out.store(rows, value_scaling.whole_head);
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
    Attender attender(p, piece);
    for (int key = piece.first_key; key < piece.end_key; key += STAGE_KEYS, step++) {
      const int stage = shared.ring.acquire(step), first = warp * STEP_KEYS;
      if (key + first < piece.end_key) attender.add(shared.k[stage], shared.v[stage], first, key + first);
      shared.ring.release_after_reads(step);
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
  if (threadIdx.x == 0) shared.ring.init(32, WARPS);
  ptx::follow_earlier_kernels();

  Keys share{p.sharing, p.mask};
  if (!share.find(shared.scratch)) return;
  const int warp = warp_index();
  constexpr bool SHORT_OF_REGISTERS = THREADS == 384;
  if (warp < WARPS) {
    if constexpr (SHORT_OF_REGISTERS) ptx::set_registers<216>();
    compute(p, shared, share, warp);
  } else {
    if constexpr (SHORT_OF_REGISTERS) ptx::set_registers<72>();
    load(p, shared, share, warp - WARPS);
  }
}
