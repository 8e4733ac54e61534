// One function for each PTX instruction.
#pragma once
#include "device.h"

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
inline void max_NaN_f32(float& y, float a, float b) { y = a != a || a > b ? a : b; }
inline void setp_ne_b32(bool& p, Word a, Word b) { p = a != b; }
inline void cvt_f32_f16(float& y, uint16_t x) { y = bits<_Float16>(x); }
inline void cvt_rn_f16_f32(uint16_t& y, float x) { y = to_f16(x); }
inline void cvt_rn_f16x2_f32(Word& y, float high, float low) { y = to_f16(high) << 16 | to_f16(low); }
inline void cvt_rn_bf16x2_f32(Word& y, float high, float low) { y = to_bf16(high) << 16 | to_bf16(low); }
inline void cvt_rn_relu_f16x2_f32(Word& y, float high, float low) { cvt_rn_f16x2_f32(y, relu(high), relu(low)); }
inline void cvt_rn_relu_bf16x2_f32(Word& y, float high, float low) { cvt_rn_bf16x2_f32(y, relu(high), relu(low)); }
inline void cvt_rn_f16x2_e4m3x2(Word& y, uint16_t x) { cvt_rn_f16x2_f32(y, from_e4m3(x >> 8), from_e4m3(x)); }
inline void cvt_rn_satfinite_e4m3x2_f32(uint16_t& y, float high, float low) { y = to_e4m3(high) << 8 | to_e4m3(low); }
inline void setp_lt_u32(bool& p, Word a, Word b) { p = a < b; }
inline void selp_u32(Word& y, Word a, Word b, bool p) { y = p ? a : b; }
inline void lop3_b32(Word& y, Word a, Word b, Word c, int table) {
  y = 0;
  for (int n = 0; n < 8; n++) y |= table >> n & 1 ? (n & 4 ? a : ~a) & (n & 2 ? b : ~b) & (n & 1 ? c : ~c) : 0;
}
template <Type TYPE> void fma_x2(Word& y, Word a, Word b, Word c) {
  const auto half = [&](int shift) -> Word {
    const auto of = [&](Word pair) -> double {
      const uint16_t code = pair >> shift;
      return TYPE == BF16 ? bits<float>(Word(code) << 16) : (float)bits<_Float16>(code);
    };
    const double exact = of(a) * of(b) + of(c);
    return (TYPE == BF16 ? to_bf16(exact) : bits<uint16_t>((_Float16)exact)) << shift;
  };
  y = half(0) | half(16);
}
constexpr auto fma_rn_f16x2 = fma_x2<F16>, fma_rn_bf16x2 = fma_x2<BF16>;
inline void sub_rn_f16x2(Word& y, Word a, Word b) { fma_x2<F16>(y, b, 0xbc00bc00, a); }
inline void sub_rn_bf16x2(Word& y, Word a, Word b) { fma_x2<BF16>(y, b, 0xbf80bf80, a); }

// Hints, and orders among accesses that are all in order here.
constexpr auto nothing = [](auto...) {};
constexpr auto prefetch_global_L1 = nothing, prefetch_global_L2 = nothing, prefetch_tensormap = nothing;
constexpr auto cp_async_bulk_prefetch_tensor_4d_L2_global_L2__cache_hint = nothing;
constexpr auto cp_async_bulk_prefetch_tensor_4d_L2_global = nothing, cp_async_bulk_commit_group = nothing;
constexpr auto fence_sc_gpu = nothing, fence_proxy_async_shared__cta = nothing;
constexpr auto fence_mbarrier_init_release_cluster = nothing, barrier_cluster_arrive_relaxed = nothing;
constexpr auto griddepcontrol_launch_dependents = nothing, griddepcontrol_wait = nothing;
constexpr auto setmaxnreg_inc_sync_aligned_u32 = nothing, setmaxnreg_dec_sync_aligned_u32 = nothing;

inline void elect_sync(bool& p, Word) { __syncwarp(), p = threadIdx.x % 32 == 0; }
inline void bar_sync(int id, int threads) { barrier(id, threads); }
inline void bar_arrive(int id, int threads) { barrier(id, threads, false, false); }
constexpr auto barrier_cluster_wait = cluster_barrier;
inline void mapa_shared__cluster_u32(Word& y, Word own, int rank) { y = own % (1 << 24) | rank << 24; }
constexpr auto mbarrier_init_shared__cta_b64 = init_barrier;
constexpr auto mbarrier_arrive_expect_tx_shared__cta_b64 = arrive;
inline void mbarrier_arrive_shared__cta_b64(Word barrier) { arrive(barrier); }
constexpr auto mbarrier_arrive_shared__cluster_b64 = mbarrier_arrive_shared__cta_b64;
inline void mbarrier_try_wait_parity_shared__cta_b64(bool& p, Word barrier, int parity) {
  p = has_passed(barrier, parity);
}

