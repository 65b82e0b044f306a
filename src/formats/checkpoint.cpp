#include "formats/checkpoint.hpp"

#include <optional>
#include <system_error>
#include <utility>

#include "core/error.hpp"
#include "formats/json.hpp"
#include "formats/mapped_file.hpp"
#include "formats/readers/module.hpp"

namespace bitkiln {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kBlocksSuffix = "_blocks";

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

std::optional<FoundConfig> find_config(const fs::path& directory) {
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    if (auto file = read_json_file(directory / name)) return file;
  }
  const std::optional<FoundConfig> model = read_json_file(directory / "config.json");
  if (auto found = member_of(model, "quantization_config")) return found;
  if (auto found = member_of(member_of(model, "text_config"), "quantization_config")) return found;
  auto found = member_of(read_json_file(directory / "hf_quant_config.json"), "quantization");
  if (found) {
    found->object.erase("quant_method");
    found->object.add("quant_method", Json::string("modelopt"));
  }
  return found;
}

// "a.b.c" is "a.b" and "c".
std::pair<std::string_view, std::string_view> split_last(std::string_view name) {
  const size_t dot = name.rfind('.');
  if (dot == std::string_view::npos) return {{}, name};
  return {name.substr(0, dot), name.substr(dot + 1)};
}

// Calls visit(full name, name within the module, tensor).
template <class Visit>
void for_each_member(const StoredTensors& tensors, const std::string& prefix, const Visit& visit) {
  // A parameter's tensors go by the names that those of a module's `weight` would have.
  if (prefix.ends_with('_')) {
    for (const std::string suffix : {"blocks", "scales", "bias"}) {
      const auto found = tensors.find(prefix + suffix);
      if (found == tensors.end()) continue;
      visit(found->first, suffix == "bias" ? suffix : "weight_" + suffix, found->second);
    }
    return;
  }
  for (auto entry = tensors.lower_bound(prefix);
       entry != tensors.end() && entry->first.starts_with(prefix); ++entry) {
    const std::string name = entry->first.substr(prefix.size());
    if (name.find('.') == std::string::npos) visit(entry->first, name, entry->second);
  }
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& path) : path_(path) {
  std::error_code ignored;
  const bool is_directory = fs::is_directory(path, ignored);
  if (!is_directory && !is_listed(path)) fail<FormatError>("{} does not exist", path_);
  directory_ = is_directory ? path : path.parent_path();
  const std::optional<FoundConfig> found = find_config(directory_);
  config_json_ = found ? found->object.dump() : "{}";
  config_ = Config::parse(config_json_, found ? found->source : path_);
  tensors_ = is_directory ? open_safetensors_directory(path) : open_safetensors(path).tensors;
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

void Checkpoint::find_modules() {
  for (const auto& [name, tensor] : tensors_) {
    const auto [module, member] = split_last(name);
    if (module.empty()) continue;
    if (marks_quantized_module(member, tensor.outline)) {
      // Only in compressed-tensors does a scale beside a dense weight still mean something.
      const auto weight = tensors_.find(std::string(module) + ".weight");
      if (member.starts_with("weight_scale") && config_.method() != "compressed-tensors" &&
          weight != tensors_.end() && has_type(weight->second.outline, kFloatTypes)) {
        continue;
      }
      modules_.try_emplace(modules_.end(), std::string(module), Place{std::string(module) + "."});
    } else if (member.ends_with(kBlocksSuffix) && has_type(tensor.outline, kFloat4Types)) {
      add_parameter(name.substr(0, name.size() - kBlocksSuffix.size()), tensor.outline);
    }
  }
  for (const auto& [name, place] : modules_) module_names_.push_back(name);
}

void Checkpoint::add_parameter(const std::string& parameter, const Tensor& blocks) {
  if (blocks.shape().size() != 4 || blocks.size() == 0) {
    modules_.try_emplace(parameter, Place{parameter + "_"});
    return;
  }
  if (std::ssize(modules_) + blocks.dim(0) > kMaxTensors) {
    fail<FormatError>("{} has more modules than the limit of {}", path_, kMaxTensors);
  }
  const auto [experts, projection] = split_last(parameter);
  for (int64_t expert = 0; expert < blocks.dim(0); ++expert) {
    modules_.try_emplace(text("{}.{}.{}", experts, expert, projection),
                         Place{parameter + "_", expert, blocks.dim(0)});
  }
}

const Checkpoint::Place& Checkpoint::place_of(std::string_view module) const {
  if (const auto found = modules_.find(module); found != modules_.end()) return found->second;
  if (const auto dense = tensors_.find(std::string(module) + ".weight"); dense != tensors_.end()) {
    fail<FormatError>("{} is not quantized in {}: its weight is {}", module, path_,
                      dense->second.outline.describe());
  }
  fail<FormatError>("{} has no quantized module named {}{}", path_, module,
                    modules_.empty() ? "" : "; its first is " + module_names_.front());
}

StoredTensors Checkpoint::tensors_of(std::string_view module) const {
  const Place& place = place_of(module);
  StoredTensors members;
  const auto add = [&](const std::string& full_name, const std::string& name, StoredTensor tensor) {
    if (place.experts != 0) {
      const Shape& shape = tensor.outline.shape();
      if (shape.empty() || shape.front() != place.experts) {
        fail<FormatError>("{}: {} is {}; expected {} experts on its first axis", module, full_name,
                          tensor.outline.describe(), place.experts);
      }
      tensor.outline = Tensor::outline(tensor.outline.dtype(), {shape.begin() + 1, shape.end()});
      tensor.data += place.expert * tensor.outline.bytes();
    }
    members[name] = std::move(tensor);
  };
  for_each_member(tensors_, place.prefix, add);
  return members;
}

std::vector<std::string> Checkpoint::tensor_names(std::string_view module) const {
  std::vector<std::string> names;
  for_each_member(tensors_, place_of(module).prefix,
                  [&](const std::string& full_name, const std::string& /*name*/,
                      const StoredTensor& /*tensor*/) { names.push_back(full_name); });
  return names;
}

ModuleSummary Checkpoint::summarize(std::string_view module) const {
  return summarize_module({tensors_of(module), config_.settings(module), {}}, module);
}

Weight Checkpoint::read(std::string_view module, const Threads& threads,
                        const ReadOptions& options) const {
  return read_module({tensors_of(module), config_.settings(module), options}, module, threads);
}

void check_config_file(const fs::path& path) { read_json_file(path); }

}  // namespace bitkiln
