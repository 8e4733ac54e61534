// What a kernel sees of a GPU, on a CPU: CUDA's built-in names, and the emulator behind them.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(8) int2 { int x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct uint3 { unsigned x; };
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
enum Type { F16, BF16, E4M3, S8 };
inline int size_of(Type type) { return type < E4M3 ? 2 : 1; }
struct Box {
  const void* map;
  int at[4];
};
struct Product {
  Type type;
  int width;
  float* sums;
  uint64_t a;  // a descriptor, or 0
  uint32_t a_words[4];
  uint64_t b;
  bool keeps, transposes_a, transposes_b;
};

// threads.cpp
char* shared();
uint32_t shared_address(const void* at);
const uint32_t (*gather(const uint32_t* words, int count))[12];  // waits for the warp, and gives each lane's words
bool barrier(int id, int threads, bool vote = false, bool waits = true);
void cluster_barrier();
void poll();  // lets others run
void fail(const char* why);

// copies.cpp
void init_barrier(uint32_t barrier, int arrivals);
void arrive(uint32_t barrier, int bytes = 0);
bool has_passed(uint32_t barrier, int parity);
void copy(uint32_t to, const void* from, int bytes, int present);
void land_copies();
void arrive_after_copies(uint32_t barrier);
void store_in_cluster(uint32_t to, uint4 words, int bytes, uint32_t barrier);
void copy_in_cluster(uint32_t to, uint32_t from, int bytes, uint32_t barrier);
void load_box(uint32_t to, Box box, uint32_t barrier);
void store_box(Box box, uint32_t from);
void land_stores();

// products.cpp
void load_matrices(uint32_t* to, uint32_t row, bool transposed);
void store_matrices(uint32_t row, const uint32_t* from);
uint32_t transposed(uint32_t pair);
void multiply_add(float* d, const uint32_t* a, const uint32_t* b, const float* c, int depth, Type type);
void start_product(const Product& product);
void commit_products();
void await_products(int pending_groups);

template <class To, class From> To bits(From from) { return __builtin_bit_cast(To, from); }
inline uint16_t to_f16(float x) { return bits<uint16_t>((_Float16)x); }
inline uint16_t to_bf16(float x) {
  const uint32_t word = bits<uint32_t>(x);
  return x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}
inline float from_e4m3(uint8_t code) {
  const float size = (code & 0x7f) == 0x7f ? NAN : 256 * (float)bits<_Float16>(uint16_t((code & 0x7f) << 7));
  return code & 0x80 ? -size : size;
}
inline uint8_t to_e4m3(float x) {
  const float size = fminf(fabsf(x), 448);
  const int exponent = ilogbf(fmaxf(size, 0x1p-6f));
  return x != x ? 0x7f : (signbit(x) ? 0x80 : 0) | 8 * (exponent + 6) + (int)rintf(ldexpf(size, 3 - exponent));
}
inline float relu(float x) { return x < 0 ? 0 : x; }
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
template <class T> T* aligned(const void* at) {
  if ((uintptr_t)at % sizeof(T)) fail("a misaligned address");
  return (T*)at;
}
template <class T> T from_lane(T own, int lane) {
  uint32_t words[2];
  memcpy(words, &own, sizeof own);
  return *(const T*)gather(words, sizeof own / 4)[lane % 32];
}
}  // namespace emulator

template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return a != a || b < a ? b : a; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a != a || b > a ? b : a; }
template <class T> T __ldg(const T* at) { return *emulator::aligned<T>(at); }
template <class T> T __ldcg(const T* at) { return __ldg(at); }
template <class T> T __ldcs(const T* at) { return __ldg(at); }
inline uint32_t __cvta_generic_to_shared(const void* at) { return emulator::shared_address(at); }
inline float __int_as_float(int x) { return emulator::bits<float>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits<float>(x); }
inline int __float_as_int(float x) { return emulator::bits<int>(x); }
inline unsigned __float_as_uint(float x) { return emulator::bits<unsigned>(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned word = 0;
  for (int n = 0; n < 4; n++) word |= (((uint64_t)high << 32 | low) >> 8 * (choices >> 4 * n & 7) & 0xff) << 8 * n;
  return word;
}
inline long long clock64() { static long long cycles; return emulator::poll(), cycles += 1 << 12; }
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf

// One thread runs at a time, so these need no locks.
template <class T, class U> T atomicAdd(T* at, U term) { return (*at += term) - term; }
inline unsigned atomicExch(unsigned* at, unsigned value) { const unsigned old = *at; return *at = value, old; }
inline unsigned atomicInc(unsigned* at, unsigned most) { return atomicExch(at, *at >= most ? 0 : *at + 1); }

template <class T> T __shfl_sync(unsigned, T own, int lane) { return emulator::from_lane(own, lane); }
template <class T> T __shfl_xor_sync(unsigned, T own, int gap) { return emulator::from_lane(own, threadIdx.x ^ gap); }
template <class T> T __shfl_up_sync(unsigned, T own, unsigned gap) {
  return emulator::from_lane(own, threadIdx.x % 32 < gap ? threadIdx.x : threadIdx.x - gap);
}
unsigned __ballot_sync(unsigned, bool vote);
inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote) != 0; }
inline bool __all_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote) == lanes; }
template <class T> T __reduce_max_sync(unsigned lanes, T own) {
  for (int gap = 1; gap < 32; gap *= 2) own = max(own, __shfl_xor_sync(lanes, own, gap));
  return own;
}
inline void __syncthreads() { emulator::barrier(0, blockDim.x); }
inline void __syncwarp() { emulator::gather(nullptr, 0); }
inline bool __syncthreads_or(bool vote) { return emulator::barrier(0, blockDim.x, vote); }
