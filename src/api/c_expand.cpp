// Making packed weights dense on their GPU, and looking up their rows on any device.

#include "api/boundary.hpp"
#include "cpu/linear/lookup.hpp"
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

BITKILN_PRIVATE bitkiln_status bitkiln_private_layer_type_can_look_up(bitkiln_layer_type type,
                                                                      int32_t* result) {
  return guard([&] { *result = can_look_up(find_layer_type(type).blueprint) ? 1 : 0; });
}

// `y` is on the weight's device, with room for a row for each id.
BITKILN_PRIVATE bitkiln_status bitkiln_private_look_up(bitkiln_layer_type type,
                                                       const bitkiln_tensor* packed,
                                                       const bitkiln_tensor* ids,
                                                       const bitkiln_tensor* y,
                                                       const bitkiln_call* given) {
  return guard([&] {
    const LayerType& found = find_layer_type(type);
    check_packed_weights(found, *packed, false);
    if (describe(ids->device) != describe(packed->device)) {
      fail("the ids are on {}, but the embedding is on {}", describe(ids->device),
           describe(packed->device));
    }
    if (ids->dtype != BITKILN_INT64 || !is_contiguous(*ids)) fail("ids must be contiguous int64");
    const DType dtype = dtype_of(y->dtype);
    if (!is_float(dtype)) fail("cannot look up rows as {}", name_of(dtype));
    int64_t rows = 1;
    for (const int64_t size : sizes_of(*ids, "ids")) rows *= size;
    if (rows == 0) return;
    const LookupCall call{static_cast<const std::byte*>(packed->data),
                          static_cast<const int64_t*>(ids->data), rows, dtype, y->data};
    if (!found.on_gpu()) return cpu::look_up(*found.backend, call, CallerThreads(given->threads));
    cuda::look_up(*found.backend, call, {packed->device.index, given->stream});
  });
}
