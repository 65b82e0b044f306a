#pragma once

#include "cuda/kernels/ptx/pairs.cuh"

// One function per PTX instruction. Shared memory is addressed by 32-bit offsets.
namespace bitkiln::cuda {

constexpr u32 kAllLanes = ~0U;

BITKILN_INLINE int lane_index() { return threadIdx.x % kLanes; }

// Tells ptxas that all lanes have this value, so that it goes in a uniform register and stays
// there.
BITKILN_INLINE u32 uniform(u32 value) { return __shfl_sync(kAllLanes, value, 0); }

BITKILN_INLINE int warp_index() { return uniform(threadIdx.x / kLanes); }

// Hides how `value` was made, or ptxas recomputes it in every pass of a loop to save a register.
BITKILN_INLINE u32 computed_once(u32 value) { return __shfl_sync(kAllLanes, value, lane_index()); }

BITKILN_INLINE char* computed_once(char* pointer) {
  return reinterpret_cast<char*>(
      __shfl_sync(kAllLanes, reinterpret_cast<u64>(pointer), lane_index()));
}

// The opposite: it is computed each time, or the compiler would keep a 64-bit product in registers.
BITKILN_INLINE const char* offset_by_pieces(const char* start, u32 pieces) {
  asm("mad.wide.u32 %0, %1, 16, %0;" : "+l"(start) : "r"(pieces));
  return start;
}

// Over each kWidth neighbouring lanes, which all get the same bits.
template <int kWidth = kLanes>
BITKILN_INLINE float warp_sum(float value) {
  BITKILN_UNROLL
  for (int distance = 1; distance < kWidth; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

BITKILN_INLINE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

BITKILN_INLINE void arrive_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

BITKILN_INLINE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

BITKILN_INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Reads 16 bytes that are not needed again, so that L2 drops them first.
BITKILN_INLINE void load_once(u32* words, const void* address) {
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address));
}

// Reads kBytes, a power of two, into the first words of `words`.
template <int kBytes>
BITKILN_INLINE void load_shared(u32* words, u32 address) {
  if constexpr (kBytes == 1) {
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(words[0]) : "r"(address) : "memory");
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(words[0]) : "r"(address) : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(words[0]) : "r"(address) : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(address)
                 : "memory");
  } else if constexpr (kBytes >= 16) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
    load_shared<kBytes - 16>(words + 4, address + 16);
  }
}

BITKILN_INLINE void store_shared(u32 address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

BITKILN_INLINE void store_shared_four_times(u32 address, u32 word) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %1, %1, %1};" ::"r"(address), "r"(word) : "memory");
}

// These five are predicated by hand: the compiler would branch round each, and wait for each.
BITKILN_INLINE void load_fragment_if(bool wanted, float* sums, u32 address) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];}"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(address), "r"(u32{wanted})
               : "memory");
}

BITKILN_INLINE void store_fragment_if(bool wanted, u32 address, const float* sums) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.shared.v4.f32 [%0], {%1, %2, %3, %4};}" ::"r"(
          address),
      "f"(sums[0]), "f"(sums[1]), "f"(sums[2]), "f"(sums[3]), "r"(u32{wanted})
      : "memory");
}

BITKILN_INLINE void store_piece_if(bool wanted, void* address, const u32 (&words)[4]) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4};}" ::"l"(
          address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(u32{wanted}));
}

BITKILN_INLINE void store_pairs_if(bool wanted, void* address, u32 first, u32 second) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2};}" ::"l"(address),
      "r"(first), "r"(second), "r"(u32{wanted}));
}

BITKILN_INLINE void store_pair_if(bool wanted, void* address, u32 pair) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1;}" ::"l"(address),
               "r"(pair), "r"(u32{wanted}));
}

BITKILN_INLINE void load_matrices(u32 (&matrices)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row_address)
               : "memory");
}

BITKILN_INLINE void load_matrices_transposed(u32 (&matrices)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row_address)
               : "memory");
}

BITKILN_INLINE u32 transposed(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

#define BITKILN_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(x[0]), "r"(x[1]))

template <Real kType>
BITKILN_INLINE void warp_mma(float* sums, const u32 (&weights)[4], const u32* x) {
  if constexpr (kType == Real::kF16) {
    BITKILN_MMA("f16");
  } else {
    BITKILN_MMA("bf16");
  }
}

#define BITKILN_BYTE_MMA(types, sum)                           \
  asm("mma.sync.aligned.m16n8k32.row.col." types               \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"         \
      " {%0, %1, %2, %3};"                                     \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3]) \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(x[0]), "r"(x[1]))

// x is int8 for integer weights, and otherwise e4m3.
template <Element kWeights, class Sum>
BITKILN_INLINE void warp_byte_mma(Sum* sums, const u32 (&weights)[4], const u32* x) {
  if constexpr (is_integer(kWeights)) {
    BITKILN_BYTE_MMA("s32.s8.s8.s32", "+r");
  } else if constexpr (kWeights == Element::kE4M3) {
    BITKILN_BYTE_MMA("f32.e4m3.e4m3.f32", "+f");
  } else {
    BITKILN_BYTE_MMA("f32.e5m2.e4m3.f32", "+f");
  }
}

// Rounds to the nearest, and saturates. The first value goes in the lowest byte.
template <bool kIntegers>
BITKILN_INLINE u32 rounded_bytes(float a, float b, float c, float d) {
  u32 bytes;
  if constexpr (kIntegers) {
    asm("{.reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0;"
        " cvt.pack.sat.s8.s32.b32 %0, %2, %1, high;}"
        : "=r"(bytes)
        : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)),
          "r"(__float2int_rn(d)));
  } else {
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
        : "=r"(bytes)
        : "f"(a), "f"(b), "f"(c), "f"(d));
  }
  return bytes;
}

