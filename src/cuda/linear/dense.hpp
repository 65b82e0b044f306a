#pragma once

#include "backend/backend.hpp"

namespace bitkiln::cuda {

// Multiplies by a row-major [outputs, inputs] array in x's type, which a Call gives as `packed`. It
// neither packs nor unpacks. There is one for each size, for the life of the process.
const Backend& dense_backend(int64_t inputs, int64_t outputs);

}  // namespace bitkiln::cuda
