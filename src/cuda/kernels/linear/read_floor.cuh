#pragma once

#include "cuda/kernels/linear/row_config.hpp"
#include "cuda/kernels/ptx/ptx.cuh"

// Reads memory and does nothing else: no multiplication of the same bytes can be quicker.
namespace bitkiln::cuda {

extern "C" __global__ void __launch_bounds__(kReadThreads)
    bitkiln_read(const __grid_constant__ ReadArguments call) {
  constexpr int kInFlight = 4;
  const i64 stride = i64{gridDim.x} * kReadThreads;
  const auto* pieces = static_cast<const uint4*>(call.bytes);
  u32 digest = 0;
  BITKILN_ROLLED
  for (i64 first = blockIdx.x * kReadThreads + threadIdx.x; first < call.count / 16;
       first += kInFlight * stride) {
    uint4 loaded[kInFlight] = {};
    BITKILN_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * stride < call.count / 16) loaded[i] = __ldcs(pieces + first + i * stride);
    }
    BITKILN_UNROLL
    for (const uint4& piece : loaded) digest ^= piece.x ^ piece.y ^ piece.z ^ piece.w;
  }
  // The compiler would drop loads whose result could never be stored.
  if (digest == 0x9E3779B9) *call.sink = digest;
}

}  // namespace bitkiln::cuda
