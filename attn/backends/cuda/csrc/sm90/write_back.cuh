// How a pipeline's buffers carry results out as well as operands in.
//
// The producer lends a buffer empty, as a step of its own, and the consumers release it once they have written to it.
// TMA stores it when its turn to be filled comes again, so no consumer waits for global memory.
#pragma once
#include "sm90/operand.cuh"

// Of a lent buffer, as in `Slice`.
struct Destination {
  int first_row, low, high;
};

// For the producer warp, in place of `fill`.
template <int STAGES, class Tile> struct WriteBack {
  Pipeline<STAGES>& pipeline;
  Tile* tiles;
  Destination* destinations;  // in shared memory, since a producer has few registers
  const ptx::TensorMap& map;
  u32 dirty = 0;  // a bit for each stage

  DEV WriteBack(Pipeline<STAGES>& pipeline, Tile* tiles, Destination* destinations, const ptx::TensorMap& map)
      : pipeline(pipeline), tiles(tiles), destinations(destinations), map(map) {}

  DEV void load(u32 step, const Slice& from, int row, Timeline* timeline) {
    clean(step);
    fill(pipeline, tiles, step, from, row, 0, timeline);
  }
  DEV void lend(u32 step, const Slice& to, int row) {
    clean(step);
    const u32 stage = pipeline.reserve(step);
    if (ptx::elect_one()) destinations[stage] = {to.first_row + row, to.low, to.high};
    ptx::barrier_arrive(lane() == 0, pipeline.barrier(step));
    dirty |= 1 << stage;
  }
  DEV void close(u32 steps) {
#pragma unroll 1
    for (int s = 0; s < STAGES; s++) clean(steps + s);
  }

 private:
  DEV void clean(u32 step) {
    if (!(dirty >> pipeline.stage(step) & 1)) return;
    const u32 stage = pipeline.reserve(step);
    if (ptx::elect_one()) {
      const Destination& to = destinations[stage];
      Slice{map, to.first_row, to.low, to.high}.used_once().store(tiles[stage], 0, 0);
      ptx::tma_wait_until_read();
    }
    __syncwarp();
    dirty ^= 1 << stage;
  }
};
