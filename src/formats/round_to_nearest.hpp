#pragma once

#include <cstdint>

#include "core/threads.hpp"
#include "core/weight.hpp"

namespace bitkiln {

struct RoundingScheme {
  int bits = 4;                   // 2 to 8
  int64_t group_size = 128;       // -1 for a whole row; the last group may be short
  bool symmetric = true;          // every zero point is 2^(bits - 1)
  bool only_half_scales = false;  // as other libraries' kernels need; too large a scale is an error
};

// Throws an Error that names the field at fault.
void check_scheme(const RoundingScheme& scheme);

// Quantizes a finite float32, float16 or bfloat16 [out_features, in_features]. The scales are
// float16 unless the largest is too large or small for it; then float32. `bias` may be absent.
Weight round_to_nearest(const Tensor& dense, const Tensor& bias, const RoundingScheme& scheme,
                        const Threads& threads);

}  // namespace bitkiln
