#include "formats/config/config.hpp"

#include <algorithm>
#include <charconv>

#include "base/error.hpp"
#include "formats/config/rules.hpp"
#include "formats/readers/readers.hpp"

namespace bitkiln {
namespace {

bool is_awq_format(std::string_view format) {
  return is_one_of(format, {"gemm", "gemv", "gemv_fast", "llm-awq"});
}

// The keys that a `dynamic` rule may override.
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

std::string modelopt_format(const Json& config) {
  const Json* nested = config.find("quantization");
  const std::string algorithm =
      word_at(nested == nullptr ? config : *nested, {"quant_algo"}).value_or("");
  if (algorithm.starts_with("fp8")) return "fp8";
  if (algorithm != "nvfp4") {
    fail<FormatError>("ModelOpt's quant_algo \"{}\" is not supported; expected FP8 or NVFP4",
                      algorithm);
  }
  return algorithm;
}

void refuse_other_layouts(const Json& config, std::string_view method, std::string_view format) {
  const bool marlin = flag_at(config, {"is_marlin_format"}).value_or(false);
  const bool bitsandbytes = config.find("load_in_4bit") != nullptr && method.empty();
  for (const std::string_view name : {method, format, std::string_view(marlin ? "marlin" : ""),
                                      std::string_view(bitsandbytes ? "bitsandbytes" : "")}) {
    if (is_one_of(name, {"marlin", "bitblas", "gguf", "bitsandbytes"})) {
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
  settings.names_method = !method.empty();
  if (word_at(config, {"backend"}) == "llm-awq") {
    method = "awq";
    format = "llm-awq";
  }
  if (method.empty() && config.find("quant_algo") != nullptr) method = "modelopt";
  if (method.empty()) method = is_awq_format(format) ? "awq" : "gptq";
  if (method == "gptqmodel") method = "gptq";

  settings.format = method;
  if (method == "gptq") {
    if (!format.empty()) settings.format = format;
    read_gptq_keys(config, settings);
  } else if (method == "awq") {
    settings.format = is_awq_format(format) ? format : "gemm";
  } else if (method == "modelopt") {
    settings.format = modelopt_format(config);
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

Config Config::parse(std::string_view json, std::string_view source) {
  if (std::ssize(json) > kMaxConfigBytes) {
    fail<FormatError>("{} has {} bytes, above the limit of {}", source, json.size(),
                      kMaxConfigBytes);
  }
  const Json object = parse_json_object(json, source);
  const auto rules = std::make_shared<ConfigRules>();
  try {
    rules->otherwise = identify(object, source);
    if (rules->otherwise.method == "compressed-tensors") {
      parse_compressed_tensors(object, *rules);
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
  return settings;
}

}  // namespace bitkiln
