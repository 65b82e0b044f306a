#include <map>
#include <memory>

#include "base/error.hpp"
#include "formats/config/rules.hpp"

// config_groups maps names to {targets, weights, format}. A target, or an entry of ignore, is a
// module's name, "re:" and a pattern, or a class. Ignore wins; then names, then patterns in
// alphabetical order, then classes.
namespace bitkiln {
namespace {

std::string checked_format(const std::string& format) {
  if (is_one_of(format, {"mixed-precision", "dense"})) return {};
  if (!is_one_of(format,
                 {"", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                  "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"})) {
    fail<FormatError>("the compressed-tensors format \"{}\" is not supported", format);
  }
  return format;
}

void refuse_sparsity(const Json& config) {
  // A sparsity_config of the format "dense" only reports that many weights are zero.
  const Json* sparsity = config.find("sparsity_config");
  const std::string format = sparsity == nullptr ? "" : word_at(*sparsity, {"format"}).value_or("");
  if (!is_one_of(format, {"", "dense"})) {
    fail<FormatError>("the sparse format \"{}\" is not supported", format);
  }
}

Settings settings_of(const Json& group, const Json& weights, Settings settings) {
  if (const auto format = word_at(group, {"format"})) settings.format = checked_format(*format);
  settings.skipped = false;
  settings.bits = bits_at(weights, {"num_bits"}).value_or(8);
  settings.symmetric = flag_at(weights, {"symmetric"}).value_or(true);
  const std::string type = word_at(weights, {"type"}).value_or("int");
  if (!is_one_of(type, {"int", "float"})) {
    fail<FormatError>("type is \"{}\"; expected int or float", type);
  }
  settings.float_codes = type == "float";

  const std::optional<int64_t> group_size = group_size_at(weights, {"group_size"});
  const char* implied = group_size == -1 ? "channel" : "group";
  settings.strategy = word_at(weights, {"strategy"}).value_or(group_size ? implied : "tensor");
  if (settings.strategy == "tensor_group") settings.strategy = "group";
  settings.group_size = -1;
  if (settings.strategy == "group") {
    if (!group_size) fail<FormatError>("the strategy \"group\" needs a group_size");
    settings.group_size = *group_size;
    const Json* order = weights.find("actorder");
    settings.scattered_groups =
        order != nullptr && is_one_of(lower_case(order->scalar), {"group", "dynamic", "true"});
  } else if (settings.strategy == "block") {
    read_block_size(weights, "block_structure", settings);
    if (settings.block_columns == 0) {
      fail<FormatError>("the strategy \"block\" needs a block_structure");
    }
    settings.group_size = settings.block_columns;
  } else if (!is_one_of(settings.strategy, {"tensor", "channel"})) {
    fail<FormatError>("strategy is \"{}\"; expected tensor, channel, group, tensor_group or block",
                      settings.strategy);
  }
  return settings;
}

}  // namespace

void parse_compressed_tensors(const Json& config, ConfigRules& rules) {
  refuse_sparsity(config);
  parse_transforms(config, rules);
  rules.otherwise.format = checked_format(word_at(config, {"format"}).value_or(""));
  rules.otherwise.skipped = true;
  const Settings skipped = rules.otherwise;

  std::map<std::string_view, ConfigRules::Shared> patterns;
  ConfigRules::Shared embeddings;
  const Json no_groups;
  const Json* groups = config.find("config_groups");
  for (const Json& group : (groups == nullptr ? no_groups : *groups).items) {
    const Json* weights = group.find("weights");
    if (weights == nullptr) continue;  // it quantizes only activations
    const auto settings = std::make_shared<const Settings>(settings_of(group, *weights, skipped));
    for (const std::string_view target : names_at(group, "targets")) {
      if (target.starts_with(kPatternPrefix)) {
        patterns[target.substr(kPatternPrefix.size())] = settings;
      } else if (target == "Linear") {
        rules.otherwise = *settings;
      } else if (target == "Embedding") {
        embeddings = settings;
      } else {
        rules.names[std::string(target)] = settings;
      }
    }
  }
  for (const auto& [pattern, settings] : patterns) rules.add_pattern(pattern, settings);
  if (embeddings) rules.add_pattern(kEmbeddings, embeddings);

  for (const std::string_view name : names_at(config, "ignore")) {
    if (name.starts_with(kPatternPrefix) || name == "Linear") {
      rules.add_pattern(name == "Linear" ? "" : name.substr(kPatternPrefix.size()), nullptr);
    } else {
      rules.skipped_names.emplace(name);
    }
  }
}

}  // namespace bitkiln
