// For the command inspect.

#include <map>

#include "api/boundary.hpp"
#include "api/checkpoint_handle.hpp"
#include "api/layout.hpp"
#include "formats/json.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

namespace {

// Choosing a kernel takes a module's tables, so only the first of each kind of module is read.
class KernelNames {
 public:
  KernelNames(const Checkpoint& checkpoint, int32_t device_type, int64_t rows)
      : checkpoint_(checkpoint), device_type_(device_type), rows_(rows) {}

  const std::string& of(const std::string& module, const ModuleSummary& summary) {
    const auto [entry, is_new] = by_kind_.try_emplace(
        text("{} {} {} {} {} {}", summary.format, summary.bits, summary.group_size,
             summary.in_features, summary.out_features, summary.bytes));
    if (is_new) {
      const Weight weight = checkpoint_.read(module, own_threads(), {.without_codes = true});
      entry->second = layout_for(weight, device_type_, {}).explain(rows_, DType::kBF16, 0);
    }
    return entry->second;
  }

 private:
  const Checkpoint& checkpoint_;
  int32_t device_type_;
  int64_t rows_;
  std::map<std::string, std::string> by_kind_;
};

}  // namespace

BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_inspect(
    const bitkiln_checkpoint* checkpoint, int32_t device_type, int64_t rows, const char** json) {
  return guard([&] {
    const Checkpoint& source = checkpoint->value;
    KernelNames kernels(source, device_type, rows);
    std::string layers;
    for (const std::string& module : source.modules()) {
      const ModuleSummary summary = source.summarize(module);
      layers += text(
          R"({}{{"name": {}, "format": "{}", "bits": {}, "group_size": {}, "in_features": {}, )"
          R"("out_features": {}, "bias": {}, "bytes": {}, "kernel": {}}})",
          layers.empty() ? "" : ", ", Json::string(module).dump(), summary.format, summary.bits,
          summary.group_size, summary.in_features, summary.out_features, summary.has_bias,
          summary.bytes, Json::string(kernels.of(module, summary)).dump());
    }
    int64_t bytes = 0;
    for (const auto& [name, tensor] : source.tensors()) bytes += tensor.outline.bytes();
    return_text(text(R"({{"tensors": {}, "bytes": {}, "layers": [{}]}})", source.tensors().size(),
                     bytes, layers),
                json);
  });
}
