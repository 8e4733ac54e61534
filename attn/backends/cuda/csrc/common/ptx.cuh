// One thin wrapper for each PTX instruction that is not particular to Hopper, with what stands in for it on cards that
// lack it. Shared memory goes by 32-bit address.
#pragma once
#include "config.cuh"

#define INF __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
constexpr int LANES = 32;
constexpr u32 ALL_LANES = ~0u;
constexpr bool TURING = CAPABILITY < 80;

// An array that a variant may leave empty.
template <class T, int N> struct Buffers {
  T items[N];
  DEV T& operator[](int i) { return items[i]; }
};
template <class T> struct Buffers<T, 0> {
  DEV T& operator[](int) { return *(T*)this; }
};

template <class T> DEV u32 address(const T& shared) { return (u32)__cvta_generic_to_shared(&shared); }
DEV int lane() { return threadIdx.x % LANES; }
// Tells the compiler that a value is the same in all lanes, so that it can live in a uniform register.
DEV int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
DEV int warp_index() { return uniform(threadIdx.x / LANES); }
DEV int cta_rank() { return blockIdx.x % CLUSTER_SIZE; }
DEV constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
// The sum over this lane and those below it.
DEV int running_total(int value) {
  UNROLL for (int gap = 1; gap < LANES; gap *= 2) {
    const int below = __shfl_up_sync(ALL_LANES, value, gap);
    if (lane() >= gap) value += below;
  }
  return value;
}
DEV int clamp(int value, int low, int high) { return min(max(value, low), high); }

// Predicates an instruction on operand 0. After a branch that lanes may take apart, ptxas can stop believing that
// a loop's counters are uniform; they and every wgmma descriptor then move into scarce ordinary registers.
#define IF_ACTIVE(instruction) "{.reg .pred p; setp.ne.b32 p, %0, 0; @p " instruction "}"

namespace ptx {

// Arithmetic

DEV float exp2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEV float log2(float x) { float y; asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEV float reciprocal(float x) { float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEV float sqrt(float x) { float y; asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEV float rsqrt(float x) { float y; asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEV float at_most(float x, float limit) {  // NaN stays
  if constexpr (TURING) return x > limit ? limit : x;
  else asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

DEV u16 to_float16(float x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }

// Two 16-bit floats in one register, the first in its low half.
template <Dtype TYPE = ELEMENT> DEV u32 pack(float low, float high) {
  u32 pair;
  if constexpr (TURING) pair = to_float16(low) | (u32)to_float16(high) << 16;
  else if constexpr (TYPE == BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEV u32 pack_positive(float low, float high) {  // negative values become 0
  u32 pair;
  if constexpr (TURING) pair = pack(low < 0.f ? 0.f : low, high < 0.f ? 0.f : high);
  else if constexpr (ELEMENT == BFLOAT16) asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <Dtype TYPE = ELEMENT> DEV float unpack(u32 pair, int half) {
  if constexpr (TYPE == BFLOAT16) return __uint_as_float(half ? pair & 0xffff0000 : pair << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)(half ? pair >> 16 : pair)));
  return value;
}

// A 16-bit or 32-bit float in global memory.
template <Dtype TYPE> DEV float element(const char* at) {
  if constexpr (TYPE == FLOAT32) return __ldg((const float*)at);
  else return unpack<TYPE>(__ldg((const u16*)at), 0);
}

// On both halves of a register.
template <Dtype TYPE> DEV u32 subtract(u32 a, u32 b) {
  if constexpr (TYPE == BFLOAT16) asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
template <Dtype TYPE> DEV u32 multiply_add(u32 a, u32 b, u32 c) {
  if constexpr (TYPE == BFLOAT16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
DEV u32 e4m3_to_float16(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
// a & b ^ c. Left to itself, the compiler takes an instruction for each constant.
DEV u32 and_xor(u32 a, u32 b, u32 c) { asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(b), "r"(c)); return a; }

// Warps

DEV void idle(int cycles) { for (const i64 start = clock64(); clock64() - start < cycles;) {} }
DEV void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEV void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// A thread's own asynchronous copies to shared memory

// Copies `present` bytes, and makes up the rest with zeros.
template <int BYTES> DEV void copy(u32 to, const void* from, int present = BYTES) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
               ::"r"(to), "l"(from), "n"(BYTES), "r"(present) : "memory");
}
DEV void copy_past_l1(u32 to, const void* from, int present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present) : "memory");
}
DEV void copy_16_bytes(uint4& to, const void* from) {
  if constexpr (TURING) to = __ldg((const uint4*)from);
  else copy<16>(address(to), from);
}
DEV void wait_for_copies() {
  if constexpr (!TURING) asm volatile("cp.async.wait_all;" ::: "memory");
}

// Tensor cores

// One warp's c += a b, for 16 x 16 by 16 x 8.
template <Dtype TYPE> DEV void warp_multiply_add(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(type) asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
                      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) \
                      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (TYPE == BFLOAT16) MMA("bf16");
  else MMA("f16");
#undef MMA
}
// The same for 16 x 8 by 8 x 8.
template <Dtype TYPE> DEV void warp_multiply_add(float* c, u32 a0, u32 a1, u32 b) {
#define MMA(type) asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 " \
                      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
                      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(b))
  if constexpr (TYPE == BFLOAT16) MMA("bf16");
  else MMA("f16");
#undef MMA
}
// Keeps the compiler from moving a use of the register across this point.
DEV void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEV void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

// Four 8 x 8 matrices between shared memory and a warp's registers

template <bool TRANSPOSE = false> DEV void load_matrices(u32* to, u32 row) {
#define LOAD_MATRICES(how) asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                                        : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory")
  if constexpr (TRANSPOSE) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
#undef LOAD_MATRICES
}

// One such matrix in registers.
DEV u32 transpose(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Global memory

DEV void store(bool active, void* to, const u32 (&words)[4]) {
  asm volatile(IF_ACTIVE("st.global.v4.b32 [%1], {%2, %3, %4, %5};")
               ::"r"((int)active), "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}
DEV void store(bool active, float* to, float a, float b) {
  asm volatile(IF_ACTIVE("st.global.v2.f32 [%1], {%2, %3};") ::"r"((int)active), "l"(to), "f"(a), "f"(b));
}
DEV void store(bool active, float* to, float a) {
  asm volatile(IF_ACTIVE("st.global.f32 [%1], %2;") ::"r"((int)active), "l"(to), "f"(a));
}
// ptxas would turn a predicate here into a branch, so idle lanes must add zero to a valid address.
DEV void add_to(float* sum, float a) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(a)); }
DEV void add_to(float* sum, float a, float b) {
  if constexpr (CAPABILITY == 90) asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(sum), "f"(a), "f"(b));
  else add_to(sum, a), add_to(sum + 1, b);
}
DEV void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }
DEV void prefetch_to_l1(const void* line) { asm volatile("prefetch.global.L1 [%0];" ::"l"(line)); }
DEV void store_release(u64* to, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}
// Of two threads that each store, fence and then load, at least one sees the other's store.
DEV void fence_sequential() { asm volatile("fence.sc.gpu;" ::: "memory"); }
DEV u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

}  // namespace ptx
