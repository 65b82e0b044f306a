#pragma once

#include <cstdint>

#include "base/threads.hpp"
#include "formats/writers/scheme.hpp"
#include "weight/weight.hpp"

namespace bitkiln {

// Throws an Error that names the field at fault.
void check_scheme(const RoundingScheme& scheme);

// Quantizes a finite float32, float16 or bfloat16 [out_features, in_features]. The scales are
// float16 unless the largest is too large or small for it; then float32. `bias` may be absent.
Weight round_to_nearest(const Tensor& dense, const Tensor& bias, const RoundingScheme& scheme,
                        const Threads& threads);

}  // namespace bitkiln
