// Runs a grid two clusters at a time, and their threads as coroutines.
//
// It is as unkind as the hardware is allowed to be, so that a missing wait gives a wrong result. Shared memory starts
// as NaN. Clusters start in a random order. Warps run in a random order, each as far as it can, and so do their lanes.
#include <ucontext.h>

#include <numeric>

#include "machine.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int RESIDENT_CLUSTERS = 2, MOST_BLOCKS = 2 * RESIDENT_CLUSTERS, STACK_BYTES = 1 << 17, CLUSTER_BARRIER = 16;
constexpr int PATIENCE = 1000;  // rounds in which nothing happens, before that counts as a deadlock
Block blocks[MOST_BLOCKS];
alignas(64) char stacks[MOST_BLOCKS][MOST_THREADS][STACK_BYTES];
int coroutines[MOST_BLOCKS];

jmp_buf scheduler, failed;
void (*kernel)(const void*);
alignas(64) char params[4096];
const char* failure;
long openings;  // of barriers

void pause() { if (!_setjmp(own().place)) _longjmp(scheduler, 1); }
void resume(int thread) {
  threadIdx.x = thread, own().state = Thread::RUNNING;
  if (!_setjmp(scheduler)) _longjmp(own().place, 1);
}

// A coroutine lives as long as the process, and runs one thread after another.
void coroutine() {
  for (pause();; pause()) {
    kernel(params);
    if (!own().stores.empty() || !own().products.empty()) fail("a thread ended before its TMA stores or its products");
    own().state = Thread::DONE, block->alive--, events++;
  }
}
void start_coroutine(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[block - blocks][thread], 0, STACK_BYTES};
  makecontext(&context, coroutine, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void start_block(Block& started, int index) {
  block = &started, block->index = index, block->alive = blockDim.x;
  for (int& count = coroutines[block - blocks]; count < (int)blockDim.x; count++) start_coroutine(count);
  memset(block->shared, 0xff, shared_size);
  for (unsigned n = 0; n < blockDim.x; n++) {
    Thread& thread = block->threads[n];
    thread.state = Thread::RUNNING, thread.meetings = 0;
    thread.copies.clear(), thread.stores.clear(), thread.products.clear();
  }
  for (Warp& warp : block->warps) warp.multiplied = -1, warp.arrivals[0] = warp.arrivals[1] = 0, warp.groups.clear();
  for (Block::Barrier& barrier : block->barriers) barrier = {};
}

// Until all its lanes wait, or a barrier opens: the last to arrive must not always be the first to leave.
void run_warp(int warp) {
  const int flip = chance() % LANES;
  const long before = openings;
  for (bool first = true, ran = true; ran && openings == before; first = false) {
    ran = false;
    for (int lane = 0; lane < LANES; lane++) {
      const int thread = warp * LANES + (lane ^ flip), state = block->threads[thread].state;
      if (state == Thread::RUNNING || (first && state == Thread::POLLING)) resume(thread), ran = true;
    }
  }
}

void land_a_copy() {
  std::swap(in_flight[chance() % in_flight.size()], in_flight.back());
  in_flight.back()();
  in_flight.pop_back(), events++;
}

void run_blocks(int count) {
  const int warps = blockDim.x / LANES;
  std::vector<int> order(count * warps);
  std::iota(order.begin(), order.end(), 0);
  for (int idle = 0; std::any_of(blocks, blocks + count, [](const Block& each) { return each.alive; });) {
    const long before = events;
    std::shuffle(order.begin(), order.end(), chance);
    // Half of them sit a round out, so that some warps get far ahead of others.
    for (int n = 0; n < (count * warps + 1) / 2; n++) {
      block = blocks + order[n] / warps, blockIdx.x = block->index;
      run_warp(order[n] % warps);
    }
    if (events == before)
      for (size_t n = (in_flight.size() + 1) / 2; n > 0; n--) land_a_copy();
    idle = events == before ? idle + 1 : 0;
    if (idle > PATIENCE) fail("a deadlock");
  }
  while (!in_flight.empty()) land_a_copy();
}

void open(Block& of, int id) {
  for (unsigned n = 0; n < blockDim.x; n++)
    if (Thread& each = of.threads[n]; each.state == Thread::AT_BARRIER && each.barrier == id)
      each.state = Thread::RUNNING;
  of.barriers[id] = {0, false, of.barriers[id].vote}, openings++;
}

}  // namespace

