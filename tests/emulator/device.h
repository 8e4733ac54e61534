// What a kernel sees of a GPU, on a CPU: CUDA's built-in names, and one function for each PTX instruction.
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
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct Index { unsigned x; };
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
extern char* const shared;
// Waits for the warp, and gives the words that each lane brought.
const uint32_t (*gather(const uint32_t* words, int count))[12];
bool barrier(int id, int threads, bool vote);
void copy(uint32_t to, const void* from, int bytes, int present);
void land_copies();
void load_matrices(uint32_t* to, uint32_t row, bool transposed);
void multiply_add(float* d, const uint32_t* a, const uint32_t* b, const float* c, int depth, bool is_bfloat16);
void fail(const char* why);

template <class To, class From> To bits(From from) { return __builtin_bit_cast(To, from); }
inline uint16_t to_f16(float x) { return bits<uint16_t>((_Float16)x); }
inline uint16_t to_bf16(float x) {
  const uint32_t word = bits<uint32_t>(x);
  return x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}
inline float relu(float x) { return x < 0 ? 0 : x; }
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
template <class T> T* aligned(const void* at) {
  if ((uintptr_t)at % sizeof(T)) fail("a misaligned address");
  return (T*)at;
}
template <class T> T from_lane(T own, int lane) {
  const uint32_t word = bits<uint32_t>(own);
  return bits<T>(gather(&word, 1)[lane % 32][0]);
}
}  // namespace emulator

template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return a != a || b < a ? b : a; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a != a || b > a ? b : a; }
template <class T> T __ldg(const T* at) { return *emulator::aligned<T>(at); }
template <class T> T __ldcg(const T* at) { return __ldg(at); }
inline uint32_t __cvta_generic_to_shared(const void* at) { return (const char*)at - emulator::shared; }
inline float __int_as_float(int x) { return emulator::bits<float>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits<float>(x); }
inline int __float_as_int(float x) { return emulator::bits<int>(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline long long clock64() { return emulator::fail("a clock"), 0; }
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
inline void __syncwarp() { emulator::gather(nullptr, 0); }
inline bool __syncthreads_or(bool vote) { return emulator::barrier(0, blockDim.x, vote); }

// Named for their opcodes, with their operands in PTX's order.
namespace instructions {
using namespace emulator;
using Word = uint32_t;

inline void ex2_approx_ftz_f32(float& y, float x) { y = flushed(exp2f(x)); }
inline void lg2_approx_ftz_f32(float& y, float x) { y = log2f(flushed(x)); }
inline void rcp_approx_ftz_f32(float& y, float x) { y = flushed(1 / flushed(x)); }
inline void sqrt_approx_ftz_f32(float& y, float x) { y = sqrtf(flushed(x)); }
inline void rsqrt_approx_ftz_f32(float& y, float x) { y = rsqrtf(flushed(x)); }
inline void min_NaN_f32(float& y, float a, float b) { y = a != a || a < b ? a : b; }
inline void setp_ne_b32(bool& p, Word a, Word b) { p = a != b; }
inline void cvt_f32_f16(float& y, uint16_t x) { y = bits<_Float16>(x); }
inline void cvt_rn_f16_f32(uint16_t& y, float x) { y = to_f16(x); }
inline void cvt_rn_f16x2_f32(Word& y, float high, float low) { y = to_f16(high) << 16 | to_f16(low); }
inline void cvt_rn_bf16x2_f32(Word& y, float high, float low) { y = to_bf16(high) << 16 | to_bf16(low); }
inline void cvt_rn_relu_f16x2_f32(Word& y, float high, float low) { cvt_rn_f16x2_f32(y, relu(high), relu(low)); }
inline void cvt_rn_relu_bf16x2_f32(Word& y, float high, float low) { cvt_rn_bf16x2_f32(y, relu(high), relu(low)); }

inline void bar_sync(int id, int threads) { barrier(id, threads, false); }
inline void cp_async_ca_shared_global(Word to, const void* from, int bytes, int present) {
  copy(to, from, bytes, present);
}
constexpr auto cp_async_cg_shared_global_L2__128B = cp_async_ca_shared_global;
inline void cp_async_wait_all() { land_copies(); }
inline void st_global_f32(void* to, float a) { *aligned<float>(to) = a; }
inline void st_global_v2_f32(void* to, float a, float b) { *aligned<uint2>(to) = {bits<Word>(a), bits<Word>(b)}; }
inline void st_global_v4_b32(void* to, Word a, Word b, Word c, Word d) { *aligned<uint4>(to) = {a, b, c, d}; }
inline void red_global_add_f32(void* to, float a) { *aligned<float>(to) += a; }

template <bool TRANSPOSED> void ldmatrix(Word& a, Word& b, Word& c, Word& d, Word row) {
  Word words[4];
  load_matrices(words, row, TRANSPOSED);
  a = words[0], b = words[1], c = words[2], d = words[3];
}
constexpr auto ldmatrix_sync_aligned_m8n8_x4_shared_b16 = ldmatrix<false>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 = ldmatrix<true>;

template <bool IS_BFLOAT16, int DEPTH = 16>
void mma(float& d0, float& d1, float& d2, float& d3, Word a0, Word a1, Word a2, Word a3, Word b0, Word b1, float c0,
         float c1, float c2, float c3) {
  const Word a[4] = {a0, a1, a2, a3}, b[2] = {b0, b1};
  const float c[4] = {c0, c1, c2, c3};
  float d[4];
  multiply_add(d, a, b, c, DEPTH, IS_BFLOAT16);
  d0 = d[0], d1 = d[1], d2 = d[2], d3 = d[3];
}
template <bool IS_BFLOAT16>
void short_mma(float& d0, float& d1, float& d2, float& d3, Word a0, Word a1, Word b, float c0, float c1, float c2,
               float c3) {
  mma<IS_BFLOAT16, 8>(d0, d1, d2, d3, a0, a1, 0, 0, b, 0, c0, c1, c2, c3);
}
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = mma<false>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = mma<true>;
constexpr auto mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32 = short_mma<false>;
constexpr auto mma_sync_aligned_m16n8k8_row_col_f32_bf16_bf16_f32 = short_mma<true>;
}  // namespace instructions
