#include "formats/checkpoint.hpp"

#include <optional>
#include <set>
#include <system_error>
#include <utility>

#include "base/error.hpp"
#include "formats/config/names.hpp"
#include "formats/containers/mapped_file.hpp"
#include "formats/gguf_model/gguf_model.hpp"
#include "formats/json.hpp"
#include "formats/mlx_model.hpp"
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
  for (const char* name : kQuantizersConfigFiles) {
    if (auto file = read_json_file(directory / name)) return file;
  }
  if (auto found = member_of(model, "quantization_config")) return found;
  if (auto found = member_of(member_of(model, "text_config"), "quantization_config")) return found;
  auto found = member_of(read_json_file(directory / kModelOptConfigFile), "quantization");
  if (found) {
    found->object.erase("quant_method");
    found->object.add("quant_method", Json::string("modelopt"));
  }
  return found;
}

std::optional<FoundConfig> mlx_config(const std::optional<FoundConfig>& model,
                                      std::string_view path) {
  std::optional<FoundConfig> found = member_of(model, "quantization");
  if (!found) found = member_of(model, "quantization_config");
  if (!found)
    fail<FormatError>("{} is in MLX's format, but no config.json gives its quantization", path);
  found->object.erase("quant_method");
  found->object.add("quant_method", Json::string("mlx"));
  return found;
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& path, const std::vector<std::string>& files) : path_(path) {
  std::error_code ignored;
  const bool is_directory = fs::is_directory(path, ignored);
  if (!is_directory && !is_listed(path)) fail<FormatError>("{} does not exist", path_);
  directory_ = is_directory ? path : path.parent_path();
  if (const fs::path gguf = files.empty() ? find_gguf(path) : ""; !gguf.empty()) {
    const Gguf file = open_gguf(gguf);
    GgufModel model = gguf_model_of(file, gguf.native());
    model_ = ModelFacts::parse(model.config);
    gguf_ = {file.path, model.config.dump()};
    tensors_ = std::move(model.tensors);
    config_json_ = R"({"quant_method": "gguf"})";
    config_ = Config::parse(config_json_);
    find_modules();
    return;
  }
  const std::optional<FoundConfig> model = read_json_file(directory_ / "config.json");
  if (model) model_ = ModelFacts::parse(model->object);
  std::optional<FoundConfig> found = find_config(directory_, model);
  const auto parse_config = [&] {
    config_json_ = found ? found->object.dump() : "{}";
    config_ = Config::parse(config_json_, found ? found->source : path_);
  };
  parse_config();
  if (!files.empty()) {
    tensors_ = open_safetensors_files(directory_, files);
  } else {
    tensors_ = is_directory ? open_safetensors_directory(path) : open_safetensors(path).tensors;
  }
  if (has_mlx_codes(tensors_)) {
    found = mlx_config(model, path_);
    parse_config();
    undo_mlx_conversion(tensors_, model_, path_);
  }
  find_modules();
  find_transforms();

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

bool Checkpoint::may_stay_unused(std::string_view name) const {
  return bitkiln::may_stay_unused(name, model_) || is_transform_tensor(name);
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
        !may_stay_unused(name)) {
      fail<FormatError>(
          "{}: {} is {}, and belongs to a quantization in a layout that is not supported", path_,
          name, tensor.outline.describe());
    }
  }
}

void check_config_file(const fs::path& path) { read_json_file(path); }

}  // namespace bitkiln
