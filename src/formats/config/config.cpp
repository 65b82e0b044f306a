#include "formats/config/config.hpp"

#include <algorithm>
#include <charconv>

#include "base/error.hpp"
#include "formats/config/names.hpp"
#include "formats/config/rules.hpp"
#include "formats/readers/readers.hpp"
#include "weight/weight.hpp"

namespace bitkiln {
namespace {

bool is_awq_format(std::string_view format) {
  return is_one_of(format, {"gemm", "gemv", "gemv_fast", "llm-awq"});
}

// meta.quantizer is "gptqmodel:2.1.0", or a list with such an entry.
std::optional<int> gptqmodel_version(const Json& config) {
  const Json* meta = config.find("meta");
  const Json* quantizer = meta == nullptr ? nullptr : meta->find("quantizer");
  if (quantizer == nullptr) return std::nullopt;
  std::vector<std::string> entries{lower_case(quantizer->scalar)};
  for (const Json& item : quantizer->items) entries.push_back(lower_case(item.scalar));
  for (const std::string& entry : entries) {
    constexpr std::string_view kPrefix = "gptqmodel:";
    if (!entry.starts_with(kPrefix)) continue;
    const char* end = entry.data() + entry.size();
    const char* start = entry.data() + std::min(entry.find_first_of("0123456789"), entry.size());
    uint16_t major = 0;
    uint16_t minor = 0;
    const auto [dot, error] = std::from_chars(start, end, major);
    if (error != std::errc{}) {
      fail<FormatError>("meta.quantizer, \"{}\", has no version, on which the zero points depend",
                        abridged(entry));
    }
    if (dot != end) std::from_chars(dot + 1, end, minor);
    return 1000 * major + std::min<int>(minor, 999);
  }
  return std::nullopt;
}

void read_gptq_keys(const Json& config, Settings& settings) {
  if (!is_one_of(settings.format, {"gptq", "gptq_v2", "gptq_p"})) {
    fail<FormatError>("the GPTQ format \"{}\" is unknown; expected gptq, gptq_v2 or gptq_p",
                      settings.format);
  }
  settings.gptqmodel_version = gptqmodel_version(config);
  const std::string rotation = word_at(config, {"rotation"}).value_or("");
  settings.rotated = is_one_of(rotation, {"hadamard", "random"});
  if (!settings.rotated && !is_one_of(rotation, {"", "false", "none"})) {
    fail<FormatError>("rotation is \"{}\"; expected hadamard or random", rotation);
  }
}

std::string modelopt_format_of(const std::string& algorithm) {
  if (algorithm.starts_with("fp8")) return "fp8";
  if (algorithm == "mxfp8") return "fp8";
  if (is_one_of(algorithm, {"nvfp4", "w4a16_nvfp4", "nvfp4_awq"})) return "nvfp4";
  if (is_one_of(algorithm, {"mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"})) return "mxfp4";
  if (is_one_of(algorithm, {"w4a16_awq", "w4a8_awq", "w8a16", "w8a8_sq_per_channel"})) return "int";
  fail<FormatError>(
      "ModelOpt's quant_algo \"{}\" is not supported; expected FP8, MXFP8, NVFP4, MXFP4, AWQ or "
      "8-bit integers, or a MIXED_PRECISION of them",
      algorithm);
}

// FP8_PB_WO has square blocks, whose side is called group_size.
void read_modelopt_block(const Json& object, Settings& settings) {
  const int64_t side = group_size_at(object, {"group_size"}).value_or(128);
  if (side < 1 || side > kMaxFeatures) {
    fail<FormatError>("FP8_PB_WO's group_size is {}; expected 1 to {}", side, kMaxFeatures);
  }
  // A grid does not tell the size of its blocks, since the last may be short.
  if (settings.block_columns != 0 && settings.block_columns != side) {
    fail<FormatError>("FP8_PB_WO has blocks of both {} and {}; expected one size",
                      settings.block_columns, side);
  }
  settings.block_channels = settings.block_columns = side;
}

// In mixed precision, a module's tensors tell which of the supported algorithms it has. The names
// in quantized_layers are not always the checkpoint's: one may stand for all of a block's experts.
void read_modelopt_keys(const Json& config, Settings& settings) {
  const Json* nested = config.find("quantization");
  const Json& keys = nested == nullptr ? config : *nested;
  const auto read_algorithm = [&](const Json& object) {
    const std::string algorithm = word_at(object, {"quant_algo"}).value_or("");
    if (algorithm == "fp8_pb_wo") read_modelopt_block(object, settings);
    return modelopt_format_of(algorithm);
  };
  const std::optional<std::string> label = word_at(keys, {"quant_algo"});
  if (label != "mixed_precision") {
    settings.format = read_algorithm(keys);
    if (settings.format == "int")
      settings.group_size = group_size_at(keys, {"group_size"}).value_or(-1);
    if (label == "mxfp8") {
      settings.block_channels = 1;
      settings.block_columns = kMxGroup;
    }
    return;
  }
  const Json* layers = keys.find("quantized_layers");
  if (layers == nullptr) fail<FormatError>("MIXED_PRECISION needs quantized_layers");
  for (const Json& layer : layers->items) read_algorithm(layer);
  settings.format = "mixed";
  settings.group_size = -1;
}

bool names_auto_round(std::string_view method) {
  return is_one_of(method, {"auto-round", "intel/auto-round"});
}

bool is_auto_round(const Json& config) {
  return names_auto_round(word_at(config, {"quant_method"}).value_or(""));
}

std::string_view usual_name_of(std::string_view method) {
  return method == "gptqmodel" ? "gptq" : method == "fbgemm_fp8" ? "fp8" : method;
}

// Quark can label its integers as AWQ's even if they are signed, or in another order.
void expect_plain_awq(const Json& config) {
  const std::optional<std::string> packing = word_at(config, {"pack_method"});
  if (!packing || (packing == "reorder" && flag_at(config, {"zero_point"}) != false)) return;
  fail<FormatError>(
      "Quark's AWQ is supported only with zero points and the pack_method reorder; export it with "
      "the custom_mode quark");
}

void refuse_other_layouts(const Json& config, std::string_view method, std::string_view format) {
  const bool marlin = flag_at(config, {"is_marlin_format"}).value_or(false);
  for (const std::string_view name : {method, format, std::string_view(marlin ? "marlin" : "")}) {
    // GPTQModel has layouts of its own under the names of these two methods.
    const bool is_foreign = is_one_of(name, {"gguf", "bitsandbytes"}) && name != method;
    if (is_one_of(name, {"marlin", "bitblas"}) || is_foreign) {
      fail<FormatError>("the {} layout is not supported; use a checkpoint in one of {}", name,
                        list_methods());
    }
  }
}

Settings identify(const Json& config, std::string_view source) {
  Settings settings;
  std::string& method = settings.method;
  std::string format = word_at(config, {"format", "version", "checkpoint_format"}).value_or("");
  method = word_at(config, {"quant_method", "method"}).value_or("");
  refuse_other_layouts(config, method, format);
  if (method.empty() && config.find("load_in_4bit") != nullptr) method = "bitsandbytes";
  settings.names_method = !method.empty();
  if (word_at(config, {"backend"}) == "llm-awq") {
    method = "awq";
    format = "llm-awq";
  }
  if (method.empty() && config.find("quant_algo") != nullptr) method = "modelopt";
  if (method.empty()) method = is_awq_format(format) ? "awq" : "gptq";
  method = std::string(usual_name_of(method));

  settings.format = method;
  if (method == "gptq") {
    if (!format.empty()) settings.format = format;
    read_gptq_keys(config, settings);
  } else if (method == "awq") {
    settings.format = is_awq_format(format) ? format : "gemm";
    expect_plain_awq(config);
  } else if (method == "modelopt") {
    read_modelopt_keys(config, settings);
  } else if (!has_a_reader(method)) {
    fail<FormatError>("the method \"{}\" is not supported; expected one of {}", method,
                      list_methods());
  }

  const std::optional<std::string> other = word_at(config, {"checkpoint_format"});
  if (is_one_of(method, {"gptq", "awq"}) && config.find("format") != nullptr && other &&
      other != format) {
    warn(text("{}: format is \"{}\" but checkpoint_format is \"{}\"; following format", source,
              format, *other));
  }
  return settings;
}

// "-:PATTERN" leaves modules unquantized; "+:PATTERN" and "PATTERN" override settings.
void read_dynamic(const Json& config, ConfigRules& rules) {
  const Json* dynamic = config.find("dynamic");
  if (dynamic == nullptr || dynamic->is(Json::Kind::kBool)) return;
  if (!dynamic->is(Json::Kind::kObject)) {
    fail<FormatError>("dynamic is {}; expected an object of rules", dynamic->describe());
  }
  for (const Json& rule : dynamic->items) {
    const std::string_view key = rule.key;
    if (key.starts_with("-:")) {
      rules.add_pattern(key.substr(2), nullptr);
    } else if (rule.is(Json::Kind::kObject)) {
      const auto settings = std::make_shared<Settings>(rules.otherwise);
      read_layout(rule, *settings);
      rules.add_pattern(key.substr(key.starts_with("+:") ? 2 : 0), settings);
    } else if (!rule.is(Json::Kind::kNull)) {
      fail<FormatError>("the dynamic rule \"{}\" is {}; expected an object", abridged(key),
                        rule.describe());
    }
  }
}

// One width of 5, 6 or 7 makes the whole checkpoint planar, whatever its label.
bool is_planar(const ConfigRules& rules) {
  const auto needs_planes = [](const Settings& settings) {
    return settings.method == "gptq" && settings.bits >= 5 && settings.bits <= 7;
  };
  return needs_planes(rules.otherwise) ||
         std::ranges::any_of(rules.patterns,
                             [&](const auto& rule) { return needs_planes(*rule.second); });
}

}  // namespace

void read_layout(const Json& object, Settings& settings) {
  if (is_one_of(settings.method, {"fp8", "modelopt"})) {
    read_block_size(object, "weight_block_size", settings);
    settings.float_label = word_at(object, {"format", "fmt"}).value_or(settings.float_label);
    if (const auto semantics = word_at(object, {"weight_scale_semantics"})) {
      settings.inverse_scales = semantics == "inverse";
    }
  }
  // The other methods' tensors tell all; in EXL2 and EXL3, `bits` is a fractional average.
  if (!is_one_of(settings.method, {"gptq", "awq", "qqq", "paroquant"})) return;
  settings.bits = bits_at(object, {"bits", "w_bit", "wbits"}).value_or(settings.bits);
  settings.group_size =
      group_size_at(object, {"group_size", "q_group_size"}).value_or(settings.group_size);
  if (const auto symmetric = flag_at(object, {"sym"})) {
    settings.symmetric = symmetric;
  } else if (const auto zero_point = flag_at(object, {"zero_point"})) {
    settings.symmetric = !*zero_point;
  }
  if (settings.method == "gptq") {
    // Static groups are formed before the inputs are reordered, so they stay consecutive.
    const Json* meta = object.find("meta");
    for (const Json* holder : {meta, &object}) {
      if (holder == nullptr) continue;
      settings.static_groups = flag_at(*holder, {"static_groups"}).value_or(settings.static_groups);
    }
    settings.scattered_groups = flag_at(object, {"desc_act"}).value_or(settings.scattered_groups) &&
                                !settings.static_groups;
  }
  if (const auto name = word_at(object, {"pack_dtype"})) {
    const std::string type = name->starts_with("torch.") ? name->substr(6) : *name;
    if (!is_one_of(type, {"int8", "int16", "int32", "int64"})) {
      fail<FormatError>("pack_dtype is \"{}\"; expected int8, int16, int32 or int64", *name);
    }
    settings.word_type = dtype_named(type);
  }
}

bool is_known_method(std::string_view name) {
  return names_auto_round(name) || has_a_reader(usual_name_of(name));
}

Config Config::parse(std::string_view json, std::string_view source) {
  if (std::ssize(json) > kMaxConfigBytes) {
    fail<FormatError>("{} has {} bytes, above the limit of {}", source, json.size(),
                      kMaxConfigBytes);
  }
  const Json object = parse_json_object(json, source);
  const auto rules = std::make_shared<ConfigRules>();
  try {
    if (!is_auto_round(object)) rules->otherwise = identify(object, source);
    if (is_auto_round(object)) {
      parse_auto_round(object, *rules);
    } else if (rules->otherwise.method == "compressed-tensors") {
      parse_compressed_tensors(object, *rules);
    } else if (rules->otherwise.method == "mlx") {
      parse_mlx(object, *rules);
    } else if (rules->otherwise.method == "quark") {
      parse_quark(object, *rules);
    } else {
      read_layout(object, rules->otherwise);
      read_dynamic(object, *rules);
      rules->planar = is_planar(*rules);
    }
  } catch (const FormatError& error) {
    fail<FormatError>("{}: {}", source, error.what());
  }
  Config config;
  config.rules_ = rules;
  return config;
}

const std::string& Config::method() const { return rules_->otherwise.method; }

Settings Config::settings(std::string_view module) const {
  Settings settings = rules_->settings_of(module);
  if (rules_->planar) settings.format = "gptq_p";
  settings.rotated = settings.rotated && module.ends_with("mlp.down_proj");
  settings.transforms = transforms_of(module, true);
  return settings;
}

bool Config::has_transforms() const { return !rules_->transform_tensors.empty(); }

std::vector<OnlineTransform> Config::transforms_of(std::string_view module, bool is_linear) const {
  std::vector<OnlineTransform> transforms;
  for (const auto& rule : rules_->transforms) {
    if (rule->targets.contains(module, is_linear) && !rule->ignored.contains(module, is_linear)) {
      transforms.push_back(rule->transform);
    }
  }
  return transforms;
}

bool Config::is_transform_tensor(std::string_view name) const {
  return std::ranges::any_of(rules_->transform_tensors,
                             [&](const std::string& end) { return name.ends_with(end); });
}

}  // namespace bitkiln
