#pragma once

#include <optional>
#include <string_view>

#include "formats/json.hpp"
#include "formats/read.hpp"

// From a Weight back to one module's tensors, for the formats that most checkpoints have: GPTQ,
// AWQ's GEMM layout, compressed-tensors' packed integers, and FP8.
namespace bitkiln {

// The tensors, without the bias, that read back as exactly this weight under this config. Nothing
// if the format has no writer, or the settings for `module` cannot describe the weight.
std::optional<TensorMap> write_module(const Weight& weight, const Config& config,
                                      std::string_view module, const Threads& threads);

// The bits, group_size, sym and desc_act that describe a weight of integer codes; otherwise null.
Json integer_scheme_of(const Weight& weight);

}  // namespace bitkiln
