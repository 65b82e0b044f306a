#pragma once

#include "backend/column_block.hpp"
#include "cuda/kernels/ptx/pairs.cuh"

// A warp solves one row of a ColumnBlock in its registers. Lane l has columns l, l + 32, and so on.
namespace bitkiln::cuda {

extern "C" __global__ void bitkiln_solve_columns(const __grid_constant__ ColumnBlock block) {
  constexpr int kParts = kMostBlockColumns / kLanes;
  const int lane = threadIdx.x % kLanes;
  const int row = blockIdx.x * (blockDim.x / kLanes) + threadIdx.x / kLanes;
  if (row >= block.rows) return;
  float values[kParts];
  BITKILN_UNROLL
  for (int part = 0; part < kParts; ++part) {
    const int column = part * kLanes + lane;
    values[part] = column < block.columns ? block.work.at(row, column) : 0;
  }
  BITKILN_UNROLL
  for (int part = 0; part < kParts; ++part) {
    const int own = part * kLanes + lane;
    const BlockEntry entry = own < block.columns ? BlockEntry(block, row, own) : BlockEntry();
    const int end = min(block.columns, (part + 1) * kLanes);
    BITKILN_ROLLED
    for (int pivot = part * kLanes; pivot < end; ++pivot) {
      const float error = __shfl_sync(~0U, entry.error(values[part]), pivot % kLanes);
      BITKILN_UNROLL
      for (int later = part; later < kParts; ++later) {
        const int column = later * kLanes + lane;
        if (column > pivot && column < block.columns) {
          values[later] -= unfused_product(error, block.factor.at(pivot, column));
        }
      }
    }
    if (own < block.columns) entry.finish(block, row, own, values[part]);
  }
}

}  // namespace bitkiln::cuda
