#pragma once

#include <string_view>
#include <utility>

#include "base/tensor.hpp"
#include "formats/config/model_facts.hpp"

// What the names in a checkpoint tell. docs/models.md lists the tensors that may stay unused.
namespace bitkiln {

// "a.b.c" is "a.b" and "c".
std::pair<std::string_view, std::string_view> split_last(std::string_view name);

// Whether a tensor of this name within its module is a scale for rounding activations or a KV
// cache. We round neither.
bool is_activation_scale(std::string_view member);

// Whether a tensor of this name within its module was made from the header of a GGUF file.
bool describes_a_gguf_tensor(std::string_view member);

// Whether a tensor cannot change the model's result, so that nothing has to use it.
bool may_stay_unused(std::string_view name, const ModelFacts& model);

// Whether a tensor holds codes, or is one of the tables that go with them, in any format.
bool belongs_to_a_quantization(std::string_view name, const Tensor& outline);

}  // namespace bitkiln
