// Runs a grid's blocks one after the other, and a block's threads as coroutines.
//
// It is as unkind as the hardware is allowed to be, so that a missing wait gives a wrong result. Shared memory starts as
// NaN. An asynchronous copy spoils its target at once and lands only when awaited. Warps run in a random order, each as
// far as it can, and so do the lanes of each.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "device.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int LANES = 32, MOST_THREADS = 1024, STACK_BYTES = 1 << 18;
alignas(1024) char shared_bytes[1 << 18];
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];

struct Copy {
  uint32_t to;
  int bytes;
  char data[16];
};

struct Thread {
  jmp_buf place;
  enum { RUNNING, AT_BARRIER, DONE } state;
  int meetings, barrier;
  std::vector<Copy> copies;
} threads[MOST_THREADS];

// Each meeting of a warp's lanes has its own words, until all have gone on to the next.
struct Warp {
  uint32_t words[2][LANES][12];
  float products[16][8];
  int arrivals[2], counts[2], multiplied;
} warps[MOST_THREADS / LANES];

struct Barrier {
  int arrivals;
  bool vote, result;
} barriers[16];

jmp_buf scheduler, failed;
std::minstd_rand chance;
void (*kernel)(const void*);
const void* params;
const char* failure;
uint32_t shared_size;
int openings;  // of barriers
long conflicts;

Thread& own() { return threads[threadIdx.x]; }
void pause() { if (!_setjmp(own().place)) _longjmp(scheduler, 1); }
void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(own().place, 1);
}

// A coroutine lives as long as the process, and runs one thread after another.
void coroutine() {
  for (pause();; pause()) {
    kernel(params);
    own().state = Thread::DONE;
  }
}
void start_coroutine(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, STACK_BYTES};
  makecontext(&context, coroutine, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Until all its lanes are done or at a barrier. False if they were already.
bool run_warp(int warp) {
  const int flip = chance() % LANES, before = openings;
  for (bool ran = false;; ran = true) {
    if (openings != before) return true;  // so that the last to arrive is not always the first to leave
    int running = 0, waiting = 0;
    for (int lane = 0; lane < LANES; lane++) running += threads[warp * LANES + lane].state == Thread::RUNNING;
    if (!running) return ran;
    const int meetings = threads[warp * LANES].meetings;
    for (int lane = 0; lane < LANES; lane++) {
      const Thread& thread = threads[warp * LANES + (lane ^ flip)];
      if (thread.state == Thread::RUNNING) resume(warp * LANES + (lane ^ flip));
      waiting += thread.meetings > meetings;
    }
    if (waiting % LANES) fail("only some of a warp's lanes reached an instruction that needs them all");
  }
}

void run_block() {
  const int count = blockDim.x;
  memset(shared_bytes, 0xff, shared_size);
  for (int n = 0; n < count; n++) threads[n].state = Thread::RUNNING, threads[n].meetings = 0, threads[n].copies.clear();
  for (Warp& warp : warps) warp.multiplied = -1, warp.arrivals[0] = warp.arrivals[1] = 0;
  for (Barrier& barrier : barriers) barrier = {};
  std::vector<int> order(count / LANES);
  std::iota(order.begin(), order.end(), 0);
  do std::shuffle(order.begin(), order.end(), chance);
  while (std::any_of(order.begin(), order.end(), run_warp));
  if (std::any_of(threads, threads + count, [](const Thread& each) { return each.state != Thread::DONE; }))
    fail("a deadlock at a barrier");
}

char* in_shared(uint32_t address, uint32_t bytes) {
  if (address % bytes || address + bytes > shared_size) fail("an address outside shared memory, or misaligned in it");
  return shared_bytes + address;
}

float element(uint32_t word, int half, bool is_bfloat16) {
  static const std::vector<float> float16s = [] {
    std::vector<float> all;
    for (int code = 0; code < 1 << 16; code++) all.push_back(bits<_Float16>((uint16_t)code));
    return all;
  }();
  const uint16_t code = word >> 16 * half;
  return is_bfloat16 ? bits<float>((uint32_t)code << 16) : float16s[code];
}

}  // namespace

char* const shared = shared_bytes;

void fail(const char* why) {
  failure = why;
  _longjmp(failed, 1);
}

const uint32_t (*gather(const uint32_t* words, int count))[12] {
  Warp& warp = warps[threadIdx.x / LANES];
  const int turn = own().meetings++ % 2;
  if (warp.arrivals[turn]++ % LANES && warp.counts[turn] != count) fail("a warp's lanes met at different instructions");
  warp.counts[turn] = count;
  std::copy_n(words, count, warp.words[turn][threadIdx.x % LANES]);
  pause();
  return warp.words[turn];
}

