#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "formats/json.hpp"

namespace bitkiln {

// What a model's config.json says that decides how its tensors are read. A size of 0 is unknown.
struct ModelFacts {
  std::string type;       // model_type
  std::string text_type;  // that of the language model within it, if there is one
  int64_t expert_inputs = 0;
  int64_t head_dim = 0;
  int64_t layers = 0;
  int64_t speculative_layers = 0;  // they are numbered after the others

  static ModelFacts parse(const Json& config);

  bool is_one_of(std::initializer_list<std::string_view> types) const;

  // GPT-2 and its kin store the dense weights of such layers as [in_features, out_features].
  bool is_conv1d(std::string_view module) const;
};

// What some writers do to a module's weight without saying so in its tensors or in their config.
struct Conventions {
  // EXL3: the writer divided the weight by this, and its runtime makes up for that elsewhere.
  float divisor = 1;
  // FP8: the blocks of scales may start again after each so many outputs.
  int64_t head_outputs = 0;
};

// Throws a FormatError if the writer has changed the weight in a way that cannot be undone.
Conventions conventions_for(const ModelFacts& model, std::string_view module, bool is_exl3);

}  // namespace bitkiln
