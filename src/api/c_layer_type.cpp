#include "api/boundary.hpp"
#include "cuda/linear/backend.hpp"
#include "layer/checked_call.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

bitkiln_status bitkiln_layer_type_of(const bitkiln_weight* weight, int32_t device_type,
                                     const bitkiln_options* options, int32_t gate_and_up,
                                     bitkiln_layer_type* type) {
  return guard([&] {
    LayerOptions chosen = options_of(options);
    chosen.gate_and_up = gate_and_up != 0;
    required(type, "the pointer for the type") =
        layer_type_of(required(weight, "weight").value, device_type, chosen).id;
  });
}

bitkiln_status bitkiln_layer_type_info(bitkiln_layer_type type, bitkiln_layer_info* info) {
  return guard([&] {
    const LayerType& found = find_layer_type(type);
    required(info, "the pointer for the information") = {found.blueprint.in_features(),
                                                         found.blueprint.out_features(),
                                                         found.bytes,
                                                         found.expert_stride(),
                                                         found.alignment(),
                                                         found.device_type};
  });
}

bitkiln_status bitkiln_layer_type_pack(bitkiln_layer_type type, const bitkiln_weight* weight,
                                       const bitkiln_threads* threads, void* packed,
                                       int64_t bytes) {
  return guard([&] {
    std::byte* start = &required(static_cast<std::byte*>(packed), "packed");
    pack(find_layer_type(type), required(weight, "weight").value,
         {start, static_cast<size_t>(bytes)}, CallerThreads(threads));
  });
}

bitkiln_status bitkiln_layer_type_unpack(bitkiln_layer_type type, const void* packed, int64_t bytes,
                                         const bitkiln_threads* threads, bitkiln_weight** weight) {
  return guard([&] {
    const std::byte* start = &required(static_cast<const std::byte*>(packed), "packed");
    return_weight(
        unpack(find_layer_type(type), {start, static_cast<size_t>(bytes)}, CallerThreads(threads)),
        weight);
  });
}

bitkiln_status bitkiln_layer_type_prepare(bitkiln_layer_type type, bitkiln_dtype dtype,
                                          int32_t device_index, int32_t is_stack) {
  return guard(
      [&] { find_layer_type(type).prepare(dtype_of(dtype), device_index, is_stack != 0); });
}

bitkiln_status bitkiln_layer_type_explain(bitkiln_layer_type type, int64_t rows,
                                          bitkiln_dtype dtype, int32_t device_index,
                                          const char** explanation) {
  return guard([&] {
    return_text(find_layer_type(type).explain(rows, dtype_of(dtype), device_index), explanation);
  });
}

bitkiln_status bitkiln_packed_workspace_bytes(const bitkiln_packed* packed, const bitkiln_tensor* x,
                                              const bitkiln_tensor* ids, const bitkiln_tensor* y,
                                              const bitkiln_call* call, int64_t* bytes) {
  return guard([&] {
    required(bytes, "the pointer for the size") =
        CheckedCall(required(packed, "packed"), x, ids, y, call).workspace_bytes();
  });
}

bitkiln_status bitkiln_packed_forward(const bitkiln_packed* packed, const bitkiln_tensor* x,
                                      const bitkiln_tensor* ids, const bitkiln_tensor* y,
                                      const bitkiln_call* call) {
  return guard([&] { CheckedCall(required(packed, "packed"), x, ids, y, call).multiply(); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_layer_type_describe(bitkiln_layer_type type,
                                                                   const char** result) {
  return guard([&] { return_text(find_layer_type(type).blueprint.matrix.describe(), result); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_layer_type_summary(bitkiln_layer_type type,
                                                                  const char** result) {
  return guard([&] { return_text(find_layer_type(type).summary(), result); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_check_stackable(bitkiln_layer_type first,
                                                               bitkiln_layer_type other,
                                                               int64_t index) {
  return guard([&] { check_stackable(find_layer_type(first), find_layer_type(other), index); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_layer_type_warm(bitkiln_layer_type type,
                                                               bitkiln_dtype dtype,
                                                               const char* arch, int32_t is_stack,
                                                               cuda::WarmCounts* counts) {
  return guard([&] {
    const LayerType& found = find_layer_type(type);
    found.check_activations(dtype_of(dtype));
    *counts = cuda::warm(found.blueprint, found.options, dtype_of(dtype), arch, is_stack != 0);
  });
}
