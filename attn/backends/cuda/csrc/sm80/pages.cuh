// K and V in a paged cache. Each key is looked up by itself, a block ahead of its copy, so pages may have any size.
#pragma once
#include "sm80/copies.cuh"

struct alignas(8) Slot {
  int page, row;  // the page is -1 for a key that must not be read
};
template <int KEYS> struct Slots {
  Slot of_key[KEYS];
};

// Thread n takes key n of a block.
template <int KEYS> struct Lookup {
  int page;
  bool is_seen;  // the pages behind a window may have been freed

  DEV void read(const Pages& pages, const Sequence& of, Range seen, int first) {
    is_seen = threadIdx.x < KEYS && seen.holds(first + threadIdx.x);
    page = is_seen ? pages.id(of.index, of.keys.start + first + threadIdx.x) : -1;
  }
  DEV void write(Slots<KEYS>& to, const Pages& pages, Sequence& of, int first) const {
    const int row = pages.size.remainder(of.keys.start + first + threadIdx.x);
    if (is_seen && !pages.exists(page)) of.bad_tables = true;
    if (threadIdx.x < KEYS) to.of_key[threadIdx.x] = {pages.exists(page) ? page : -1, row};
  }
};

struct PagedRows {
  Rows in_first_page;
  i64 page_stride;
  const Slot* slots;

  DEV Piece piece(int row, int ahead, int column) const {
    const Slot slot = slots[row + ahead];
    return {in_first_page.piece(slot.row, 0, column).at + slot.page * page_stride, slot.page >= 0};
  }
};