constexpr auto cp_async_ca_shared_global = copy, cp_async_cg_shared_global_L2__128B = copy;
constexpr auto cp_async_wait_all = land_copies;
constexpr auto cp_async_mbarrier_arrive_noinc_shared__cta_b64 = arrive_after_copies;
constexpr auto cp_async_bulk_shared__cluster_shared__cta_mbarrier__complete_tx__bytes = copy_in_cluster;
inline void st_async_shared__cluster_mbarrier__complete_tx__bytes_b32(Word to, Word a, Word barrier) {
  store_in_cluster(to, {a}, 4, barrier);
}
inline void st_async_shared__cluster_mbarrier__complete_tx__bytes_v4_f32(Word to, float a, float b, float c, float d,
                                                                         Word barrier) {
  store_in_cluster(to, bits<uint4>(float4{a, b, c, d}), 16, barrier);
}
inline void cp_async_bulk_tensor_4d_shared__cluster_global_mbarrier__complete_tx__bytes(
    Word to, const void* map, int x, int y, int z, int w, Word barrier) {
  load_box(to, {map, {x, y, z, w}}, barrier);
}
inline void createpolicy_fractional_L2__evict_first_b64(unsigned long long& policy) { policy = 0; }
inline void cp_async_bulk_tensor_4d_shared__cluster_global_mbarrier__complete_tx__bytes_L2__cache_hint(
    Word to, const void* map, int x, int y, int z, int w, Word barrier, uint64_t) {
  load_box(to, {map, {x, y, z, w}}, barrier);
}
inline void cp_async_bulk_tensor_4d_global_shared__cta_bulk_group(
    const void* map, int x, int y, int z, int w, Word from) {
  store_box({map, {x, y, z, w}}, from);
}
inline void cp_async_bulk_tensor_4d_global_shared__cta_bulk_group_L2__cache_hint(
    const void* map, int x, int y, int z, int w, Word from, uint64_t) {
  store_box({map, {x, y, z, w}}, from);
}
inline void discard_global_L2(const void* line, int bytes) {
  if ((uint64_t)line % bytes) fail("a line to discard is not aligned");
  memset((void*)line, 0xff, bytes);
}
inline void cp_async_bulk_wait_group_read(int) { land_stores(); }

inline void ld_acquire_gpu_global_u32(Word& y, const Word* from) { y = *from; }
inline void ld_acquire_gpu_global_u64(unsigned long long& y, const unsigned long long* from) { poll(), y = *from; }
inline void st_release_gpu_global_u64(unsigned long long* to, uint64_t x) { *to = x; }
inline void red_release_gpu_global_max_u32(Word* to, Word x) { *to = max(*to, x); }
inline void red_global_add_v2_f32(float* to, float a, float b) { aligned<float2>(to)->x += a, to[1] += b; }
inline void red_global_add_v4_f32(float* to, float a, float b, float c, float d) {
  aligned<float4>(to)->x += a, to[1] += b, to[2] += c, to[3] += d;
}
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
inline void stmatrix_sync_aligned_m8n8_x4_shared_b16(Word row, Word a, Word b, Word c, Word d) {
  const Word words[4] = {a, b, c, d};
  store_matrices(row, words);
}
inline void movmatrix_sync_aligned_m8n8_trans_b16(Word& y, Word x) { y = transposed(x); }

template <Type TYPE, int DEPTH = 16>
void mma(float& d0, float& d1, float& d2, float& d3, Word a0, Word a1, Word a2, Word a3, Word b0, Word b1, float c0,
         float c1, float c2, float c3) {
  const Word a[4] = {a0, a1, a2, a3}, b[2] = {b0, b1};
  const float c[4] = {c0, c1, c2, c3};
  float d[4];
  multiply_add(d, a, b, c, DEPTH, TYPE);
  d0 = d[0], d1 = d[1], d2 = d[2], d3 = d[3];
}
template <Type TYPE>
void short_mma(float& d0, float& d1, float& d2, float& d3, Word a0, Word a1, Word b, float c0, float c1, float c2,
               float c3) {
  mma<TYPE, 8>(d0, d1, d2, d3, a0, a1, 0, 0, b, 0, c0, c1, c2, c3);
}
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = mma<F16>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = mma<BF16>;
constexpr auto mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32 = short_mma<F16>;
constexpr auto mma_sync_aligned_m16n8k8_row_col_f32_bf16_bf16_f32 = short_mma<BF16>;

// translate.py turns a product itself into a call of `start_product`.
constexpr auto wgmma_fence_sync_aligned = __syncwarp, wgmma_commit_group_sync_aligned = commit_products;
constexpr auto wgmma_wait_group_sync_aligned = await_products;
}  // namespace instructions
