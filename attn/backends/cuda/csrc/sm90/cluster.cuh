// When CLUSTERED, the two blocks of a cluster work on each tile together, and write to each other's shared memory.
#pragma once
#include "sm90/pipeline.cuh"
#include "sm90/tiles.cuh"

DEV u32 in_peer(u32 own_address) { return ptx::address_in_cluster(own_address, 1 - cta_rank()); }

// A pipeline of which both blocks keep a copy. Each warp writes its part of a buffer at home, and sends it to the peer.
// Alone, it is a pipeline that warps fill for the tensor cores.
template <int STAGES> struct ClusterPipeline : Pipeline<STAGES> {
  DEV void init(int filling_warps, int draining_warps) {
    Pipeline<STAGES>::init(filling_warps * (LANES + CLUSTERED), CLUSTER_SIZE * draining_warps);
  }
  DEV void publish(u32 step, u32 part, u32 bytes) {
    ptx::fence_async();
    Pipeline<STAGES>::publish(step);
    if constexpr (CLUSTERED) {
      __syncwarp();
      ptx::barrier_expect(lane() == 0, this->barrier(step), bytes);
      ptx::copy_in_cluster(lane() == 0, in_peer(part), part, bytes, in_peer(this->barrier(step)));
    }
  }
  DEV void release(u32 step) {
    Pipeline<STAGES>::release(step);
    const u32 drained = address(this->drained[this->stage(step)]);
    if constexpr (CLUSTERED) ptx::barrier_arrive_in_cluster(lane() == 0, in_peer(drained));
  }
  // A block must outlast its peer's releases.
  DEV void close(u32 steps) { for (int s = 0; s < CLUSTERED * STAGES; s++) this->reserve(steps + s); }
};

// How a warp and its peer in the other block trade COUNT letters a lane. In each step both `invite`, `send` and
// `receive`. A warp thus waits for all that is ever written to it, and its block may exit at will.
template <class Letter, int COUNT> struct PeerMailbox {
  Letter letters[COUNT][LANES];
  u64 invited, delivered;

  DEV void init() {
    ptx::barrier_init(address(invited), 1);
    ptx::barrier_init(address(delivered), 1);
  }

  // Once every lane has used the last step's letters.
  DEV void invite() {
    ptx::barrier_expect(lane() == 0, address(delivered), sizeof(letters));
    ptx::barrier_arrive_in_cluster(lane() == 0, in_peer(address(invited)));
  }
  template <class Write> DEV void send(u32 step, Write letter) {
    ptx::barrier_wait(address(invited), step % 2);
    const u32 to = in_peer(address(letters[0][lane()])), barrier = in_peer(address(delivered));
    UNROLL for (int n = 0; n < COUNT; n++) ptx::store_in_cluster(to + n * sizeof(letters[0]), letter(n), barrier);
  }
  template <class Read> DEV void receive(u32 step, Read read) {
    ptx::barrier_wait(address(delivered), step % 2);
    UNROLL for (int n = 0; n < COUNT; n++) read(n, letters[n][lane()]);
  }
};

// For a product of which each block has computed some of the terms.
template <int N> struct PartialSums : PeerMailbox<float4, N / 8> {
  DEV void give(const Accumulator<N>& sums, u32 step) {
    this->send(step, [&](int n) { return float4{sums[4 * n], sums[4 * n + 1], sums[4 * n + 2], sums[4 * n + 3]}; });
  }
  DEV void add_to(Accumulator<N>& sums, u32 step) {
    this->receive(step, [&](int n, float4 terms) {
      sums[4 * n] += terms.x, sums[4 * n + 1] += terms.y, sums[4 * n + 2] += terms.z, sums[4 * n + 3] += terms.w;
    });
  }
};
