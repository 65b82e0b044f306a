#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "weight/weight.hpp"

namespace bitkiln::testing {

struct IntegerWeightSpec {
  int64_t in_features = 256;
  int64_t out_features = 64;
  int bits = 4;
  int64_t group_size = 128;
  bool symmetric = true;
  bool act_order = false;
  DType scale_dtype = DType::kF16;
  bool bias = false;
};

// Uniform codes and zero points, with scales of both signs that keep outputs near 1.
Weight random_weight(const IntegerWeightSpec& spec, uint64_t seed = 1);

// The same with codes of another element, none of them NaN or infinite.
Weight random_weight_of(Element element, const IntegerWeightSpec& spec);

// As EXL2 has them: runs of these widths, with squared scales in groups of 32.
Weight random_mixed_weight(const std::vector<CodeRun>& runs, int64_t out_features);

PairRotations random_rotations(int64_t columns, int64_t group, int64_t rounds);

// Uniform codes from `least` to `most`, for a type of one byte.
Tensor random_bytes(DType dtype, Shape shape, int least, int most);

// Gaussian entries of kF16, kBF16 or kF32.
Tensor random_normal(DType dtype, Shape shape, uint64_t seed = 1);

// max|actual − expected| / max|expected|; infinite if `actual` has a NaN.
double relative_error(const Tensor& actual, const Tensor& expected);

// The library's promise for outputs of this type.
double tolerance(DType dtype);

}  // namespace bitkiln::testing
