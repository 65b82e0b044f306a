// Making packed weights dense on their GPU, and looking up their rows on any device.

#include <algorithm>

#include "api/boundary.hpp"
#include "cpu/linear/lookup.hpp"
#include "cuda/linear/backend.hpp"
#include "cuda/linear/expansion.hpp"
#include "layer/checked_call.hpp"
#include "weight/float_rows.hpp"
#include "weight/hadamard_matrices.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

// The shape of one expanded weight.
BITKILN_PRIVATE bitkiln_status bitkiln_private_expanded_shape(bitkiln_layer_type type,
                                                              int64_t* shape) {
  return guard(
      [&] { std::ranges::copy(cuda::expanded_shape(find_layer_type(type).blueprint), shape); });
}

// What a backward pass applies around the expanded matrix. Tables are offsets into a packed weight,
// or -1, and the sizes of absent transforms are 0.
struct ExpansionFacts {
  int64_t is_exact;
  int64_t has_transforms;
  int64_t channels;
  int64_t columns;
  int64_t input_scales;
  int64_t input_block;
  int64_t pairs;
  int64_t cos_sin;
  int64_t rotation_group;
  int64_t rotation_rounds;
  int64_t output_block;
  int64_t output_scales;
};

BITKILN_PRIVATE bitkiln_status bitkiln_private_layer_type_expansion(bitkiln_layer_type type,
                                                                    ExpansionFacts* result) {
  return guard([&] {
    const LayerType& found = find_layer_type(type);
    const Blueprint& blueprint = found.blueprint;
    const InputTransform& before = blueprint.outline.before;
    const Hadamard& after = blueprint.outline.after.hadamard;
    for (const Hadamard& each : {before.hadamard, after}) {
      if (each.outer == 1 || each == rotation_hadamard(each.block)) continue;
      fail("no operator transposes a Hadamard transform of {} with a factor of {}", each.block,
           each.outer);
    }
    const bool is_exact =
        found.on_gpu() && cuda::expands_exactly(blueprint, cuda::matrix_of(*found.backend));
    *result = {.is_exact = is_exact ? 1 : 0,
               .has_transforms = blueprint.has_transforms() ? 1 : 0,
               .channels = blueprint.matrix.channels,
               .columns = blueprint.columns(),
               .input_scales = blueprint.input_scales.offset,
               .input_block = before.hadamard.block,
               .pairs = blueprint.pairs.offset,
               .cos_sin = blueprint.cos_sin.offset,
               .rotation_group = before.rotations.group,
               .rotation_rounds = before.rotations ? before.rotations.pairs.dim(0) : 0,
               .output_block = after.block,
               .output_scales = blueprint.output_scales.offset};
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
