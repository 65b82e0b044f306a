#pragma once

#include "cuda/kernels/ptx.cuh"
#include "cuda/kernels/row_config.hpp"

// What the kernels before and after a multiplication do besides their own work.
namespace bitkiln::cuda {

// DRAM would idle while x is prepared, so the thread blocks send for the first weights.
BITKILN_INLINE void look_ahead(const Lookahead& ahead) {
#if __CUDA_ARCH__ >= 900
  const u32 block = blockIdx.y * gridDim.x + blockIdx.x;
  if (threadIdx.x != 0 || block >= ahead.blocks) return;
  prefetch_bulk(ahead.start + block % ahead.parts * ahead.part_pitch +
                    block / ahead.parts * ahead.block_bytes,
                ahead.block_bytes, cache_policy(true));
#endif
}

// Where one row comes from, and whose tables it uses.
struct RowOrigin {
  int route;
  int expert;
  int x_row;
  i64 table_offset;

  template <class T>
  BITKILN_INLINE const T* table(const T* of_first_expert) const {
    if (of_first_expert == nullptr) return nullptr;
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(of_first_expert) +
                                      table_offset);
  }
};

BITKILN_INLINE RowOrigin origin_of(const RowRouting& routing, int row) {
  if (routing.sorted == nullptr) return {row, 0, row, 0};
  const SortedRoute sorted = routing.sorted[row];
  return {sorted.route, sorted.expert,
          (routing.first_route + sorted.route) / routing.routes_per_row,
          sorted.expert * routing.expert_stride};
}

// A route without an expert gives zeros. One with an unknown expert gives NaN, as the host cannot
// look at the ids without waiting for them.
BITKILN_INLINE void fill_unrouted(const RowRouting& routing, const RowOrigin& origin) {
  if (blockIdx.x != 0) return;
  for (int i = threadIdx.x; i < routing.outputs; i += blockDim.x) {
    routing.y[i64{origin.route} * routing.outputs + i] = origin.expert == kNoExpert ? 0 : 0x7FFF;
  }
}

}  // namespace bitkiln::cuda
