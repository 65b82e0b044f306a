#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "weight/weight.hpp"

// Whole rows to and from fp32, many times faster than element by element.
namespace bitkiln {

constexpr bool is_float(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16;
}

inline bool is_float_matrix(const Tensor& tensor) {
  return is_float(tensor.dtype()) && tensor.shape().size() == 2 && tensor.size() > 0 &&
         std::ranges::max(tensor.shape()) <= kMaxFeatures;
}

// Consecutive elements of a float32, float16 or bfloat16 tensor, from element `first` on.
void load_floats(const Tensor& tensor, int64_t first, std::span<float> out);

// Rounds to one of those types.
void store_floats(std::span<const float> values, DType dtype, void* out);

// out[i] = values[field i of the stream].
using CodeValues = std::array<float, 256>;
void look_up_fields(const void* stream, int bits, const CodeValues& values, std::span<float> out);

// Ties go to even. Meaningless beyond ±2^22. Unlike lrint, it lets a loop be vectorized.
inline int round_to_int(float value) {
  constexpr float kUnitInLastPlace = 0x1.8p23F;
  return static_cast<int>(std::bit_cast<uint32_t>(value + kUnitInLastPlace) -
                          std::bit_cast<uint32_t>(kUnitInLastPlace));
}

}  // namespace bitkiln
