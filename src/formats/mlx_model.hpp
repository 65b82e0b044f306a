#pragma once

#include <string_view>

#include "formats/config/model_facts.hpp"
#include "formats/containers/safetensors.hpp"

// MLX's config could pass for GPTQ's, and its converter changes the tensors of some families.
namespace bitkiln {

bool has_mlx_codes(const StoredTensors& tensors);

// Gives each expert its own tensors, under Transformers' names. Throws a FormatError that begins
// with `source` for a family that we have not checked.
void undo_mlx_conversion(StoredTensors& tensors, const ModelFacts& model, std::string_view source);

}  // namespace bitkiln
