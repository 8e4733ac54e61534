// Asynchronous copies, and the barriers in shared memory that they complete.
//
// A copy spoils its target at once and lands as late as it may: when it is awaited, or when every warp is waiting.
#include "machine.h"

namespace emulator {
namespace {

struct Mbarrier {
  int32_t bytes;
  uint16_t pending, arrivals : 15, phase : 1;

  void count(int arrived, int more_bytes) {
    if (arrived > pending || arrivals == 0x7fff) fail("a barrier with too many arrivals, or not initialised");
    pending -= arrived, bytes += more_bytes, events++;
    if (pending == 0 && bytes == 0) pending = arrivals, phase ^= 1;
  }
};
Mbarrier& mbarrier(uint32_t address, Block* from = block) { return *(Mbarrier*)in_shared(address, 8, 8, from); }

// As `Driver.cuTensorMapEncodeTiled` leaves it. Elements have 2 bytes.
struct TensorMap {
  uint64_t address, sizes[4], strides[3], columns, rows;

  // Calls `visit(offset, element)` for each element of a box, with null for one outside the tensor.
  template <class Visit> void for_each(const Box& box, uint32_t tile, Visit visit) const {
    for (uint32_t row = 0; row < rows; row++)
      for (uint32_t column = 0; column < columns; column++) {
        const uint64_t at[4] = {box.at[0] + (uint64_t)column, box.at[1] + (uint64_t)row, (uint64_t)box.at[2],
                                (uint64_t)box.at[3]};
        const bool inside = std::equal(at, at + 4, sizes, std::less());
        const uint64_t element = address + 2 * at[0] + at[1] * strides[0] + at[2] * strides[1] + at[3] * strides[2];
        visit(swizzled(tile + 2 * (row * columns + column), 2 * columns) - tile, inside ? (uint16_t*)element : nullptr);
      }
  }
  uint32_t bytes() const { return 2 * rows * columns; }
};

const TensorMap& map_of(const Box& box) {
  if ((uintptr_t)box.map % 64 || box.at[0] % 8) fail("a misaligned tensor map, or box");
  return *(const TensorMap*)box.map;
}

// `land(to)` fills the target.
template <class Land> void start_flight(uint32_t to, uint32_t bytes, int alignment, uint32_t barrier, Land land) {
  memset(in_shared(to, bytes, alignment), 0xff, bytes);
  in_flight.push_back([=, from = block] {
    land(in_shared(to, bytes, alignment, from));
    mbarrier(barrier, from).count(0, -bytes);
  });
}

void run_all(std::vector<std::function<void()>>& jobs) {
  for (const auto& job : jobs) job();
  jobs.clear();
}

}  // namespace

void init_barrier(uint32_t barrier, int arrivals) { mbarrier(barrier) = {0, (uint16_t)arrivals, (uint16_t)arrivals}; }
void arrive(uint32_t barrier, int bytes) { mbarrier(barrier).count(1, bytes); }
bool has_passed(uint32_t barrier, int parity) { return mbarrier(barrier).phase != parity; }

void copy(uint32_t to, const void* from, int bytes, int present) {
  if (present && (uintptr_t)from % bytes) fail("a copy from a misaligned address");
  char* target = (char*)memset(in_shared(to, bytes, bytes), 0xff, bytes);
  own().copies.push_back([=] { memcpy(memset(target, 0, bytes), from, present); });
}
void land_copies() { run_all(own().copies); }
void arrive_after_copies(uint32_t barrier) {
  in_flight.push_back([=, from = block, copies = std::move(own().copies)]() mutable {
    run_all(copies);
    mbarrier(barrier, from).count(1, 0);
  });
}

void store_in_cluster(uint32_t to, uint4 words, int bytes, uint32_t barrier) {
  start_flight(to, bytes, bytes, barrier, [=](char* target) { memcpy(target, &words, bytes); });
}
void copy_in_cluster(uint32_t to, uint32_t from, int bytes, uint32_t barrier) {
  start_flight(to, bytes, 16, barrier, [=, sender = block](char* target) {
    memcpy(target, in_shared(from, bytes, 16, sender), bytes);
  });
}

void load_box(uint32_t to, Box box, uint32_t barrier) {
  start_flight(to, map_of(box).bytes(), 128, barrier, [=](char* tile) {
    map_of(box).for_each(box, to, [&](int offset, uint16_t* from) { (uint16_t&)tile[offset] = from ? *from : 0; });
  });
}
void store_box(Box box, uint32_t from) {
  const char* tile = in_shared(from, map_of(box).bytes(), 128);
  own().stores.push_back([=] {
    map_of(box).for_each(box, from, [&](int offset, uint16_t* to) { if (to) *to = (uint16_t&)tile[offset]; });
  });
}
void land_stores() { run_all(own().stores); }

}  // namespace emulator
