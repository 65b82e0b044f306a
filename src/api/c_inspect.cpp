// For the command inspect.

#include <map>

#include "api/boundary.hpp"
#include "api/checkpoint_handle.hpp"
#include "formats/json.hpp"
#include "formats/tensor_names.hpp"
#include "layer/layer_type.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

namespace {

// What modules have in common, as JSON objects. Choosing a kernel takes a module's tables, so only
// the first module of each kind is read.
class Kinds {
 public:
  Kinds(const Checkpoint& checkpoint, int32_t device_type, int64_t rows)
      : checkpoint_(checkpoint), device_type_(device_type), rows_(rows) {}

  size_t index_of(const std::string& module) {
    const ModuleSummary summary = checkpoint_.summarize(module);
    const auto [entry, is_new] = indices_.try_emplace(summary, indices_.size());
    if (!is_new) return entry->second;
    const Weight weight = checkpoint_.read(module, own_threads(), {.without_codes = true});
    const LayerType& type = layer_type_of(weight, device_type_, {});
    const std::string kernel = type.explain(rows_, DType::kBF16, 0);
    list_ += text(R"({}{{"format": "{}", "bits": {}, "group_size": {}, "in_features": {}, )"
                  R"("out_features": {}, "bias": {}, "bytes": {}, "packed_bytes": {}, )"
                  R"("widened": {}, "kernel": {}}})",
                  list_.empty() ? "" : ", ", summary.format, summary.bits, summary.group_size,
                  summary.in_features, summary.out_features, summary.has_bias, summary.bytes,
                  type.bytes, summary.is_widened(), Json::string(kernel).dump());
    return entry->second;
  }

  const std::string& list() const { return list_; }

 private:
  const Checkpoint& checkpoint_;
  int32_t device_type_;
  int64_t rows_;
  std::map<ModuleSummary, size_t> indices_;
  std::string list_;
};

}  // namespace

BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_inspect(
    const bitkiln_checkpoint* checkpoint, int32_t device_type, int64_t rows, const char** json) {
  return guard([&] {
    const Checkpoint& source = checkpoint->value;
    source.check_nothing_is_left();
    Kinds kinds(source, device_type, rows);
    std::string layers;
    for (const std::string& module : source.modules()) {
      layers += text("{}{}: {}", layers.empty() ? "" : ", ", Json::string(module).dump(),
                     kinds.index_of(module));
    }
    int64_t bytes = 0;
    int64_t tensors = 0;
    for (const auto& [name, tensor] : source.tensors()) {
      if (describes_a_gguf_tensor(split_last(name).second)) continue;
      bytes += tensor.outline.bytes();
      ++tensors;
    }
    return_text(text(R"({{"tensors": {}, "bytes": {}, "kinds": [{}], "layers": {{{}}}}})", tensors,
                     bytes, kinds.list(), layers),
                json);
  });
}
