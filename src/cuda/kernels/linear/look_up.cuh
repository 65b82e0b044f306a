#pragma once

#include "cuda/kernels/ptx/ptx.cuh"
// clang-format off: the decoder needs the arithmetic of ptx.cuh.
#include "cuda/kernels/linear/expand_record.cuh"
// clang-format on

// Copies rows of a packed weight. A warp decodes a whole record, and keeps one of its rows. It is
// never launched before the previous kernel has ended.
namespace bitkiln::cuda {

extern "C" __global__ void __launch_bounds__(kExpandWarps* kLanes)
    bitkiln_look_up(const __grid_constant__ LookupArguments call) {
  let_next_kernel_start_if(call.overlaps);
  __shared__ ExpandedTile tiles[kExpandWarps];
  const int warp = threadIdx.x / kLanes;
  const int block = blockIdx.y * kExpandWarps + warp;
  if (block >= call.weight.blocks) return;
  const RowLookup<kRecord, kDenseType> lookup(call, blockIdx.x, block);
  lookup.decode(threadIdx.x % kLanes, tiles[warp]);
  __syncwarp();
  lookup.store(threadIdx.x % kLanes, tiles[warp]);
}

}  // namespace bitkiln::cuda