BITKILN_INLINE void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

BITKILN_INLINE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

#define BITKILN_AWAIT(instruction)                                                     \
  asm volatile("{.reg .pred done; again: mbarrier." instruction                        \
               ".parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(barrier), \
               "r"(parity)                                                             \
               : "memory")

template <bool kHopper>
BITKILN_INLINE void await_phase(u32 barrier, u32 parity) {
  if constexpr (kHopper) {
    BITKILN_AWAIT("try_wait");
  } else {
    BITKILN_AWAIT("test_wait");
  }
}

// Copies 16 bytes, or writes zeros without reading if `present` is false.
BITKILN_INLINE void copy_async(u32 destination, const void* source, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
}

BITKILN_INLINE void copy_async_if(bool wanted, u32 destination, const void* source, bool present) {
  asm volatile(
      "{.reg .pred p, absent; setp.ne.u32 p, %3, 0; setp.eq.u32 absent, %2, 0;"
      " @p cp.async.cg.shared.global [%0], [%1], 16, absent;}" ::"r"(destination),
      "l"(source), "r"(u32{present}), "r"(u32{wanted})
      : "memory");
}

BITKILN_INLINE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

BITKILN_INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Hopper only, from here on.

BITKILN_INLINE void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

BITKILN_INLINE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The next three may be compiled for any GPU.
BITKILN_INLINE void let_next_kernel_start_if(bool overlaps) {
#if __CUDA_ARCH__ >= 900
  if (overlaps) let_next_kernel_start();
#endif
}

BITKILN_INLINE void await_previous_kernel_if_any() {
#if __CUDA_ARCH__ >= 900
  await_previous_kernel();
#endif
}

// For a kernel with little to do beforehand.
BITKILN_INLINE void follow_previous_kernel(bool overlaps) {
  let_next_kernel_start_if(overlaps);
  await_previous_kernel_if_any();
}

BITKILN_INLINE bool elect_one_lane() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

BITKILN_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

BITKILN_INLINE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

BITKILN_INLINE u64 cache_policy(bool read_once) {
  u64 policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// TMA's name for this thread block's shared memory. With the cluster's, sm_120 calls a subroutine;
// the other name needs NVRTC 12.8, as Blackwell does.
#if __CUDA_ARCH__ >= 1000
#define BITKILN_OWN_SHARED "shared::cta"
#else
#define BITKILN_OWN_SHARED "shared::cluster"
#endif

BITKILN_INLINE void copy_bulk(u32 destination, const void* source, u32 bytes, u32 barrier,
                              u64 policy) {
  asm volatile("cp.async.bulk." BITKILN_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(destination),
               "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
               : "memory");
}

// To the same place, and the same barrier, in both thread blocks of a pair.
BITKILN_INLINE void multicast_bulk(u32 destination, const void* source, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], 3;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

BITKILN_INLINE void multicast_box(u32 destination, const TensorMap& map, int row, int chunk,
                                  u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], 3;" ::"r"(destination),
      "l"(&map), "r"(0), "r"(row), "r"(chunk), "r"(barrier)
      : "memory");
}

BITKILN_INLINE void prefetch_bulk(const void* source, u32 bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source),
               "r"(bytes), "l"(policy)
               : "memory");
}

BITKILN_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

BITKILN_INLINE void copy_box(u32 destination, const TensorMap& map, int row, int chunk,
                             u32 barrier) {
  asm volatile("cp.async.bulk.tensor.3d." BITKILN_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(destination),
               "l"(&map), "r"(0), "r"(row), "r"(chunk), "r"(barrier)
               : "memory");
}

BITKILN_INLINE void copy_box(u32 destination, const TensorMap& map, int row, int chunk, u32 barrier,
                             u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d." BITKILN_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
               "l"(&map), "r"(0), "r"(row), "r"(chunk), "r"(barrier), "l"(policy)
               : "memory");
}

BITKILN_INLINE void store_matrices_transposed(u32 row_address, const u32 (&matrices)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
      : "memory");
}

BITKILN_INLINE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

BITKILN_INLINE void store_box(const TensorMap& map, int column, int row, u32 source) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(source)
      : "memory");
}

// Until this thread's stores have read their source.
BITKILN_INLINE void await_box_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

BITKILN_INLINE void arrive_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
BITKILN_INLINE void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

BITKILN_INLINE u32 address_in_rank(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

BITKILN_INLINE void arrive_in_cluster_if(bool wanted, u32 barrier) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
          barrier),
      "r"(u32{wanted})
      : "memory");
}

BITKILN_INLINE void send_fragment(u32 address, const float* sums, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),
      "f"(sums[0]), "f"(sums[1]), "f"(sums[2]), "f"(sums[3]), "r"(barrier)
      : "memory");
}

template <int kRegisters>
BITKILN_INLINE void lend_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
BITKILN_INLINE void borrow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// wgmma's description of swizzled lines in shared memory, with 1024 bytes to each 8 rows.
BITKILN_INLINE u64 describe_lines(u32 address) {
  return u64{address >> 4 & 0x3FFF} | u64{1} << 16 | u64{1024 >> 4} << 32 | u64{1} << 62;
}

// A sum that is known not to carry into the high word.
BITKILN_INLINE u64 add_to_low_word(u64 value, u32 addend) {
  asm("mov.b64 %0, {%1, %2};" : "=l"(value) : "r"(u32(value) + addend), "r"(u32(value >> 32)));
  return value;
}

BITKILN_INLINE void begin_wgmma_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

BITKILN_INLINE void commit_wgmma_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
BITKILN_INLINE void await_wgmma_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving a register's use across the asynchronous instructions around it.
BITKILN_INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
BITKILN_INLINE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
BITKILN_INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

}  // namespace bitkiln::cuda
