#pragma once

#include "formats/writers/conversion.hpp"
#include "quantize/layer_rules.hpp"

namespace bitkiln {

// The linear layers of a dense model's repeated blocks, rounded to nearest, as GPTQ.
Conversion plan_quantization(const Checkpoint& dense, RoundingScheme scheme,
                             const LayerRules& rules = {});

}  // namespace bitkiln
