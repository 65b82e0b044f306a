#include "cpu/transforms/transforms.hpp"

#include <cmath>
#include <utility>

namespace bitkiln::cpu {

HadamardTransform::HadamardTransform(const Hadamard& shape, HadamardFamily family, bool transposed)
    : shape_(shape) {
  if (!shape) return;
  normaliser_ = static_cast<float>(1 / std::sqrt(static_cast<double>(shape.block)));
  const int order = shape.outer;
  const std::span<const int8_t> signs = hadamard_matrix(family, order);
  weights_.resize(signs.size());
  for (int c = 0; c < order; ++c) {
    for (int a = 0; a < order; ++a) {
      weights_[c * order + a] = signs[transposed ? c * order + a : a * order + c];
    }
  }
}

void HadamardTransform::apply(const Kernels& kernels, float*& values, float*& spare,
                              int64_t count) const {
  const int order = shape_.outer;
  const int64_t inner = shape_.block / order;
  kernels.transforms->sylvester(values, count, inner);
  if (order == 1) return;
  for (int64_t first = 0; first < count; first += shape_.block) {
    kernels.transforms->mix(values + first, order, inner, weights_.data(), spare + first);
  }
  std::swap(values, spare);
}

void rotate_pairs(float* values, int64_t count, int64_t group, const int16_t* pairs,
                  const float* cos_sin) {
  for (const float* end = values + count; values < end; values += group) {
    for (int64_t i = 0; i < group; i += 2, pairs += 2, cos_sin += 2) {
      float& first = values[pairs[0]];
      float& second = values[pairs[1]];
      const float rotated = first * cos_sin[0] + second * cos_sin[1];
      second = second * cos_sin[0] - first * cos_sin[1];
      first = rotated;
    }
  }
}

}  // namespace bitkiln::cpu
