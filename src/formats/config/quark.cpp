#include <memory>

#include "base/error.hpp"
#include "formats/config/rules.hpp"

// AMD Quark. A layer takes the first of `exclude`, layer_quant_config, layer_type_quant_config and
// global_quant_config that has it. The first two name layers by shell patterns.
namespace bitkiln {
namespace {
namespace quark_config {

std::string regex_of(std::string_view glob) {
  std::string regex;
  for (size_t i = 0; i < glob.size(); ++i) {
    const size_t close = glob[i] == '[' ? glob.find(']', i + 2) : std::string_view::npos;
    if (close != std::string_view::npos) {
      const bool is_negated = glob[i + 1] == '!';
      const size_t first = i + (is_negated ? 2 : 1);
      regex += text("[{}{}]", is_negated ? "^" : "", glob.substr(first, close - first));
      i = close;
    } else {
      regex += glob[i] == '*' ? ".*" : glob[i] == '?' ? "." : escaped(glob.substr(i, 1));
    }
  }
  return regex + "$";
}

void read_grouping(const Json& spec, Settings& settings) {
  const std::string scheme = word_at(spec, {"qscheme"}).value_or("");
  const std::string axis = word_at(spec, {"ch_axis"}).value_or("");
  settings.group_size = -1;
  if (scheme == "per_group" && is_one_of(axis, {"1", "-1"})) {
    settings.group_size = group_size_at(spec, {"group_size"}).value_or(-1);
    if (settings.group_size < 0) fail<FormatError>("per_group needs a positive group_size");
  } else if (scheme == "per_block") {
    read_block_size(spec, "block_size", settings);
  } else if (scheme != "per_tensor" && (scheme != "per_channel" || axis != "0")) {
    fail<FormatError>("weights {} with the ch_axis \"{}\" are not supported", scheme, axis);
  }
  settings.strategy = scheme.substr(std::string_view("per_").size());
}

// A list has the steps of a quantization in several. Of those, only NVFP4 is read.
Settings settings_of_weight(const Json& weight, Settings settings) {
  const bool has_steps = weight.is(Json::Kind::kArray) && !weight.items.empty();
  const Json& spec = has_steps ? weight.items.front() : weight;
  const std::string type = word_at(spec, {"dtype"}).value_or("");
  std::string scales = word_at(spec, {"scale_format"}).value_or("float32");
  const size_t steps = has_steps ? weight.items.size() : 1;
  if (steps == 2 && flag_at(weight.items[1], {"is_scale_quant"}) == true) {
    scales = word_at(weight.items[1], {"dtype"}).value_or("");
  } else if (steps != 1) {
    fail<FormatError>("Quark's weights that are rounded {} times are not supported", steps);
  }
  if (word_at(spec, {"zero_point_type"}) == "float32") {
    fail<FormatError>("Quark's zero points of the type float32 are not supported");
  }
  const bool is_integer =
      is_one_of(type, {"int2", "uint2", "int3", "int4", "uint4", "int8", "uint8"});
  const bool is_fp8 = is_one_of(type, {"fp8_e4m3", "fp8_e5m2"});
  if (is_integer || is_fp8 || type == "fp4") read_grouping(spec, settings);
  if (is_integer && scales == "float32" && settings.strategy != "block") {
    settings.format = type;
    settings.bits = type.back() - '0';
  } else if (is_fp8 && is_one_of(scales, {"float32", "e8m0"})) {
    settings.format = "fp8";
    settings.bits = 8;
    if (settings.strategy == "group") {
      settings.block_channels = 1;
      settings.block_columns = settings.group_size;
    }
  } else if (type == "fp4" && settings.group_size == 32 && scales == "e8m0") {
    settings.format = "mxfp4";
  } else if (type == "fp4" && settings.group_size == 16 && scales == "fp8_e4m3") {
    settings.format = "nvfp4";
  } else {
    fail<FormatError>(
        "Quark's weights of the type \"{}\" with {} scales are not supported; expected integers, "
        "FP8, MXFP4 or NVFP4",
        type, scales);
  }
  return settings;
}

Settings settings_of_layer(const Json* layer, Settings settings) {
  const Json* weight = layer == nullptr ? nullptr : layer->find("weight");
  settings.skipped = weight == nullptr;
  if (settings.skipped) return settings;
  if (layer->find("bias") != nullptr)
    fail<FormatError>("Quark's quantized biases are not supported");
  return settings_of_weight(*weight, settings);
}

}  // namespace quark_config
}  // namespace

void parse_quark(const Json& config, ConfigRules& rules) {
  const Json nothing;
  const auto member = [&](std::string_view key) -> const Json& {
    const Json* found = config.find(key);
    return found == nullptr ? nothing : *found;
  };
  if (word_at(member("export"), {"weight_format"}) == "fake_quantized") {
    fail<FormatError>("Quark's weight_format fake_quantized has no codes; export real_quantized");
  }
  const std::string packing = word_at(member("export"), {"pack_method"}).value_or("");
  if (!is_one_of(packing, {"order", "reorder"})) {
    fail<FormatError>("Quark's export.pack_method is \"{}\"; expected order or reorder", packing);
  }
  Settings shared = rules.otherwise;
  shared.has_awq_order = packing == "reorder";

  for (const Json& name : member("exclude").items) {
    if (name.scalar.find_first_of("*?[") == std::string::npos) {
      rules.skipped_names.insert(name.scalar);
    } else {
      rules.add_pattern(quark_config::regex_of(name.scalar), nullptr);
    }
  }
  for (const Json& layer : member("layer_quant_config").items) {
    rules.add_pattern(
        quark_config::regex_of(layer.key),
        std::make_shared<const Settings>(quark_config::settings_of_layer(&layer, shared)));
  }
  const Json* by_type = member("layer_type_quant_config").find("linear");
  rules.otherwise = quark_config::settings_of_layer(
      by_type != nullptr ? by_type : config.find("global_quant_config"), shared);
}

}  // namespace bitkiln
