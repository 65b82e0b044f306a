#pragma once

#include "cuda/kernels/linear/row_context.cuh"

// Puts rows of x in the order of the slots, padded and aligned, without touching their bits.
namespace bitkiln::cuda {

struct Sources {
  int of[kGatherRun];
};

BITKILN_INLINE Sources sources_at(const GatherArguments& call, const int* table, int slot) {
  if (table == nullptr || slot >= call.slots) {
    return {{slot, slot + 1, slot + 2, slot + 3, slot + 4, slot + 5, slot + 6, slot + 7}};
  }
  const int4 low = __ldg(reinterpret_cast<const int4*>(table + slot));
  const int4 high = __ldg(reinterpret_cast<const int4*>(table + slot + 4));
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

BITKILN_INLINE void gather_rows(const GatherArguments& call, const unsigned short* x, i64 stride,
                                int first_row, int rows, int slot, const int* table,
                                Sources sources) {
  const int end = min(call.slots, (static_cast<int>(blockIdx.x) + 1) * call.block_slots);
  BITKILN_ROLLED
  for (; slot < end; slot += kGatherThreads * kGatherRun) {
    const int next_slot = slot + kGatherThreads * kGatherRun;
    const Sources next = sources_at(call, next_slot < end ? table : nullptr, next_slot);
    BITKILN_ROLLED
    for (int row = 0; row < rows; ++row) {
      auto* out = reinterpret_cast<uint4*>(call.out + i64{first_row + row} * call.slots + slot);
      if (table == nullptr && call.aligned && slot < call.columns) {
        *out = *reinterpret_cast<const uint4*>(x + row * stride + slot);
        continue;
      }
      u32 pairs[kGatherRun / 2] = {};
      BITKILN_UNROLL
      for (int i = 0; i < kGatherRun; ++i) {
        const u32 source = sources.of[i];
        if (source < call.columns) pairs[i / 2] |= u32{x[row * stride + source]} << 16 * (i % 2);
      }
      *out = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    sources = next;
  }
}

extern "C" __global__ void __launch_bounds__(kGatherThreads)
    bitkiln_gather(const __grid_constant__ GatherArguments call) {
  extern __shared__ __align__(16) unsigned short staged[];
  const int slot = blockIdx.x * call.block_slots + threadIdx.x * kGatherRun;
  const bool routed = call.routing.sorted != nullptr;
  Sources sources = sources_at(call, routed ? nullptr : call.sources, slot);
  follow_previous_kernel(call.overlaps);

  const int first_row = blockIdx.y * call.block_rows;
  const int rows = min(call.block_rows, call.rows - first_row);
  const RowOrigin origin = origin_of(call.routing, first_row);
  if (origin.expert < 0) return;
  const int* table = origin.table(call.sources);
  if (routed) sources = sources_at(call, table, slot);
  const unsigned short* x = call.x + origin.x_row * call.x_stride;
  if (!call.through_shared) {
    return gather_rows(call, x, call.x_stride, first_row, rows, slot, table, sources);
  }

  // Scattered reads cost a few cycles in shared memory, against one per lane in L1.
  for (int row = 0; row < rows; ++row) {
    for (int i = threadIdx.x * 8; i < call.columns; i += kGatherThreads * 8) {
      copy_async(__cvta_generic_to_shared(staged + row * call.columns + i),
                 x + row * call.x_stride + i);
    }
  }
  await_copies();
  __syncthreads();
  gather_rows(call, staged, call.columns, first_row, rows, slot, table, sources);
}

}  // namespace bitkiln::cuda
