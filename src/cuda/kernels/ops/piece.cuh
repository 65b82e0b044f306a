#pragma once

#include "cuda/kernels/ops/config.hpp"
#include "cuda/kernels/ptx/ptx.cuh"

namespace bitkiln::cuda {

// kPieceEntries consecutive floats of any type, as they lie in memory. They start as zeros.
template <Real kType>
struct Piece {
  static constexpr int kVectors = kType == Real::kF32 ? 2 : 1;

  alignas(16) u32 words[4 * kVectors] = {};

  BITKILN_INLINE void load(const void* array, i64 piece) {
    BITKILN_UNROLL
    for (int i = 0; i < kVectors; ++i)
      reinterpret_cast<uint4*>(words)[i] = static_cast<const uint4*>(array)[piece * kVectors + i];
  }

  BITKILN_INLINE float operator[](int i) const {
    if constexpr (kType == Real::kF32) {
      return float_from_bits(words[i]);
    } else {
      return float_of_half<kType>(words[i / 2], i % 2);
    }
  }

  static BITKILN_INLINE void store(void* array, i64 piece, const float (&values)[kPieceEntries]) {
    if constexpr (kType == Real::kF32) {
      static_cast<float4*>(array)[2 * piece] = {values[0], values[1], values[2], values[3]};
      static_cast<float4*>(array)[2 * piece + 1] = {values[4], values[5], values[6], values[7]};
    } else {
      static_cast<uint4*>(array)[piece] = {
          pair_of<kType>(values[0], values[1]), pair_of<kType>(values[2], values[3]),
          pair_of<kType>(values[4], values[5]), pair_of<kType>(values[6], values[7])};
    }
  }
};

}  // namespace bitkiln::cuda
