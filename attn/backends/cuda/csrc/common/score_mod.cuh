// A user's score function. attn/scores/cuda.py prints it as `modify`, from the parts here.
#pragma once
#include "common/tanh.cuh"

struct Captured {
  const char* data;
  float* gradient;  // contiguous
  int sizes[CAPTURED_DIMS];
  i64 strides[CAPTURED_DIMS];

  // As torch takes a negative index, and then clamped.
  template <class Index> DEV int index(int dim, Index given) const {
    return (int)max(min(given < 0 ? given + sizes[dim] : given, (Index)sizes[dim] - 1), (Index)0);
  }
};

struct ScoreMod {
  Captured tensors[TENSOR_SLOTS];
  i64 integers[NUMBER_SLOTS];
  float floats[NUMBER_SLOTS];
};

// The derivative by one element of a captured tensor.
struct LoadSlope {
  int element;
  float slope;
};

// The compiler drops the work for whatever of this a kernel does not read.
struct Modified {
  float score, slope;
  LoadSlope loads[LEARNED_LOADS + 1];
};

// The hardware's sine and cosine are accurate only within one turn.
DEV float within_a_turn(float angle) {
  const float turns = rintf(angle * 0.15915494f);
  return angle - turns * 6.2831855f + turns * 1.7484555e-7f;
}

#include "modify.cuh"

// Adds to a captured tensor's gradient. Most scores of a block tend to read the same element as their neighbours, so
// a thread sums each run of them itself.
struct GradientRun {
  int element = 0;
  float sum = 0.f;

  DEV void add(float* gradient, int at, float term) {
    if (at != element) flush(gradient);
    element = at, sum += term;
  }
  // By the whole warp, which sums what is left if its lanes all ended on one element.
  DEV void finish(float* gradient) {
    if (__all_sync(ALL_LANES, element == uniform(element))) {
      UNROLL for (int gap = 1; gap < LANES; gap *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, gap);
      if (lane() > 0) sum = 0.f;
    }
    flush(gradient);
  }

 private:
  DEV void flush(float* gradient) {
    if (sum != 0.f) atomicAdd(gradient + element, sum);
    sum = 0.f;
  }
};
