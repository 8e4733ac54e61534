// The tensor cores, and the moves of their fragments. A wgmma reads shared memory only when it is awaited.
#include "machine.h"

namespace emulator {
namespace {

int own_lane() { return threadIdx.x % LANES; }

float value_of(uint32_t code, Type type) {
  static const std::vector<float> float16s = [] {
    std::vector<float> all;
    for (int code = 0; code < 1 << 16; code++) all.push_back(bits<_Float16>((uint16_t)code));
    return all;
  }();
  if (type == E4M3) return from_e4m3(code);
  if (type == S8) return (int8_t)code;
  return type == BF16 ? bits<float>(code << 16) : float16s[code & 0xffff];
}

// Tensor cores truncate their sums.
float truncated_sum(float a, float b) {
  const double sum = (double)a + b;
  return isfinite(sum) ? bits<double>(bits<uint64_t>(sum) >> 29 << 29) : sum;
}

// Lane 4 g + t holds, of a left operand, rows g and g + 8 at the bytes from 4 t and from 16 + 4 t.
template <class Words> float in_registers(Words words_of, int row, int k, Type type) {
  const int byte = k * size_of(type);
  return value_of(words_of(4 * (row % 8) + byte % 16 / 4)[row / 8 + byte / 16 * 2] >> byte % 4 * 8, type);
}

// Of an operand that a descriptor names. `outer` is the index that is not summed over.
float described(uint64_t descriptor, int outer, int k, bool transposed, Type type) {
  const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3fff) << 4; };
  const uint32_t offset = transposed ? outer / 64 * field(16) + outer % 64 * 2 + k / 8 * field(32) + k % 8 * 128
                                     : outer / 8 * field(32) + outer % 8 * 128 + k * size_of(type);
  const uint32_t unswizzled = outer / 8 * field(32) + outer % 8 * 16 + k / 8 * field(16) + k % 8 * 2;
  const uint32_t address = descriptor >> 62 ? swizzled(field(0) + offset, 128) : field(0) + unswizzled;
  if (descriptor >> 63 || (transposed && !(descriptor >> 62)) || address >= shared_size)
    fail("a descriptor outside shared memory, or of another swizzle");
  uint16_t code;
  memcpy(&code, block->shared + address, 2);
  return value_of(code, type);
}

template <class Left, class Right> void multiply(int width, int depth, Left left, Right right) {
  auto& sums = own_warp().sums;
  for (auto& row : sums) std::fill_n(row, width, 0.f);
  for (int k = 0; k < depth; k++) {
    float rights[256];
    for (int n = 0; n < width; n++) rights[n] = right(n, k);
    for (int m = 0; m < 16; m++) {
      const float factor = left(m, k);
      for (int n = 0; n < width; n++) sums[m][n] += factor * rights[n];
    }
  }
}

// Element i of a lane's accumulator.
float product_for(int lane, int i) {
  return own_warp().sums[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2];
}

// For all the warp's lanes.
void run_product(Thread* lanes, size_t n) {
  const Product& it = lanes[0].products[n];
  const int first_row = threadIdx.x / LANES % 4 * 16;
  const auto left = [&](int m, int k) {
    if (it.a) return described(it.a, first_row + m, k, it.transposes_a, it.type);
    return in_registers([&](int lane) { return lanes[lane].products[n].a_words; }, m, k, it.type);
  };
  multiply(it.width, 32 / size_of(it.type), left,
           [&](int column, int k) { return described(it.b, column, k, it.transposes_b, it.type); });
  for (int lane = 0; lane < LANES; lane++) {
    const Product& own = lanes[lane].products[n];
    if (own.a != it.a || own.b != it.b || own.keeps != it.keeps) fail("a warp's lanes asked for different products");
    for (int i = 0; i < it.width / 2; i++) {
      float& sum = own.sums[i];
      if (it.type == S8) sum = bits<float>((it.keeps ? bits<int>(sum) : 0) + (int)product_for(lane, i));
      else sum = truncated_sum(it.keeps ? sum : 0, product_for(lane, i));
    }
  }
}

// True for the first lane that asks after each meeting.
bool is_first() { return std::exchange(own_warp().multiplied, own().meetings) != own().meetings; }

}  // namespace

// Lane 8 m + r gives the address of row r of matrix m. Lane l gets word l % 4 of row l / 4 of each.
void load_matrices(uint32_t* to, uint32_t row, bool transposed) {
  uint32_t own_row[5] = {0, 0, 0, 0, row};
  memcpy(own_row, in_shared(row, 16, 16), 16);
  const auto rows = gather(own_row, 5);
  const int lane = own_lane(), r = lane / 4, c = lane % 4 * 2;
  for (int m = 0; m < 4; m++) {
    const auto at = [&](int r, int c) { return rows[8 * m + r][c / 2] >> c % 2 * 16 & 0xffff; };
    to[m] = transposed ? at(c, r) | at(c + 1, r) << 16 : at(r, c) | at(r, c + 1) << 16;
  }
  for (int other = lane / 8 * 8; other < lane; other++) bank_conflicts += rows[other][4] % 128 == row % 128;
}

void store_matrices(uint32_t row, const uint32_t* from) {
  const auto words = gather(from, 4);
  for (int w = 0; w < 4; w++) ((uint32_t*)in_shared(row, 16, 16))[w] = words[own_lane() % 8 * 4 + w][own_lane() / 8];
}

uint32_t transposed(uint32_t pair) {
  const auto words = gather(&pair, 1);
  const int r = own_lane() / 4, c = own_lane() % 4 * 2;
  const auto at = [&](int r, int c) { return words[4 * r + c / 2][0] >> c % 2 * 16 & 0xffff; };
  return at(c, r) | at(c + 1, r) << 16;
}

// Lane 4 g + t holds, of b, column g at the rows that it holds columns of a.
void multiply_add(float* d, const uint32_t* a, const uint32_t* b, const float* c, int depth, Type type) {
  const uint32_t own_words[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const auto words = gather(own_words, 6);
  if (is_first())
    multiply(8, depth, [&](int m, int k) { return in_registers([&](int lane) { return words[lane]; }, m, k, type); },
             [&](int n, int k) { return value_of(words[4 * n + k % 8 / 2][4 + k / 8] >> k % 2 * 16, type); });
  for (int i = 0; i < 4; i++) d[i] = truncated_sum(c[i], product_for(own_lane(), i));
}

void start_product(const Product& product) { own().products.push_back(product); }

void commit_products() {
  gather(nullptr, 0);
  if (is_first()) own_warp().groups.push_back(own().products.size());
}

void await_products(int pending_groups) {
  gather(nullptr, 0);
  auto& groups = own_warp().groups;
  if (!is_first() || (int)groups.size() <= pending_groups) return;
  Thread* lanes = &own() - own_lane();
  const size_t count = groups[groups.size() - pending_groups - 1];
  for (size_t n = 0; n < count; n++) run_product(lanes, n);
  for (int lane = 0; lane < LANES; lane++) {
    auto& products = lanes[lane].products;
    products.erase(products.begin(), products.begin() + count);
  }
  groups.erase(groups.begin(), groups.end() - pending_groups);
  for (size_t& end : groups) end -= count;
}

}  // namespace emulator
