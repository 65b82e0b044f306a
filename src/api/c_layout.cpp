// For the Python package, whose packed weights live in torch's tensors.

#include "api/boundary.hpp"
#include "api/layout.hpp"
#include "cuda/backend.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

struct LayoutFacts {
  int64_t in_features;
  int64_t out_features;
  int64_t bytes;
  int64_t expert_stride;
  int32_t device_type;
};

BITKILN_PRIVATE bitkiln_status bitkiln_private_layout_for(const bitkiln_weight* weight,
                                                          int32_t device_type,
                                                          const bitkiln_options* options,
                                                          int32_t gate_and_up, int64_t* id) {
  return guard([&] {
    LayerOptions chosen = options_of(options);
    chosen.gate_and_up = gate_and_up != 0;
    *id = layout_for(weight->value, device_type, chosen).id;
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_layout_facts(int64_t id, LayoutFacts* facts) {
  return guard([&] {
    const Layout& layout = *bitkiln_private_find_layout(id);
    *facts = {layout.blueprint.in_features(), layout.blueprint.out_features(), layout.bytes,
              round_up(layout.bytes, kExpertAlignment), layout.device_type};
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_layout_describe(int64_t id, const char** result) {
  return guard(
      [&] { return_text(bitkiln_private_find_layout(id)->blueprint.matrix.describe(), result); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_layout_pack(int64_t id, const bitkiln_weight* weight,
                                                           std::byte* packed, int64_t bytes) {
  return guard([&] {
    pack(*bitkiln_private_find_layout(id), weight->value, {packed, static_cast<size_t>(bytes)},
         own_threads());
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_layout_unpack(int64_t id, const std::byte* packed,
                                                             int64_t bytes,
                                                             bitkiln_weight** weight) {
  return guard([&] {
    return_weight(unpack(*bitkiln_private_find_layout(id), {packed, static_cast<size_t>(bytes)},
                         own_threads()),
                  weight);
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_layout_prepare(int64_t id, bitkiln_dtype dtype,
                                                              int32_t device, int32_t routed) {
  return guard(
      [&] { bitkiln_private_find_layout(id)->prepare(dtype_of(dtype), device, routed != 0); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_layout_explain(int64_t id, int64_t rows,
                                                              bitkiln_dtype dtype, int32_t device,
                                                              const char** result) {
  return guard([&] {
    return_text(bitkiln_private_find_layout(id)->explain(rows, dtype_of(dtype), device), result);
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_layout_warm(int64_t id, bitkiln_dtype dtype,
                                                           const char* arch, int32_t routed,
                                                           cuda::WarmCounts* counts) {
  return guard([&] {
    const Layout& layout = *bitkiln_private_find_layout(id);
    layout.check_activations(dtype_of(dtype));
    *counts = cuda::warm(layout.blueprint, layout.options, dtype_of(dtype), arch, routed != 0);
  });
}
