#pragma once

#include <array>
#include <string_view>

namespace bitkiln {

// Files beside config.json that hold a quantization config. These outrank config.json's.
constexpr std::array kQuantizersConfigFiles{"quantize_config.json", "quant_config.json"};
constexpr const char* kModelOptConfigFile = "hf_quant_config.json";

// Whether a config's quant_method, in lower case, names a format that has a reader.
bool is_known_method(std::string_view name);

}  // namespace bitkiln
