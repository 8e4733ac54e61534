// Puts warps' additions to global memory in a fixed order. A semaphore starts at 0, and holds the next turn.
//
// A warp may wait only for a tile that was claimed before its own. That tile's block is running, and the earliest
// unfinished tile waits for nothing, so there is no deadlock however few blocks the GPU has room for.
#pragma once
#include "common/ptx.cuh"

DEV bool has_turn(const u32* semaphore, u32 turn) {
  u32 taken;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(taken) : "l"(semaphore) : "memory");
  return __all_sync(ALL_LANES, taken >= turn);
}
DEV void await_turn(const u32* semaphore, u32 turn) {
  asm volatile("{.reg .pred p; .reg .u32 taken; again: ld.acquire.gpu.global.u32 taken, [%0]; "
               "setp.lt.u32 p, taken, %1; @p bra again;}" ::"l"(semaphore), "r"(turn) : "memory");
}

// A maximum rather than a store: bad tables may give two runs of rows one semaphore, which must not hang.
DEV void end_turn(u32* semaphore, u32 turn) {
  __syncwarp();
  asm volatile(IF_ACTIVE("red.release.gpu.global.max.u32 [%1], %2;")
               ::"r"((int)(lane() == 0)), "l"(semaphore), "r"(turn + 1) : "memory");
}

// Two for each run of 16 rows in each head. A sequence's runs start at its own first row, so each gets one more.
struct Semaphores {
  u32* data;
  int per_head;

  DEV u32* at(i64 head, int sequence, int row, int which) const {
    return data + 2 * (head * per_head + row / 16 + (PACKED ? sequence : 0)) + which;
  }
};
