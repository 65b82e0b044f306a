#pragma once

#include "cuda/kernels/ptx/pairs.cuh"
// clang-format off: the decoder needs the arithmetic of pairs.cuh.
#include "cuda/kernels/linear/expand_record.cuh"
// clang-format on

// Makes packed weights dense, a record to each warp.
namespace bitkiln::cuda {

extern "C" __global__ void __launch_bounds__(kExpandWarps* kLanes)
    bitkiln_expand(const __grid_constant__ ExpandArguments call) {
  __shared__ ExpandedTile tiles[kExpandWarps];
  const int warp = threadIdx.x / kLanes;
  const int record = blockIdx.x * kExpandWarps + warp;
  if (record >= call.strips * call.blocks) return;
  const RecordExpansion<kRecord, kDenseType> expansion(call, blockIdx.y, record);
  expansion.decode(threadIdx.x % kLanes, tiles[warp]);
  __syncwarp();
  expansion.store(threadIdx.x % kLanes, tiles[warp]);
}

}  // namespace bitkiln::cuda
