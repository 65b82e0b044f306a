#pragma once

#include "cuda/kernels/ops/config.hpp"
#include "cuda/kernels/ptx/ptx.cuh"

namespace bitkiln::cuda {

extern "C" __global__ void __launch_bounds__(kAdvanceThreads)
    bitkiln_advance(const __grid_constant__ AdvanceArguments call) {
  follow_previous_kernel(call.overlaps);
  const int sequence = blockIdx.x * kAdvanceThreads + threadIdx.x;
  if (sequence < call.batch) call.sequences.lengths[sequence] += call.sequences.step_tokens;
}

}  // namespace bitkiln::cuda
