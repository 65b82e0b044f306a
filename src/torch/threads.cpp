#include "api/boundary.hpp"
#include "torch/c_api.hpp"

// For the decoder, whose steps share torch's workers rather than compete with them.
BITKILN_PRIVATE void bitkiln_private_torch_threads(bitkiln_threads* result) {
  *result = bitkiln::torch_ops::threads_for_c_api();
}
