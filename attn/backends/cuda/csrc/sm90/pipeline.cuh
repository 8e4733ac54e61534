// How warps hand work to each other: pipelines of buffers, and ping-pong on the tensor cores.
#pragma once
#include "sm90/ptx.cuh"

// The barriers of STAGES buffers that a producer fills and consumers drain. All count their steps from 0;
// step s uses buffer `stage(s)`.
template <int STAGES> struct Pipeline {
  u64 filled[STAGES], drained[STAGES];

  static DEV u32 stage(u32 step) { return step % STAGES; }
  static DEV u32 lap(u32 step) { return step / STAGES % 2; }

  // Counts arrivals: one for each `expect` or `release`, and LANES for each `publish`, `arrive_after_copies`,
  // `release_after_reads` or `release_to_tma`. One lane could arrive for the rest after a __syncwarp, but that is no
  // faster, and racecheck cannot follow it.
  DEV void init(int to_fill, int to_drain) {
    for (int s = 0; s < STAGES; s++) {
      ptx::barrier_init(address(filled[s]), to_fill);
      ptx::barrier_init(address(drained[s]), to_drain);
    }
  }

  // The producer: `reserve`, then `expect` (one thread, for TMA) or `publish` (a warp, after its own writes).
  DEV u32 reserve(u32 step) {
    ptx::barrier_wait(address(drained[stage(step)]), lap(step) ^ 1);
    return stage(step);
  }
  DEV u32 barrier(u32 step) const { return address(filled[stage(step)]); }
  DEV u32 expect(u32 step, u32 bytes) {
    ptx::barrier_expect(barrier(step), bytes);
    return barrier(step);
  }
  DEV void publish(u32 step) { ptx::barrier_arrive(true, barrier(step)); }

  // The consumers, a warp at a time.
  DEV u32 acquire(u32 step) {
    ptx::barrier_wait(barrier(step), lap(step));
    return stage(step);
  }
  DEV void release(u32 step) { ptx::barrier_arrive(lane() == 0, address(drained[stage(step)])); }
  // For a buffer that lanes read themselves, rather than through a finished wgmma.
  DEV void release_after_reads(u32 step) { ptx::barrier_arrive(true, address(drained[stage(step)])); }
  // The same, if TMA fills it. Without the fence the next fill can overtake a read that is still queued.
  DEV void release_to_tma(u32 step) {
    ptx::fence_async();
    release_after_reads(step);
  }
};

// Makes freshly initialised pipelines visible to every thread and to TMA.
DEV void open_pipelines() {
  ptx::fence_async();
  __syncthreads();
  if constexpr (CLUSTERED) ptx::cluster_sync();
}

// Warpgroups issue their products in rotation, so that one's softmax runs under the others' products.
template <int GROUPS> struct PingPong {
  const int group;

  DEV explicit PingPong(int group) : group(group) { if (group == GROUPS - 1) signal(); }
  DEV void wait() const { if constexpr (GROUPS > 1) ptx::named_sync(1 + group, 256); }
  DEV void signal() const { if constexpr (GROUPS > 1) ptx::named_arrive(group == GROUPS - 1 ? 1 : group + 2, 256); }
};
