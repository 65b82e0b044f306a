#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/config/pattern.hpp"
#include "formats/json.hpp"
#include "formats/writers/scheme.hpp"

namespace bitkiln {

// `usual`, with the bits, group_size and symmetric that a JSON object has.
RoundingScheme scheme_from(const Json& settings, RoundingScheme usual = {});

// The user's exceptions to one scheme. A pattern may match anywhere in a layer's name.
class LayerRules {
 public:
  LayerRules() = default;

  // From the members `skip`, a list of patterns, and `overrides`, from patterns to settings.
  explicit LayerRules(const Json& settings);

  // Nothing if the layer is skipped. Otherwise the first override that matches applies.
  std::optional<RoundingScheme> scheme_for(std::string_view layer,
                                           const RoundingScheme& usual) const;

  // A pattern that matches none of these is most likely mistyped, so this throws.
  void check_each_matches(const std::vector<std::string_view>& names) const;

 private:
  struct Rule {
    std::string source;
    Pattern pattern;
    std::optional<Json> settings;
  };

  void add(const std::string& source, std::optional<Json> settings);

  std::vector<Rule> rules_;
};

}  // namespace bitkiln
