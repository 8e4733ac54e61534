// How a block takes its next tile: one warp runs the scheduler, and leaves the tile in shared memory.
#pragma once
#include "common/scheduler.cuh"

DEV void sync_block() { ptx::named_sync(0, THREADS); }

// The scheduler waits here between tiles, where it costs no registers.
template <int ROWS, bool BY_KEYS> struct Claims {
  Tile tile;
  int round, sequence, passed, disordered;

  DEV void init(bool is_disordered) {
    if (threadIdx.x == 0) round = sequence = passed = 0, disordered = is_disordered;
  }
  // By the whole block. `plan(tile)` completes a tile, or says that it has no work. False when none is left.
  template <class Plan> DEV bool next(const Schedule& schedule, const Mask& mask, Plan plan) {
    sync_block();
    if (warp_index() == 0) {
      Scheduler<ROWS, BY_KEYS, Claims> scheduler{schedule, mask, *this, disordered != 0, round, sequence, passed};
      Tile claimed{};
      bool found = false;
      while (!found && scheduler.next(claimed)) found = plan(claimed);
      if (!found) claimed.blocks = 0;
      __syncwarp();
      if (lane() == 0) tile = claimed, round = scheduler.round, sequence = scheduler.sequence, passed = scheduler.passed;
    }
    sync_block();
    return tile.blocks > 0;
  }
  DEV int share(u32, int claimed) const { return claimed; }  // there is no cluster
};
