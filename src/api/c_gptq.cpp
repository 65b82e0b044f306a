// For saving a model that was rounded as it loaded.

#include "api/boundary.hpp"
#include "formats/writers/gptq.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

BITKILN_PRIVATE bitkiln_status bitkiln_private_gptq_config(int32_t bits, int64_t group_size,
                                                           int32_t symmetric, const char** json) {
  return guard([&] {
    return_text(gptq_config({bits, group_size, symmetric != 0}, {}).dump(), json);
  });
}

BITKILN_PRIVATE bitkiln_status
bitkiln_private_gptq_tensors(const bitkiln_weight* weight, int32_t bits, int32_t symmetric,
                             void (*visit)(const char* name, const bitkiln_tensor* tensor)) {
  return guard([&] {
    const std::string_view format = gptq_format_for({.bits = bits, .symmetric = symmetric != 0});
    for (const auto& [name, tensor] : gptq_tensors(weight->value, format, own_threads())) {
      const bitkiln_tensor view = view_of(tensor);
      visit(name.c_str(), &view);
    }
  });
}
