// With TIMELINE, the first block's warps note the clock whenever they turn to something else. Without, this is nothing.
#pragma once
#include "sm90/ptx.cuh"

// timeline.py reads these names.
enum Activity { WAIT, LOAD, MULTIPLY, SOFTMAX, GRADIENT, STORE };

struct Timeline {
  u32* marks;  // [warp][TIMELINE]: the clock in the high bits and the activity in the low three
  int count = 0;

  DEV void mark(Activity activity) {
    if constexpr (TIMELINE > 0) {
      u32 clock;
      asm volatile("mov.u32 %0, %%clock;" : "=r"(clock)::"memory");
      if (blockIdx.x == 0 && lane() == 0 && count < TIMELINE)
        marks[threadIdx.x / LANES * TIMELINE + count] = clock << 3 | activity;
      count++;
    }
  }
};
