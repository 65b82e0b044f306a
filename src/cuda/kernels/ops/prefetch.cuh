#pragma once

#include "cuda/kernels/ptx.cuh"

namespace bitkiln::cuda {

// One warp of each of `blocks` thread blocks calls this, and together they cover the request.
BITKILN_INLINE void prefetch_share(const Prefetch& request, u32 block, u32 blocks, int expert = 0) {
#if __CUDA_ARCH__ >= 900
  constexpr u32 kPieceBytes = 4096;
  const u32 bytes = request.part_bytes;
  const char* start = request.start + expert * request.expert_stride;
  BITKILN_ROLLED
  for (u32 piece = lane_index() * blocks + block;; piece += kLanes * blocks) {
    const u32 offset = (piece >> request.log2_parts) * kPieceBytes;
    if (offset >= bytes) break;
    const u32 part = piece & ((1 << request.log2_parts) - 1);
    prefetch_bulk(start + part * request.part_stride + offset, min(kPieceBytes, bytes - offset),
                  cache_policy(false));
  }
#endif
}

}  // namespace bitkiln::cuda
