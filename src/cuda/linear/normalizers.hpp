#pragma once

#include <vector>

#include "base/threads.hpp"
#include "weight/lowering/matrix.hpp"

namespace bitkiln::cuda {

// For each channel, the power of two that brings its largest scale into [1/2, 1). Squared scales
// are fp16 values with a factor that the matrix does not hold, and need none.
std::vector<float> normalizers_of(const Matrix& matrix, const Threads& threads);

}  // namespace bitkiln::cuda
