#include "quantize/layer_rules.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "quantize/grid_search.hpp"

namespace bitkiln {
namespace {

int64_t integer_at(const Json& settings, std::string_view key, int64_t otherwise) {
  const Json* value = settings.find(key);
  if (value == nullptr) return otherwise;
  const std::optional<int64_t> number = value->integer();
  if (!number || !std::in_range<int32_t>(*number)) {
    fail("{} is {}; expected an integer", key, value->describe());
  }
  return *number;
}

}  // namespace

RoundingScheme scheme_from(const Json& settings, RoundingScheme usual) {
  usual.bits = static_cast<int>(integer_at(settings, "bits", usual.bits));
  usual.group_size = integer_at(settings, "group_size", usual.group_size);
  if (const Json* value = settings.find("symmetric")) {
    const std::optional<bool> truth = value->truth();
    if (!truth) fail("symmetric is {}; expected true or false", value->describe());
    usual.symmetric = *truth;
  }
  check_scheme(usual);
  return usual;
}

LayerRules::LayerRules(const Json& settings) {
  if (const Json* skip = settings.find("skip")) {
    for (const Json& pattern : skip->items) add(pattern.scalar, std::nullopt);
  }
  if (const Json* overrides = settings.find("overrides")) {
    for (const Json& changes : overrides->items) add(changes.key, changes);
  }
}

void LayerRules::add(const std::string& source, std::optional<Json> settings) {
  const Pattern alone(source);  // so that an error quotes the user's own text
  if (settings) scheme_from(*settings);
  rules_.push_back({source, Pattern(text(".*?(?:{})", source)), std::move(settings)});
}

std::optional<RoundingScheme> LayerRules::scheme_for(std::string_view layer,
                                                     const RoundingScheme& usual) const {
  for (const Rule& rule : rules_) {
    if (!rule.pattern.matches(layer)) continue;
    return rule.settings ? std::optional(scheme_from(*rule.settings, usual)) : std::nullopt;
  }
  return usual;
}

void LayerRules::check_each_matches(const std::vector<std::string_view>& names) const {
  for (const Rule& rule : rules_) {
    const auto matches = [&](std::string_view name) { return rule.pattern.matches(name); };
    if (std::ranges::any_of(names, matches)) continue;
    fail("the pattern '{}' of {} matches no layer{}", rule.source,
         rule.settings ? "overrides" : "skip",
         names.empty() ? "" : text("; they have names like {}", names[names.size() / 2]));
  }
}

}  // namespace bitkiln
