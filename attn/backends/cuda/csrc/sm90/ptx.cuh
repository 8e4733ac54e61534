// One thin wrapper for each of Hopper's own PTX instructions.
#pragma once
#include "common/ptx.cuh"

namespace ptx {

// Warps and kernels

// Programmatic dependent launch: waits for the kernels ahead of this one, and lets the next one start.
DEV void await_earlier_kernels() {
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
}

DEV bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}
template <int COUNT> DEV void set_registers() {
  constexpr int AT_LAUNCH = 65536 / THREADS / 8 * 8;
  if constexpr (COUNT > AT_LAUNCH) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Barriers in shared memory

DEV void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEV void barrier_arrive(bool active, u32 barrier) {
  asm volatile(IF_ACTIVE("mbarrier.arrive.shared::cta.b64 _, [%1];") ::"r"((int)active), "r"(barrier) : "memory");
}
DEV void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEV void barrier_expect(bool active, u32 barrier, u32 bytes) {
  asm volatile(IF_ACTIVE("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], %2;")
               ::"r"((int)active), "r"(barrier), "r"(bytes) : "memory");
}
DEV void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
               ::"r"(barrier), "r"(parity) : "memory");
}
DEV void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
// Makes this thread's writes to shared memory visible to TMA and to the tensor cores.
DEV void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Other blocks of a cluster

// Lets them use this block's barriers, once all have got here.
DEV void cluster_sync() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
               ::: "memory");
}
DEV u32 address_in_cluster(u32 own, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(own) : "r"(block));
  return own;
}
// In the block's scope: it only frees a buffer whose reads are done, and the cluster's would wait for all stores.
DEV void barrier_arrive_in_cluster(bool active, u32 barrier) {
  asm volatile(IF_ACTIVE("mbarrier.arrive.shared::cluster.b64 _, [%1];") ::"r"((int)active), "r"(barrier) : "memory");
}
// These count toward the bytes that `barrier` expects.
DEV void store_in_cluster(u32 to, int value, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               ::"r"(to), "r"(value), "r"(barrier) : "memory");
}
DEV void store_in_cluster(u32 to, float4 four, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(to), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w), "r"(barrier) : "memory");
}
DEV void copy_in_cluster(bool active, u32 to, u32 from, u32 bytes, u32 barrier) {
  asm volatile(IF_ACTIVE("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%1], [%2], %3, [%4];")
               ::"r"((int)active), "r"(to), "r"(from), "r"(bytes), "r"(barrier) : "memory");
}

// The tensor memory accelerator

struct alignas(64) TensorMap { char opaque[128]; };

// A copy of data that is used only `once` asks L2 to evict it first.
DEV u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}
#define BOX(map, at) "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
DEV void tma_load(const TensorMap& map, int4 at, u32 to, u32 barrier, bool once) {
  if (once)
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%5], [%0, {%1, %2, %3, %4}], [%6], %7;"
                 ::BOX(map, at), "r"(to), "r"(barrier), "l"(evict_first()) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%5], [%0, {%1, %2, %3, %4}], [%6];" ::BOX(map, at), "r"(to), "r"(barrier) : "memory");
}
DEV void tma_prefetch(const TensorMap& map, int4 at, bool once) {
  if (once)
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;"
                 ::BOX(map, at), "l"(evict_first()) : "memory");
  else asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::BOX(map, at) : "memory");
}
DEV void tma_store(const TensorMap& map, int4 at, u32 from, bool once) {
  if (once)
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint "
                 "[%0, {%1, %2, %3, %4}], [%5], %6;" ::BOX(map, at), "r"(from), "l"(evict_first()) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
                 ::BOX(map, at), "r"(from) : "memory");
}
#undef BOX
DEV void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
DEV void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
DEV void tma_wait_until_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Tensor cores. A warpgroup's products, whose operand lists depend on the width, are generated: see wgmma.py.

DEV void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEV void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Four 8 x 8 matrices, as `load_matrices` has them.
DEV void store_matrices(u32 row, const u32* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}

// Sums in global memory

DEV void add_to(float* sum, float a, float b, float c, float d) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sum), "f"(a), "f"(b), "f"(c), "f"(d));
}
// Drops a line of 128 bytes from L2 without writing it back. Its contents are then undefined.
DEV void discard(bool active, const void* line) {
  asm volatile(IF_ACTIVE("discard.global.L2 [%1], 128;") ::"r"((int)active), "l"(line) : "memory");
}

}  // namespace ptx
