#include "formats/checkpoint.hpp"

#include <optional>
#include <set>
#include <system_error>
#include <utility>

#include "base/error.hpp"
#include "formats/containers/mapped_file.hpp"
#include "formats/json.hpp"
#include "formats/readers/module.hpp"
#include "formats/tensor_names.hpp"

namespace bitkiln {
namespace {

namespace fs = std::filesystem;

struct FoundConfig {
  Json object;
  std::string source;
};

std::optional<FoundConfig> read_json_file(const fs::path& path) {
  if (!is_listed(path)) return std::nullopt;
  return FoundConfig{parse_json_object(map_file(path, kMaxConfigBytes).bytes, path.native()), path};
}

std::optional<FoundConfig> member_of(const std::optional<FoundConfig>& file, std::string_view key) {
  const Json* member = file ? file->object.find(key) : nullptr;
  if (member == nullptr) return std::nullopt;
  if (!member->is(Json::Kind::kObject)) {
    fail<FormatError>("{}: {} is {}; expected an object", file->source, key, member->describe());
  }
  return FoundConfig{*member, file->source};
}

std::optional<FoundConfig> find_config(const fs::path& directory,
                                       const std::optional<FoundConfig>& model) {
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    if (auto file = read_json_file(directory / name)) return file;
  }
  if (auto found = member_of(model, "quantization_config")) return found;
  if (auto found = member_of(member_of(model, "text_config"), "quantization_config")) return found;
  auto found = member_of(read_json_file(directory / "hf_quant_config.json"), "quantization");
  if (found) {
    found->object.erase("quant_method");
    found->object.add("quant_method", Json::string("modelopt"));
  }
  return found;
}

// MLX has a config that could pass for GPTQ's, and keeps its codes in `weight`.
void refuse_mlx(const StoredTensors& tensors, std::string_view path) {
  for (const auto& [name, tensor] : tensors) {
    if (!has_type(tensor.outline, kWord32Types)) continue;
    const auto [module, member] = split_last(name);
    if (member == "weight" && tensors.contains(text("{}.scales", module))) {
      fail<FormatError>("{} is quantized in MLX's format ({}, for one), which is not supported",
                        path, module);
    }
  }
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& path, const std::vector<std::string>& files) : path_(path) {
  std::error_code ignored;
  const bool is_directory = fs::is_directory(path, ignored);
  if (!is_directory && !is_listed(path)) fail<FormatError>("{} does not exist", path_);
  if (!is_directory && lower_case(path.extension().native()) == ".gguf") {
    fail<FormatError>("{} is a GGUF file, and GGUF is not supported", path_);
  }
  directory_ = is_directory ? path : path.parent_path();
  const std::optional<FoundConfig> model = read_json_file(directory_ / "config.json");
  if (model) model_ = ModelFacts::parse(model->object);
  const std::optional<FoundConfig> found = find_config(directory_, model);
  config_json_ = found ? found->object.dump() : "{}";
  config_ = Config::parse(config_json_, found ? found->source : path_);
  if (!files.empty()) {
    tensors_ = open_safetensors_files(directory_, files);
  } else {
    tensors_ = is_directory ? open_safetensors_directory(path) : open_safetensors(path).tensors;
  }
  refuse_mlx(tensors_, path_);
  find_modules();

  for (const std::string& module : module_names_) {
    if (found || tensors_.contains(module + ".q_weight") ||
        tensors_.contains(module + ".trellis")) {
      continue;
    }
    fail<FormatError>(
        "{} has quantized tensors, in {} for one, but no quantization config: neither "
        "quantize_config.json nor a quantization_config in config.json",
        path_, module);
  }
}

ModuleSummary Checkpoint::summarize(std::string_view module) const {
  return summarize_module(module_of(module, {}), module);
}

Weight Checkpoint::read(std::string_view module, const Threads& threads,
                        const ReadOptions& options) const {
  return read_module(module_of(module, options), module, threads);
}

void Checkpoint::check_nothing_is_left() const {
  std::set<std::string> taken;
  for (const auto& [module, place] : modules_) {
    if (place.expert != 0) continue;
    check_is_plain_layer(module);
    for (std::string& name : tensor_names(module)) taken.insert(std::move(name));
  }
  for (const auto& [name, tensor] : tensors_) {
    if (!taken.contains(name) && belongs_to_a_quantization(name, tensor.outline) &&
        !may_stay_unused(name, model_)) {
      fail<FormatError>(
          "{}: {} is {}, and belongs to a quantization in a layout that is not supported", path_,
          name, tensor.outline.describe());
    }
  }
}

void check_config_file(const fs::path& path) { read_json_file(path); }

}  // namespace bitkiln
