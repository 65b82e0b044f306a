#pragma once

#include "cuda/kernels/ops/config.hpp"
#include "cuda/kernels/ptx/ptx.cuh"

// Scores as integers in the same order, which warps compare in one instruction.
namespace bitkiln::cuda {

// Both zeros are equal, and a NaN is largest. No score's key is 0.
BITKILN_INLINE u32 key_of(float score) {
  const u32 bits = __float_as_uint(score);
  return score != score ? ~0U : bits >= 0x80000000 ? -bits : bits + 0x80000000;
}

BITKILN_INLINE float score_of_key(u32 key) {
  return float_from_bits(key >= 0x80000000 ? key - 0x80000000 : -key);
}

// The largest of these has the largest key and, of equal keys, the first token.
BITKILN_INLINE u64 ranked_first(u32 key, u32 token) { return u64{key} << 32 | ~token; }
BITKILN_INLINE u32 token_of(u64 ranked) { return ~static_cast<u32>(ranked); }

BITKILN_INLINE u64 warp_max(u64 value) {
  const u32 high = __reduce_max_sync(kAllLanes, static_cast<u32>(value >> 32));
  const u32 low = __reduce_max_sync(kAllLanes, value >> 32 == high ? static_cast<u32>(value) : 0);
  return u64{high} << 32 | low;
}

}  // namespace bitkiln::cuda
