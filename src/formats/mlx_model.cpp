#include "formats/mlx_model.hpp"

#include <algorithm>

#include "formats/config/rules.hpp"
#include "formats/readers/module.hpp"
#include "formats/tensor_names.hpp"

namespace bitkiln {

bool has_mlx_codes(const StoredTensors& tensors) {
  return std::ranges::any_of(tensors, [&](const auto& entry) {
    if (!has_type(entry.second.outline, kWord32Types)) return false;
    const auto [module, member] = split_last(entry.first);
    return member == "weight" && tensors.contains(text("{}.scales", module));
  });
}

void undo_mlx_conversion(StoredTensors& tensors, const ModelFacts& model, std::string_view source) {
  if (!is_one_of(model.type, {"", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "phi3",
                              "granite", "gemma2", "gemma3_text"})) {
    fail<FormatError>("{}: MLX checkpoints of the model type {} are not supported", source,
                      model.type);
  }
  StoredTensors experts;
  for (auto entry = tensors.begin(); entry != tensors.end();) {
    const auto& [name, stack] = *entry;
    const size_t at = name.find(kMlxExperts);
    const Shape& shape = stack.outline.shape();
    if (at == std::string::npos || shape.size() != 3) {
      ++entry;
      continue;
    }
    if (shape[0] > kMaxTensors - std::ssize(experts)) {
      fail<FormatError>("{}: the experts of {} pass the limit of {} tensors", source, name,
                        kMaxTensors);
    }
    StoredTensor expert = stack;
    expert.outline = Tensor::outline(stack.outline.dtype(), {shape[1], shape[2]});
    for (int64_t index = 0; index < shape[0]; ++index, expert.data += expert.outline.bytes()) {
      experts[text("{}.experts.{}.{}", name.substr(0, at), index,
                   name.substr(at + kMlxExperts.size()))] = expert;
    }
    entry = tensors.erase(entry);
  }
  tensors.merge(experts);
  if (!experts.empty()) {
    fail<FormatError>("{} holds {} twice: on its own, and stacked", source, experts.begin()->first);
  }
}

}  // namespace bitkiln
