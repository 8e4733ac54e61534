// The passes that come before a kernel with a mask by blocks. Neither waits for the host, so the mask may change.
#include "common/block_mask.cuh"

constexpr int WARPS = THREADS / LANES;

// Numbers a warp's job along the dimensions in which the mask varies.
struct Jobs {
  Divisor per_head, heads_per_group, groups;
  int count;

  DEV int own() const { return blockIdx.x * WARPS + threadIdx.x / LANES; }
  DEV Head head() const {
    const int flat = per_head.quotient(own()), group = heads_per_group.quotient(flat);
    return {groups.quotient(group), groups.remainder(group), heads_per_group.remainder(flat)};
  }
};

struct Params {
  BlockMask mask;
  BlockLists lists;
  Jobs jobs;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host's sizes are off");

// A warp makes the list of one tile of ROWS rows, and a lane looks at one block of COLUMNS columns at a time.
extern "C" __global__ void __launch_bounds__(THREADS) attn_list_blocks(const __grid_constant__ Params p) {
  constexpr int GRAIN = SPARSE && SPARSE_GRAIN < SQUARE ? SPARSE_GRAIN : SQUARE;
  if (p.jobs.own() >= p.jobs.count) return;
  const Head head = p.jobs.head();
  const int row = p.jobs.per_head.remainder(p.jobs.own()) * ROWS;
  ListItem* items = p.lists.items + p.jobs.own() * p.lists.length;
  int count = 0;
  for (int first = 0; first < p.lists.length; first += LANES) {
    const int block = first + lane();
    bool some = false, all = true;
    UNROLL for (int r = 0; r < ROWS; r += GRAIN)
      UNROLL for (int c = 0; c < COLUMNS; c += GRAIN) {
        const int bitmap = p.mask.bitmap_at(head, row + r, block * COLUMNS + c);
        const bool allowed = p.mask.allows(head, row + r, block * COLUMNS + c);
        some |= allowed && bitmap != HIDDEN, all &= allowed && bitmap == FULL;
      }
    some &= block < p.lists.length - 1;
    const u32 visited = __ballot_sync(ALL_LANES, some);
    const int earlier = count + __popc(visited & (1u << lane()) - 1);
    if (block < p.lists.length) items[block].earlier = earlier;
    if (some) items[earlier].entry = block << 1 | !all;
    count += __popc(visited);
  }
  if (lane() == 0) items[count].entry = 0;  // for tiles that see nothing
}

struct KeepParams {
  Dense keep;
  int queries, keys;
  int* blocks;
  u64* bitmaps;
  Divisor key_squares;
  Jobs jobs;
};

// Gives a bool tensor a rule's format, a warp to a square. Each has a bitmap's place, which only a partial one fills.
extern "C" __global__ void __launch_bounds__(THREADS) attn_keep_to_bitmaps(const __grid_constant__ KeepParams p) {
  const int square = p.jobs.own(), in_head = p.jobs.per_head.remainder(square);
  if (square >= p.jobs.count) return;
  const Head head = p.jobs.head();
  const int query = p.key_squares.quotient(in_head) * SQUARE, key = p.key_squares.remainder(in_head) * SQUARE;
  u64 words[2] = {};  // of rows `lane()` and `lane() + LANES`
  UNROLL for (int i = 0; i < SQUARE; i++)
    UNROLL for (int half = 0; half < 2; half++) {
      const int j = min(key + half * LANES + lane(), p.keys - 1);
      const bool kept = __ldg(p.keep.at(head, min(query + i, p.queries - 1), j));
      if constexpr (BY_KEYS) {
        words[half] |= (u64)kept << i;
      } else {
        const u64 bits = __ballot_sync(ALL_LANES, kept);
        if (i % LANES == lane()) words[i / LANES] |= bits << half * LANES;
      }
    }
  const bool some = __any_sync(ALL_LANES, (words[0] | words[1]) != 0);
  const bool all = __all_sync(ALL_LANES, (words[0] & words[1]) == ~0ull);
  if (lane() == 0) p.blocks[square] = all ? FULL : some ? 2 + square : HIDDEN;
  UNROLL for (int half = 0; half < 2; half++) {
    u64* own = p.bitmaps + half * LANES + lane();
    if (some && !all) own[(2ll + square) * SQUARE] = words[half];
    if (square == 0) own[HIDDEN * SQUARE] = 0, own[FULL * SQUARE] = ~0ull;
  }
}