char* shared() { return block->shared; }
uint32_t shared_address(const void* at) {
  return (const char*)at - block->shared + (block->index % cluster_size << RANK_SHIFT);
}

void fail(const char* why) {
  failure = why;
  _longjmp(failed, 1);
}

void poll() {
  own().state = Thread::POLLING;
  pause();
}

const uint32_t (*gather(const uint32_t* words, int count))[12] {
  Warp& warp = own_warp();
  const int turn = own().meetings++ % 2, lane = threadIdx.x % LANES;
  if (warp.arrivals[turn]++ && warp.counts[turn] != count) fail("a warp's lanes met at different instructions");
  warp.counts[turn] = count, own().state = Thread::IN_MEETING;
  std::copy_n(words, count, warp.words[turn][lane]);
  if (warp.arrivals[turn] == LANES) {
    for (int other = 0; other < LANES; other++) (&own() - lane)[other].state = Thread::RUNNING;
    warp.arrivals[turn] = 0, events++;
  }
  pause();
  return warp.words[turn];
}

bool barrier(int id, int expected, bool vote, bool waits) {
  gather(nullptr, 0);
  Block::Barrier& barrier = block->barriers[id];
  if (waits) own().state = Thread::AT_BARRIER, own().barrier = id;
  barrier.vote |= vote;
  if (++barrier.arrivals == expected) open(*block, id);
  pause();
  return barrier.result;
}

void cluster_barrier() {
  Block* first = block - block->index % cluster_size;
  own().state = Thread::AT_BARRIER, own().barrier = CLUSTER_BARRIER, events++;
  if (++first->barriers[CLUSTER_BARRIER].arrivals == int(cluster_size * blockDim.x))
    for (unsigned rank = 0; rank < cluster_size; rank++) open(first[rank], CLUSTER_BARRIER);
  pause();
}

// Gives what went wrong, or null.
extern "C" const char* launch(void (*entry)(const void*), const void* argument, unsigned argument_bytes, unsigned count,
                              unsigned threads, unsigned bytes, unsigned cluster) {
  memcpy(params, argument, argument_bytes);
  kernel = entry, gridDim.x = count, blockDim.x = threads;
  shared_size = bytes, cluster_size = cluster, bank_conflicts = 0;
  chance.seed(count), in_flight.clear();
  if (_setjmp(failed)) return std::fill_n(coroutines, MOST_BLOCKS, 0), failure;
  static std::vector<int> waiting;
  waiting.resize(count / cluster);
  std::iota(waiting.begin(), waiting.end(), 0);
  std::shuffle(waiting.begin(), waiting.end(), chance);
  while (!waiting.empty()) {
    int resident = 0;
    for (int n = 0; n < RESIDENT_CLUSTERS && !waiting.empty(); n++, waiting.pop_back())
      for (unsigned rank = 0; rank < cluster; rank++) start_block(blocks[resident++], waiting.back() * cluster + rank);
    run_blocks(resident);
  }
  return bank_conflicts ? "a conflict between banks of shared memory in ldmatrix" : nullptr;
}

}  // namespace emulator

unsigned __ballot_sync(unsigned, bool vote) {
  const uint32_t own = vote;
  const auto votes = emulator::gather(&own, 1);
  unsigned all = 0;
  for (int lane = 0; lane < 32; lane++) all |= votes[lane][0] << lane;
  return all;
}
