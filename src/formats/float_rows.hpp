#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "core/weight.hpp"

// Dense weights as the quantizers take them. These are inline and free of branches, so that they
// are vectorized for whichever instruction set their caller is built.
namespace bitkiln {

constexpr bool is_float(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16;
}

inline bool is_float_matrix(const Tensor& tensor) {
  return is_float(tensor.dtype()) && tensor.shape().size() == 2 && tensor.size() > 0 &&
         std::ranges::max(tensor.shape()) <= kMaxFeatures;
}

inline float widen_half(uint16_t half) {
  const uint32_t rest = half & 0x7FFFU;
  const uint32_t normal = (rest << 13) + (rest >= 0x7C00 ? 224U << 23 : 112U << 23);
  const auto subnormal =
      std::bit_cast<uint32_t>(static_cast<float>(static_cast<int>(rest)) * 0x1p-24F);
  const uint32_t is_subnormal = -static_cast<uint32_t>(rest < 0x400);
  return std::bit_cast<float>((half & 0x8000U) << 16 | (subnormal & is_subnormal) |
                              (normal & ~is_subnormal));
}

// Consecutive elements of a float32, float16 or bfloat16 tensor, from element `first` on.
inline void load_floats(const Tensor& tensor, int64_t first, std::span<float> out) {
  if (tensor.dtype() == DType::kF32) {
    std::copy_n(tensor.data<float>() + first, out.size(), out.begin());
    return;
  }
  const uint16_t* source = tensor.data<uint16_t>() + first;
  if (tensor.dtype() == DType::kF16) {
    for (size_t i = 0; i < out.size(); ++i) out[i] = widen_half(source[i]);
  } else {
    for (size_t i = 0; i < out.size(); ++i)
      out[i] = std::bit_cast<float>(uint32_t{source[i]} << 16);
  }
}

// Ties go to even. Meaningless beyond ±2^22.
inline int round_to_int(float value) {
  constexpr float kUnitInLastPlace = 0x1.8p23F;
  return static_cast<int>(std::bit_cast<uint32_t>(value + kUnitInLastPlace) -
                          std::bit_cast<uint32_t>(kUnitInLastPlace));
}

}  // namespace bitkiln
