#pragma once

#include "cuda/kernels/ptx/ptx.cuh"
#include "cuda/kernels/ptx/real_array.cuh"
// clang-format off: these need the macros and the arithmetic of pairs.cuh.
#include "cuda/kernels/codes/decode.cuh"
#include "gptqmodel/kernels/foreign_jobs.hpp"
#include "gptqmodel/kernels/trellis_search.hpp"
// clang-format on

// Runs each task of a job in a thread block. The generated source defines kRecord, kOrder and
// BITKILN_JOB.
namespace bitkiln::cuda {

struct BlockTeam {
  template <class Body>
  BITKILN_INLINE void for_each(int count, const Body& body) const {
    BITKILN_ROLLED
    for (int i = threadIdx.x; i < count; i += blockDim.x) body(i);
  }

  BITKILN_INLINE void sync() const { __syncthreads(); }

  BITKILN_INLINE void* near_memory() const {
    extern __shared__ __align__(16) char shared_memory[];
    return shared_memory;
  }

  BITKILN_INLINE void raise(u32* peak, u32 value) const { atomicMax(peak, value); }
  BITKILN_INLINE u32 bits_of(float value) const { return __float_as_uint(value); }
  BITKILN_INLINE float from_bits(u32 bits) const { return float_from_bits(bits); }

  BITKILN_INLINE float load(const void* array, Real type, i64 index) const {
    return load_real(array, type, index);
  }

  BITKILN_INLINE void store(void* array, Real type, i64 index, float value) const {
    if (type == Real::kF16) store_real<Real::kF16>(array, index, value);
    if (type == Real::kBF16) store_real<Real::kBF16>(array, index, value);
    if (type == Real::kF32) store_real<Real::kF32>(array, index, value);
  }

  BITKILN_INLINE float trellis_value(u32 state) const {
    return float_of_half<Real::kF16>(TrellisCodes<kRecord>::values(state, state), 0);
  }
};

// Nothing foreign may be read before the previous kernel ends, but L2 may fetch it.
BITKILN_INLINE void look_ahead(const Lookahead& ahead) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x != 0 || blockIdx.x >= ahead.blocks) return;
  prefetch_bulk(ahead.start + blockIdx.x % ahead.parts * ahead.part_pitch +
                    blockIdx.x / ahead.parts * ahead.block_bytes,
                ahead.block_bytes, cache_policy(true));
#endif
}

extern "C" __global__ void __launch_bounds__(BITKILN_JOB::kMostThreads,
                                             pieces(512, BITKILN_JOB::kMostThreads))
    bitkiln_job(const __grid_constant__ JobArguments<BITKILN_JOB> call) {
  look_ahead(call.scales);
  look_ahead(call.codes);
  follow_previous_kernel(call.overlaps);
  constexpr ForeignFormat kFormat{CodeOrder(kOrder), kRecord};
  call.job.run(kFormat, BlockTeam{}, blockIdx.x);
}

}  // namespace bitkiln::cuda