bool barrier(int id, int expected, bool vote) {
  gather(nullptr, 0);
  Barrier& barrier = barriers[id];
  own().state = Thread::AT_BARRIER, own().barrier = id, barrier.vote |= vote;
  if (++barrier.arrivals == expected) {
    for (unsigned n = 0; n < blockDim.x; n++)
      if (threads[n].state == Thread::AT_BARRIER && threads[n].barrier == id) threads[n].state = Thread::RUNNING;
    barrier = {0, false, barrier.vote}, openings++;
  }
  pause();
  return barrier.result;
}

void copy(uint32_t to, const void* from, int bytes, int present) {
  if (present && (uintptr_t)from % bytes) fail("a copy from a misaligned address");
  Copy& started = own().copies.emplace_back(Copy{to, bytes, {}});
  memcpy(started.data, from, present);
  memset(in_shared(to, bytes), 0xff, bytes);
}

void land_copies() {
  for (const Copy& each : own().copies) memcpy(shared_bytes + each.to, each.data, each.bytes);
  own().copies.clear();
}

// Lane 8 m + r gives the address of row r of matrix m. Lane l gets columns 2 (l % 4) and the next, of row l / 4 of each.
void load_matrices(uint32_t* to, uint32_t row, bool transposed) {
  uint32_t own_row[5] = {0, 0, 0, 0, row};
  memcpy(own_row, in_shared(row, 16), 16);
  const auto rows = gather(own_row, 5);
  const int lane = threadIdx.x % LANES, r = lane / 4, c = lane % 4 * 2;
  for (int m = 0; m < 4; m++) {
    const auto at = [&](int r, int c) { return rows[8 * m + r][c / 2] >> c % 2 * 16 & 0xffff; };
    to[m] = transposed ? at(c, r) | at(c + 1, r) << 16 : at(r, c) | at(r, c + 1) << 16;
  }
  for (int other = lane / 8 * 8; other < lane; other++) conflicts += rows[other][4] % 128 == row % 128;
}

// Lane 4 g + t holds, of a, rows g and g + 8 at columns 2 t, 2 t + 1, and 8 further on. Of b it holds those rows of
// column g. The sum is truncated, as tensor cores do.
void multiply_add(float* d, const uint32_t* a, const uint32_t* b, const float* c, int depth, bool is_bfloat16) {
  const uint32_t own_words[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const auto words = gather(own_words, 6);
  Warp& warp = warps[threadIdx.x / LANES];
  if (warp.multiplied != own().meetings) {
    warp.multiplied = own().meetings;
    memset(warp.products, 0, sizeof warp.products);
    for (int k = 0; k < depth; k++) {
      float right[8];
      for (int n = 0; n < 8; n++) right[n] = element(words[4 * n + k % 8 / 2][4 + k / 8], k % 2, is_bfloat16);
      for (int m = 0; m < 16; m++) {
        const float left = element(words[4 * (m % 8) + k % 8 / 2][m / 8 + k / 8 * 2], k % 2, is_bfloat16);
        for (int n = 0; n < 8; n++) warp.products[m][n] += left * right[n];
      }
    }
  }
  const int lane = threadIdx.x % LANES;
  for (int i = 0; i < 4; i++) {
    const double sum = (double)c[i] + warp.products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    d[i] = isfinite(sum) ? bits<double>(bits<uint64_t>(sum) >> 29 << 29) : sum;
  }
}

// Gives what went wrong, or null.
extern "C" const char* launch(void (*entry)(const void*), const void* argument, unsigned blocks, unsigned block_threads,
                              unsigned bytes) {
  static unsigned coroutines = 0;
  for (; coroutines < block_threads; coroutines++) start_coroutine(coroutines);
  kernel = entry, params = argument, gridDim.x = blocks, blockDim.x = block_threads, shared_size = bytes, conflicts = 0;
  chance.seed(blocks);
  if (_setjmp(failed)) return coroutines = 0, failure;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) run_block();
  return conflicts ? "a conflict between banks of shared memory in ldmatrix" : nullptr;
}

}  // namespace emulator

unsigned __ballot_sync(unsigned, bool vote) {
  const uint32_t own = vote;
  const auto votes = emulator::gather(&own, 1);
  unsigned all = 0;
  for (int lane = 0; lane < 32; lane++) all |= votes[lane][0] << lane;
  return all;
}
