// The state of the emulated GPU, which threads.cpp, copies.cpp and products.cpp share.
#pragma once
#include <setjmp.h>

#include <algorithm>
#include <functional>
#include <random>
#include <utility>
#include <vector>

#include "device.h"

namespace emulator {

constexpr int LANES = 32, MOST_THREADS = 1024, RANK_SHIFT = 24;

struct Thread {
  jmp_buf place;
  enum { RUNNING, POLLING, IN_MEETING, AT_BARRIER, DONE } state;
  int meetings, barrier;
  std::vector<std::function<void()>> copies, stores;  // cp.async's and TMA's, until they are awaited
  std::vector<Product> products;                      // wgmma's, likewise
};

// Each meeting of a warp's lanes has its own words, until all have gone on to the next.
struct Warp {
  uint32_t words[2][LANES][12];
  float sums[16][256];
  int arrivals[2], counts[2], multiplied;
  std::vector<size_t> groups;  // where each committed group of products ends
};

struct Block {
  alignas(1024) char shared[1 << 18];
  Thread threads[MOST_THREADS];
  Warp warps[MOST_THREADS / LANES];
  struct Barrier {
    int arrivals;
    bool vote, result;
  } barriers[17];  // the last is the cluster's
  int index, alive;
};

inline Block* block;
inline uint32_t shared_size, cluster_size;
inline std::minstd_rand chance;
inline long events;  // at which a waiting thread may have been freed
inline long bank_conflicts;
inline std::vector<std::function<void()>> in_flight;  // copies that tell a barrier when they land

inline Thread& own() { return block->threads[threadIdx.x]; }
inline Warp& own_warp() { return block->warps[threadIdx.x / LANES]; }

// An address names a block of `from`'s cluster in its high bits.
inline char* in_shared(uint32_t address, uint32_t bytes, uint32_t alignment, Block* from = block) {
  Block& owner = from[(int)(address >> RANK_SHIFT) - from->index % (int)cluster_size];
  const uint32_t offset = address % (1 << RANK_SHIFT);
  if (address >> RANK_SHIFT >= cluster_size || offset % alignment || offset + bytes > shared_size)
    fail("an address outside shared memory, or misaligned in it");
  if (!owner.alive) fail("the shared memory of a block that has ended");
  return owner.shared + offset;
}

// Pieces of 16 bytes trade places within rows of `pitch` bytes, as in TMA and wgmma.
inline uint32_t swizzled(uint32_t address, uint32_t pitch) { return address ^ (address >> 3 & (pitch - 16)); }

}  // namespace emulator
