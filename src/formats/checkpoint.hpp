#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "formats/config/config.hpp"
#include "formats/config/model_facts.hpp"
#include "formats/containers/safetensors.hpp"
#include "formats/read.hpp"

namespace bitkiln {

struct Module;

// A model on disk: its safetensors or GGUF files, mapped into memory, and its quantization config.
// Any number of threads may read from one, and what they read may outlive it.
class Checkpoint {
 public:
  // `path` is the model's directory, a GGUF file, or one safetensors file, whose config lies beside
  // it. Only headers are read. A dense model opens too, and has no modules. `files`, if any, are
  // the ones of the directory that hold the model, relative to it.
  explicit Checkpoint(const std::filesystem::path& path,
                      const std::vector<std::string>& files = {});

  // The quantization config as a JSON object, from whichever file has it; "{}" if none does.
  const std::string& config_json() const { return config_json_; }

  // Both are empty unless the model is a GGUF file. See gguf_model.hpp for how it is presented.
  struct GgufOrigin {
    std::filesystem::path file;
    std::string model_config;  // what config.json would hold
  };
  const GgufOrigin& gguf() const { return gguf_; }

  const ModelFacts& model() const { return model_; }

  // The quantized modules, sorted by name. Experts that are stacked in one parameter, such as
  // `mlp.experts.down_proj_blocks`, are listed one by one, as `mlp.experts.0.down_proj`.
  const std::vector<std::string>& modules() const { return module_names_; }
  bool has_module(std::string_view module) const { return modules_.contains(module); }

  ModuleSummary summarize(std::string_view module) const;
  Weight read(std::string_view module, const Threads& threads,
              const ReadOptions& options = {}) const;

  // Every tensor by its full name, and the full names of those that make up a module.
  const StoredTensors& tensors() const { return tensors_; }
  std::vector<std::string> tensor_names(std::string_view module) const;

  // Whether the module, quantized or not, chooses experts.
  bool is_router(std::string_view module) const;

  // Whether the tensor is on the list of those that a model need not use, or is the matrix of an
  // online transform. Layers share those, so they are among no module's tensor_names().
  bool may_stay_unused(std::string_view name) const;
  bool is_transform_tensor(std::string_view name) const;

  // Throws a FormatError if the module has a tensor that read() passes over and that may matter.
  // It is for callers who take the weight for the whole module.
  void check_is_plain_layer(std::string_view module) const;

  // Throws a FormatError that names a tensor which belongs to a quantization, or lies within a
  // quantized module, but which no reader takes. It is all that can be told without the model's
  // code.
  void check_nothing_is_left() const;

  // A module's tensors are those whose names begin with `prefix` ("mlp.up_proj." or, for a
  // parameter, "mlp.experts.down_proj_"), or one expert's entry of each.
  struct Place {
    std::string prefix;
    int64_t expert = 0;
    int64_t experts = 0;  // 0 if the tensors are not stacked
    // The dense tensor that this stands for is [K, N]. So are the codes, if they are FP8.
    bool is_transposed = false;

    // That dense tensor's name.
    std::string dense_name() const;
  };
  const Place& place_of(std::string_view module) const;

  // The directory that holds the model's other files.
  const std::filesystem::path& directory() const { return directory_; }

 private:
  void find_modules();
  void find_transforms();
  void add_transform_matrices(std::string_view name, Module& module) const;
  void add_parameter(std::string_view name, Place place);
  bool has_transposed_experts(std::string_view stack, const Tensor& codes) const;
  void orient_conv1d_layers();
  bool has_tensors_under(const std::string& prefix) const;

  // From the names within the module to the full ones.
  std::map<std::string, std::string> members_of(std::string_view module) const;
  Module module_of(std::string_view module, const ReadOptions& options) const;

  std::string path_;
  std::filesystem::path directory_;
  std::string config_json_;
  Config config_;
  ModelFacts model_;
  GgufOrigin gguf_;
  StoredTensors tensors_;
  std::map<std::string, Place, std::less<>> modules_;
  std::vector<std::string> module_names_;
  std::vector<std::string> transform_tensors_;
};

// Throws a FormatError unless the file is a JSON object within the limits of a config.
void check_config_file(const std::filesystem::path& path);

}  // namespace bitkiln
