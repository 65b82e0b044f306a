#include <algorithm>

#include "base/error.hpp"
#include "formats/config/rules.hpp"

// compressed-tensors' transform_config. Each of its config_groups has a type of matrix and a list
// of places to apply it. At weight_input and weight_output the stored weights have it already.
namespace bitkiln {
namespace {
namespace transform_config {

constexpr size_t kMaxOnlineTransforms = 16;

std::string location_of(const Json& place) { return word_at(place, {"location"}).value_or(""); }

void expect_hadamard(const Json& scheme) {
  const std::string type = word_at(scheme, {"type"}).value_or("");
  if (!is_one_of(type, {"hadamard", "random-hadamard"})) {
    fail<FormatError>(
        "the transform {} has the type \"{}\"; only hadamard and random-hadamard can be applied "
        "as the model runs",
        abridged(scheme.key), type);
  }
}

// One orthogonal matrix on both the queries and the keys leaves their products as they were.
void expect_to_cancel(const Json& config, const Json& scheme, const Json& place) {
  const auto same_but_for_location = [&](const Json& other) {
    const std::string location = location_of(other);
    return is_one_of(location, {"q_attn", "k_cache"}) && location != location_of(place) &&
           names_at(other, "targets") == names_at(place, "targets") &&
           names_at(other, "ignore") == names_at(place, "ignore") &&
           flag_at(other, {"inverse"}).value_or(false) ==
               flag_at(place, {"inverse"}).value_or(false);
  };
  const std::vector<Json>& places = scheme.find("apply")->items;
  if (flag_at(scheme, {"requires_grad"}) == true || config.find("kv_cache_scheme") != nullptr ||
      std::ranges::count_if(places, same_but_for_location) != 1) {
    fail<FormatError>(
        "the transform {} at {} is supported only if queries and keys share it, it is not learned, "
        "and the KV cache is not quantized",
        abridged(scheme.key), location_of(place));
  }
}

void list_modules(const Json& place, std::string_view key, ModuleSet& modules) {
  const auto listed = std::make_shared<const Settings>();
  modules.named.otherwise.skipped = true;
  for (const std::string_view name : names_at(place, key)) {
    if (name.starts_with(kPatternPrefix)) {
      modules.named.add_pattern(name.substr(kPatternPrefix.size()), listed);
    } else if (name == "Linear") {
      modules.has_every_linear = true;
    } else if (!name.empty() && name.front() >= 'A' && name.front() <= 'Z') {
      fail<FormatError>("a transform's {} has {}, but a checkpoint records no class but Linear",
                        key, abridged(name));
    } else {
      modules.named.names[std::string(name)] = listed;
    }
  }
}

void add_online_transform(const Json& scheme, const Json& place, ConfigRules& rules) {
  if (flag_at(scheme, {"randomize"}) == true) {
    fail<FormatError>("the transform {} has randomize set, whose permutations are not supported",
                      abridged(scheme.key));
  }
  auto rule = std::make_shared<TransformRule>();
  rule->transform = {.scheme = scheme.key,
                     .is_on_output = location_of(place) == "output",
                     .is_inverse = flag_at(place, {"inverse"}).value_or(false),
                     .is_random = word_at(scheme, {"type"}) != "hadamard" ||
                                  flag_at(scheme, {"requires_grad"}) == true,
                     .block = group_size_at(scheme, {"head_dim"}).value_or(-1)};
  list_modules(place, "targets", rule->targets);
  list_modules(place, "ignore", rule->ignored);
  rules.transforms.push_back(rule);
}

}  // namespace transform_config
}  // namespace

void parse_transforms(const Json& config, ConfigRules& rules) {
  const Json* transforms = config.find("transform_config");
  if (transforms == nullptr || transforms->items.empty()) return;
  const Json* schemes = transforms->find("config_groups");
  if (schemes == nullptr) {
    fail<FormatError>("transform_config has no config_groups: {}", transforms->describe());
  }
  size_t online = 0;
  for (const Json& scheme : schemes->items) {
    const Json* places = scheme.find("apply");
    if (places == nullptr) continue;
    for (const Json& place : places->items) {
      const std::string location = transform_config::location_of(place);
      if (is_one_of(location, {"weight_input", "weight_output"})) continue;
      if (++online > transform_config::kMaxOnlineTransforms) {
        fail<FormatError>("it has more transforms than the limit of {}",
                          transform_config::kMaxOnlineTransforms);
      }
      transform_config::expect_hadamard(scheme);
      if (is_one_of(location, {"input", "output"})) {
        transform_config::add_online_transform(scheme, place, rules);
      } else if (is_one_of(location, {"q_attn", "k_cache"})) {
        transform_config::expect_to_cancel(config, scheme, place);
        rules.transform_tensors.push_back(text(".{}_{}.perm", scheme.key, location));
      } else {
        fail<FormatError>("a transform's location is \"{}\", which is unknown", location);
      }
      rules.transform_tensors.push_back(text(".{}_{}.weight", scheme.key, location));
    }
  }
}

}  // namespace bitkiln
