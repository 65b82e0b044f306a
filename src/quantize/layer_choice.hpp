#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/checkpoint.hpp"
#include "formats/writers/gptq.hpp"
#include "quantize/layer_rules.hpp"

// Which of a dense model's layers are rounded: by the command, as a model loads, and in memory.
namespace bitkiln {

struct Candidate {
  enum class Kind : uint8_t {
    kOther,    // is never rounded, though a pattern may name it
    kLinear,   // is rounded if its name and size suit
    kRequired  // is rounded unless it is skipped, as a head that the user asked for
  };

  std::string module;
  Kind kind = Kind::kOther;
  int64_t out_features = 0;
  int64_t in_features = 0;
};

struct LayerChoice {
  LayerSchemes rounded;
  std::vector<std::string> odd_sized;  // would be, but their sizes fill no whole words of codes
  std::vector<std::string> skipped;    // would be, but for the user's patterns

  // The quantization_config of a checkpoint with these layers.
  Json config(const RoundingScheme& usual) const;
};

// Every module of the checkpoint that has a weight. Routers are not linear layers.
std::vector<Candidate> candidates_of(const Checkpoint& dense);

// The linear layers in the blocks of the language model, except those whose weight the model itself
// needs. A model that has none of those has its other linear layers rounded.
LayerChoice choose_layers(const std::vector<Candidate>& candidates, const ModelFacts& model,
                          const RoundingScheme& usual, const LayerRules& rules);

}  // namespace bitkiln
