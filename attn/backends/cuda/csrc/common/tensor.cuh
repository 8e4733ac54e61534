// Where the rows of a tensor lie in global memory. params.py builds the host's side.
#pragma once
#include "common/ptx.cuh"

struct Head {
  int batch, group, index;
  DEV Head plus(int heads) const { return {batch, group, index + heads}; }
};

// A tensor [batch, row, group, head, column] with any strides, in bytes.
struct Strided {
  char* data;
  i64 batch_stride, row_stride, group_stride, head_stride;

  DEV i64 offset(Head head, int row) const {
    return head.batch * batch_stride + head.group * group_stride + head.index * head_stride + row * row_stride;
  }
  DEV char* at(Head head, int row) const { return data + offset(head, row); }
};

// A tensor [batch, group, head, row, column] that is read an element at a time.
struct Dense {
  Strided rows;
  i64 column_stride;

  DEV const char* at(Head head, int row, int column) const { return rows.at(head, row) + column * column_stride; }
};

// Division by a number that the host knows, as a multiplication.
struct Divisor {
  u32 value, magic, shift;
  DEV int quotient(int n) const { return (__umulhi(n, magic) + n) >> shift; }
  DEV int remainder(int n) const { return n - quotient(n) * value; }
};

struct Pages {
  const int* table;
  i64 stride;
  Divisor size;
  int count;

  DEV int id(int sequence, int column) const { return table[sequence * stride + size.quotient(column)]; }
  DEV bool exists(int id) const { return (u32)id < (u32)count; }

  // By a whole warp, for each lane that `wants` one. Sets `missing` if any of their ids names no page.
  DEV int holding(int sequence, int column, bool wants, bool& missing) const {
    const int found = wants ? id(sequence, column) : 0;
    missing = __any_sync(ALL_LANES, !exists(found));
    return missing ? 0 : found;
  }
};
