#include "cpu/transforms.hpp"

#include <cmath>
#include <utility>

namespace bitkiln::cpu {

HadamardTransform::HadamardTransform(const Hadamard& shape, HadamardFamily family, bool transposed)
    : shape_(shape),
      signs_(shape.outer > 1 ? hadamard_matrix(family, shape.outer) : std::span<const int8_t>{}),
      transposed_(transposed),
      normaliser_(shape ? static_cast<float>(1 / std::sqrt(static_cast<double>(shape.block))) : 1) {
}

void HadamardTransform::apply(const Kernels& kernels, float*& values, float*& spare,
                              int64_t count) const {
  const int order = shape_.outer;
  const int64_t inner = shape_.block / order;
  kernels.transforms->sylvester(values, count, inner);
  if (order == 1) return;
  for (int64_t first = 0; first < count; first += shape_.block) {
    kernels.transforms->mix(values + first, order, inner, signs_.data(), transposed_ ? 1 : order,
                            transposed_ ? order : 1, spare + first);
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
