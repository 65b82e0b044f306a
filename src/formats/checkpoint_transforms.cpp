#include <set>

#include "base/error.hpp"
#include "formats/checkpoint.hpp"
#include "formats/config/pattern.hpp"
#include "formats/config/rules.hpp"
#include "formats/online_transforms.hpp"
#include "formats/tensor_names.hpp"

// Where the matrices of a checkpoint's online transforms are. The layers of a scheme share one for
// each size, which a writer may store with all of them, or with only the first.
namespace bitkiln {

bool Checkpoint::is_transform_tensor(std::string_view name) const {
  return config_.is_transform_tensor(name);
}

// A dense module would run without its transform.
void Checkpoint::find_transforms() {
  if (!config_.has_transforms()) return;
  static const Pattern embedding(kEmbeddings);
  const auto refuse_if_transformed = [&](std::string_view module, bool is_linear) {
    const std::vector<OnlineTransform> transforms = config_.transforms_of(module, is_linear);
    if (transforms.empty() || has_module(module)) return;
    fail<FormatError>("{}: {} has the transform {}, which is supported only on a quantized layer",
                      path_, module, transforms.front().scheme);
  };
  std::set<std::string_view> holders;
  for (const auto& [name, tensor] : tensors_) {
    if (is_transform_tensor(name)) {
      transform_tensors_.push_back(name);
      continue;
    }
    auto [module, member] = split_last(name);
    if (member == "weight" && tensor.outline.shape().size() == 2 && !embedding.matches(module)) {
      refuse_if_transformed(module, true);
    }
    for (; !module.empty() && holders.insert(module).second; module = split_last(module).first) {
      refuse_if_transformed(module, false);
    }
  }
  refuse_if_transformed("lm_head", true);  // which has no tensor if it is tied
}

void Checkpoint::add_transform_matrices(std::string_view name, Module& module) const {
  if (module.settings.transforms.empty()) return;
  const ModuleSummary summary = summarize_module(module, name);
  for (const OnlineTransform& transform : module.settings.transforms) {
    const std::string member = transform.matrix_name();
    if (const auto own = tensors_.find(text("{}.{}", name, member)); own != tensors_.end()) {
      module.tensors[member] = own->second;
      continue;
    }
    const int64_t size = transform_size(transform, summary);
    const std::string of_inputs = text(".{}_input.weight", transform.scheme);
    const std::string of_outputs = text(".{}_output.weight", transform.scheme);
    for (const std::string& other : transform_tensors_) {
      const StoredTensor& matrix = tensors_.at(other);
      if (!other.ends_with(of_inputs) && !other.ends_with(of_outputs)) continue;
      if (matrix.outline.shape() != Shape{size, size}) continue;
      const auto [first, is_new] = module.tensors.emplace(member, matrix);
      if (is_new || first->second.load() == matrix.load()) continue;
      fail<FormatError>("{} has no {}, and those of other layers differ", name, member);
    }
  }
}

}  // namespace bitkiln
