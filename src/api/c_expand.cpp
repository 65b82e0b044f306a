// Making packed weights dense on their GPU.

#include "api/boundary.hpp"
#include "cuda/linear/backend.hpp"
#include "cuda/linear/expansion.hpp"
#include "layer/checked_call.hpp"
#include "weight/float_rows.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

// The result is a cuda::Expandable.
BITKILN_PRIVATE bitkiln_status bitkiln_private_layer_type_expandability(bitkiln_layer_type type,
                                                                        int32_t* result) {
  return guard([&] {
    const LayerType& found = find_layer_type(type);
    *result = static_cast<int32_t>(
        found.on_gpu() ? cuda::expandability(found.blueprint, cuda::matrix_of(*found.backend))
                       : cuda::Expandable::kNo);
  });
}

// `packed` is one weight or a stack, and `dense` has room for all of them on the same GPU.
BITKILN_PRIVATE bitkiln_status bitkiln_private_expand(bitkiln_layer_type type,
                                                      const bitkiln_tensor* packed,
                                                      const bitkiln_tensor* dense, void* stream) {
  return guard([&] {
    const LayerType& found = find_layer_type(type);
    if (!found.on_gpu()) fail("only a weight that is packed for a GPU can be expanded there");
    const int64_t weights = check_packed_weights(found, *packed, packed->ndim == 2);
    const DType dtype = dtype_of(dense->dtype);
    if (!is_float(dtype)) fail("cannot expand a weight to {}", name_of(dtype));
    cuda::expand(found.blueprint, cuda::matrix_of(*found.backend),
                 {static_cast<const std::byte*>(packed->data), weights, found.expert_stride(),
                  dtype, dense->data},
                 {packed->device.index, stream});
  });
}
