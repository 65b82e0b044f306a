#pragma once

#include "cuda/kernels/ptx/real_array.cuh"
#include "cuda/kernels/transforms/config.hpp"

// Adds up, in a fixed order, the sums that the thread blocks of a backward pass made.
namespace bitkiln::cuda {

extern "C" __global__ void __launch_bounds__(kSumThreads)
    bitkiln_sum_parts(const __grid_constant__ SumArguments call) {
  const i64 index = i64{blockIdx.x} * kSumThreads + threadIdx.x;
  if (index >= call.count) return;
  float sum = 0;
  _Pragma("unroll 8") for (int part = 0; part < call.parts; ++part) {
    sum += call.sums[part * call.part_stride + index];
  }
  if (call.type == Real::kF16) store_real<Real::kF16>(call.output, index, sum);
  if (call.type == Real::kBF16) store_real<Real::kBF16>(call.output, index, sum);
  if (call.type == Real::kF32) store_real<Real::kF32>(call.output, index, sum);
}

}  // namespace bitkiln::cuda
