// How a block takes its next tile: one warp runs the scheduler, and leaves the tile in shared memory.
#pragma once
#include "common/scheduler.cuh"

DEV void sync_block() { ptx::named_sync(0, THREADS); }

// The scheduler waits here between tiles, where it costs no registers. So do its parameters: the compiler would
// otherwise work out what follows from them once, and hold that through every tile.
template <int ROWS, bool BY_KEYS> struct Claims {
  Schedule schedule;
  Mask mask;
  Tile tile;
  int round, sequence, passed, disordered;

  DEV void init(const Schedule& given_schedule, const Mask& given_mask, bool is_disordered) {
    if (threadIdx.x > 0) return;
    schedule = given_schedule, mask = given_mask, disordered = is_disordered;
    round = sequence = passed = 0;
  }
  // By the whole block. `plan` completes a tile, or says that it has no work. False when none is left.
  template <class Plan> DEV bool next(Plan plan) {
    sync_block();
    if (warp_index() == 0) {
      Scheduler<ROWS, BY_KEYS, Claims> scheduler{schedule, mask, *this, disordered != 0, round, sequence, passed};
      Tile claimed{};
      bool found = false;
      while (!found && scheduler.next(claimed)) found = plan(claimed, schedule, mask);
      if (!found) claimed.blocks = 0;
      __syncwarp();
      if (lane() == 0)
        tile = claimed, round = scheduler.round, sequence = scheduler.sequence, passed = scheduler.passed;
    }
    sync_block();
    return tile.blocks > 0;
  }
  DEV int share(u32, int claimed) const { return claimed; }  // there is no cluster
};
