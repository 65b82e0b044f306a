#include "formats/config/model_facts.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "formats/config/rules.hpp"
#include "weight/weight.hpp"

namespace bitkiln {
namespace {

std::string type_of(const Json& config) {
  const Json* type = config.find("model_type");
  return type == nullptr ? "" : type->scalar;
}

void read_size(const Json& config, Keys keys, int64_t& size) {
  for (const std::string_view key : keys) {
    const Json* value = config.find(key);
    const int64_t found = value == nullptr ? 0 : value->integer().value_or(0);
    if (found <= 0) continue;
    size = std::min(found, kMaxFeatures);
    return;
  }
}

}  // namespace

ModelFacts ModelFacts::parse(const Json& config) {
  ModelFacts facts;
  facts.type = type_of(config);
  const Json* thinker = config.find("thinker_config");
  const Json* language = (thinker == nullptr ? config : *thinker).find("text_config");
  if (language == nullptr) language = config.find("decoder");
  if (language != nullptr) facts.text_type = type_of(*language);
  for (const Json* part : {&config, language}) {
    if (part == nullptr) continue;
    read_size(*part, {"moe_latent_size", "moe_hidden_size", "hidden_size"}, facts.expert_inputs);
    read_size(*part, {"head_dim"}, facts.head_dim);
    read_size(*part, {"num_hidden_layers"}, facts.layers);
    read_size(*part, {"num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"},
              facts.speculative_layers);
  }
  return facts;
}

bool ModelFacts::is_one_of(std::initializer_list<std::string_view> types) const {
  return bitkiln::is_one_of(type, types) || bitkiln::is_one_of(text_type, types);
}

bool ModelFacts::is_conv1d(std::string_view module) const {
  const std::string_view layer = module.substr(module.rfind('.') + 1);
  return is_one_of({"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}) &&
         bitkiln::is_one_of(layer, {"c_attn", "q_attn", "c_proj", "c_fc"});
}

// The facts about EXL3 are those of exllamav3 1.7.4: `interm_div` and `weight_scale` in its
// architectures.
Conventions conventions_for(const ModelFacts& model, std::string_view module, bool is_exl3) {
  Conventions conventions;
  if (model.is_one_of({"mimo_v2", "mimo_v2_flash"})) {
    if (is_exl3) {
      fail<FormatError>(
          "{}: exllamav3 pads the values of {} and bakes factors into its o_proj and some "
          "experts, and the checkpoint does not record them; use the model in another format",
          module, model.type);
    }
    if (module.ends_with(".q_proj") || module.ends_with(".k_proj")) {
      conventions.head_outputs = model.head_dim;
    }
  }
  const bool is_routed = module.find(".experts.") != std::string_view::npos;
  if (is_exl3 && is_routed && module.ends_with(".up_proj") &&
      model.is_one_of({"laguna", "mistral4"})) {
    conventions.divisor = 128;
  }
  return conventions;
}

}  // namespace bitkiln
