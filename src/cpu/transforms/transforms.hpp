#pragma once

#include <cstdint>
#include <vector>

#include "cpu/runtime/dispatch.hpp"
#include "weight/hadamard_matrices.hpp"

// The transforms of one row of floats.
namespace bitkiln::cpu {

class HadamardTransform {
 public:
  // `shape` may be absent, and then so is this.
  HadamardTransform(const Hadamard& shape, HadamardFamily family, bool transposed = false);

  explicit operator bool() const { return static_cast<bool>(shape_); }

  // What makes the transform orthonormal.
  float normaliser() const { return normaliser_; }

  // The unnormalised transform of `count` values. The result is in `values` afterwards, which may
  // have changed places with `spare`, a buffer of the same size.
  void apply(const Kernels& kernels, float*& values, float*& spare, int64_t count) const;

 private:
  Hadamard shape_;
  std::vector<float> weights_;  // as TransformKernels::mix takes them
  float normaliser_ = 1;
};

// One round of plane rotations of `count` values, within groups.
void rotate_pairs(float* values, int64_t count, int64_t group, const int16_t* pairs,
                  const float* cos_sin);

}  // namespace bitkiln::cpu
