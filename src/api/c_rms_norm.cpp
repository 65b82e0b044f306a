#include "api/boundary.hpp"
#include "cuda/transforms/operators.hpp"

using namespace bitkiln;

// For the step that `generate` captures.
BITKILN_PRIVATE bitkiln_status bitkiln_private_gpu_rms_norm(void* x, const void* weight, void* y,
                                                            int32_t dtype, int64_t rows,
                                                            int64_t width, float epsilon,
                                                            int32_t device, void* stream) {
  return api::guard([&] {
    const Reals input{x, dtype_of(static_cast<bitkiln_dtype>(dtype))};
    cuda::rms_norm({input, weight, y, rows, width, epsilon}, {device, stream});
  });
}
