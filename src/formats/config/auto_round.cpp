#include <memory>

#include "base/error.hpp"
#include "formats/config/rules.hpp"

// AutoRound stores tensors as other tools do, and names them in packing_format. extra_config has
// the settings of modules that differ, by name or by pattern.
namespace bitkiln {
namespace {
namespace auto_round_config {

// Its floats are in compressed-tensors' formats.
void read_float_type(const Json& object, Settings& settings) {
  const bool was_mx = settings.format.starts_with("mx");
  const std::string type = word_at(object, {"data_type"}).value_or(was_mx ? "mx_fp" : "nv_fp");
  settings.bits = bits_at(object, {"bits"}).value_or(settings.bits);
  settings.group_size = group_size_at(object, {"group_size"}).value_or(settings.group_size);
  if (type.starts_with("mx_fp")) {
    settings.format = settings.bits == 8 ? "mxfp8-quantized" : "mxfp4-pack-quantized";
  } else if (type.starts_with("nv_fp")) {
    settings.format = "nvfp4-pack-quantized";
  } else {
    fail<FormatError>("AutoRound's data_type \"{}\" is not supported as llm_compressor", type);
  }
  settings.float_codes = true;
  settings.symmetric = true;
  settings.strategy = "group";
}

void read_scheme(const Json& object, Settings& settings) {
  for (const char* key : {"rotation_config", "hadamard_config"}) {
    const Json* rotation = object.find(key);
    if (rotation != nullptr && !(rotation->items.empty() && rotation->scalar.empty())) {
      fail<FormatError>("AutoRound's {} is not supported: {}", key, rotation->describe());
    }
  }
  if (settings.method == "compressed-tensors") return read_float_type(object, settings);
  if (const std::string type = word_at(object, {"data_type"}).value_or("int"); type != "int") {
    fail<FormatError>("AutoRound's data_type \"{}\" is not supported as {}", type, settings.method);
  }
  read_layout(object, settings);
}

}  // namespace auto_round_config
}  // namespace

void parse_auto_round(const Json& config, ConfigRules& rules) {
  Settings& usual = rules.otherwise;
  usual.names_method = true;
  const std::string packing = word_at(config, {"packing_format", "backend"}).value_or("");
  if (packing == "auto_round:auto_gptq") {
    usual.method = usual.format = "gptq";
  } else if (is_one_of(packing, {"auto_round", "auto_round:gptqmodel"})) {
    usual.method = "gptq";
    usual.format = "gptq_v2";
  } else if (packing == "auto_round:auto_awq") {
    usual.method = "awq";
    usual.format = "gemm";
  } else if (packing == "auto_round:llm_compressor") {
    usual.method = "compressed-tensors";
  } else {
    fail<FormatError>(
        "AutoRound's packing_format \"{}\" is not supported; expected auto_round, alone or with "
        "auto_gptq, gptqmodel, auto_awq or llm_compressor",
        packing);
  }
  auto_round_config::read_scheme(config, usual);

  const Json* extra = config.find("extra_config");
  if (extra == nullptr) return;
  for (const Json& rule : extra->items) {
    const Json* bits = rule.find("bits");
    if (bits != nullptr && bits->integer() >= 16) continue;  // its tensors show that it is dense
    const auto settings = std::make_shared<Settings>(usual);
    auto_round_config::read_scheme(rule, *settings);
    if (rule.key.find_first_of("*+?^$()[]{}|\\") == std::string::npos) {
      rules.names[rule.key] = settings;
    } else {
      rules.add_pattern(text(".*?(?:{})", rule.key), settings);
    }
  }
}

}  // namespace bitkiln
