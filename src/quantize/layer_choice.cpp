#include "quantize/layer_choice.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "base/text.hpp"
#include "formats/config/pattern.hpp"
#include "formats/tensor_names.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln {
namespace {

// Matrices that a family does not use as a plain linear layer: its code reads the weight, computes
// something else with it, shares it among blocks, or keeps it in float32. The sweep over
// Transformers' classes holds this table against their code.
struct Exception {
  std::string_view model_types;
  std::string_view modules;
};
constexpr std::array kExceptions{
    Exception{".*", R"(.*\.(dt_proj|wo_a|o_a_proj|(prediction|correction)_coefs)$)"},
    Exception{"rwkv", R"(.*\.(attention\.output|feed_forward\.value)$)"},
    Exception{"deberta", R"(.*\.in_proj$)"},
    Exception{"reformer", R"(.*\.self_attention\.(query_key|value)$)"},
    Exception{"wavlm", R"(.*\.attention\.(q|k|v|out)_proj$)"},
    Exception{"u?m?t5|udop|pop2piano", R"(.*\.wo$)"},
    Exception{"zamba2?", R"(.*\.shared_transf)"},
};

std::vector<Pattern> exceptions_for(const ModelFacts& model) {
  std::vector<Pattern> patterns;
  for (const Exception& exception : kExceptions) {
    const Pattern types(text("({})$", exception.model_types));
    if (types.matches(model.type) || types.matches(model.text_type)) {
      patterns.emplace_back(exception.modules);
    }
  }
  return patterns;
}

// A linear layer has nothing but a weight and a bias.
bool has_tensors_of_its_own(const Checkpoint& dense, std::string_view module) {
  const std::string prefix = text("{}.", module);
  for (auto entry = dense.tensors().lower_bound(prefix);
       entry != dense.tensors().end() && entry->first.starts_with(prefix); ++entry) {
    const std::string_view member = std::string_view(entry->first).substr(prefix.size());
    if (member != "weight" && member != "bias" && !may_stay_unused(entry->first, dense.model())) {
      return true;
    }
  }
  return false;
}

// Lower ranks are preferred. Tables, norms and heads have none.
std::optional<size_t> rank_of(std::string_view module) {
  static const Pattern never(
      R"(.*(embed|relative_attention_bias|lm_head|predictions)(?!.*\.\d+\.[^\d]))"
      R"(|(.*\.)?(wte|wpe|shared|head|classifier|\w*_emb|\w*norm\w*)$)");
  // Other libraries expect the towers of multimodal models to be dense.
  static const Pattern tower(
      R"(.*(vision|visual|audio|speech|image|video|projector|connector|qformer|perceiver|vqmodel))");
  static const Pattern in_a_block(R"((.*\.)?\d+\.)");
  if (never.matches(module)) return std::nullopt;
  if (!in_a_block.matches(module)) return 2;
  return tower.matches(module) ? 1 : 0;
}

void add_layer(LayerChoice& choice, const Candidate& layer,
               const std::optional<RoundingScheme>& scheme) {
  if (!scheme) {
    choice.skipped.push_back(layer.module);
  } else if (layer.kind == Candidate::Kind::kRequired ||
             fills_gptq_words(layer.in_features, layer.out_features, scheme->bits)) {
    choice.rounded.emplace(layer.module, *scheme);
  } else {
    choice.odd_sized.push_back(layer.module);
  }
}

}  // namespace

Json LayerChoice::config(const RoundingScheme& usual) const {
  std::vector<std::string> dense = odd_sized;
  dense.insert(dense.end(), skipped.begin(), skipped.end());
  return gptq_config(usual, rounded, dense);
}

std::vector<Candidate> candidates_of(const Checkpoint& dense) {
  std::vector<Candidate> candidates;
  for (const auto& [name, tensor] : dense.tensors()) {
    const auto [module, member] = split_last(name);
    const Tensor& outline = tensor.outline;
    if (member != "weight") {
      if (outline.shape().size() > 1) candidates.push_back({name});
    } else if (!is_float_matrix(outline) || dense.is_router(module) ||
               has_tensors_of_its_own(dense, module)) {
      candidates.push_back({std::string(module)});
    } else {
      candidates.push_back(
          {std::string(module), Candidate::Kind::kLinear, outline.dim(0), outline.dim(1)});
    }
  }
  return candidates;
}

LayerChoice choose_layers(const std::vector<Candidate>& candidates, const ModelFacts& model,
                          const RoundingScheme& usual, const LayerRules& rules) {
  std::vector<std::string_view> names(candidates.size());
  std::ranges::transform(candidates, names.begin(), &Candidate::module);
  rules.check_each_matches(names);
  const std::vector<Pattern> exceptions = exceptions_for(model);
  std::array<LayerChoice, 3> by_rank;
  for (const Candidate& layer : candidates) {
    const auto matches = [&](const Pattern& rule) { return rule.matches(layer.module); };
    if (layer.kind != Candidate::Kind::kLinear || std::ranges::any_of(exceptions, matches))
      continue;
    if (const std::optional<size_t> rank = rank_of(layer.module)) {
      add_layer(by_rank.at(*rank), layer, rules.scheme_for(layer.module, usual));
    }
  }
  const auto* const best = std::ranges::find_if(by_rank, [](const LayerChoice& choice) {
    return !choice.rounded.empty() || !choice.skipped.empty();
  });
  LayerChoice choice = best == by_rank.end() ? by_rank.front() : *best;
  for (const Candidate& layer : candidates) {
    if (layer.kind != Candidate::Kind::kRequired) continue;
    std::erase(choice.odd_sized, layer.module);
    add_layer(choice, layer, rules.scheme_for(layer.module, usual));
  }
  return choice;
}

}  // namespace bitkiln
