#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/checkpoint.hpp"
#include "formats/json.hpp"
#include "formats/writers/safetensors_writer.hpp"

namespace bitkiln {

// The plan for rewriting a checkpoint, made from its headers. Its steps refer to the checkpoint,
// and each holds at most one tensor in memory.
struct Conversion {
  struct Step {
    int64_t bytes;  // that it reads, as a measure of progress
    std::function<void(SafetensorsWriter&, const Threads&)> run;
  };

  TensorMap outlines;  // of the new file's tensors
  std::vector<Step> steps;
  int64_t converted_modules = 0;
  std::vector<std::string> skipped_modules;  // linear layers that a quantization leaves dense

  std::optional<Json> model_config;  // the new config.json, if the checkpoint has one
  std::optional<Json> quantization_config;

  // Throws if the name is taken.
  void add_outline(const std::string& name, const Tensor& outline);
  void copy(const std::string& name, const StoredTensor& tensor);
};

// [out_features, in_features], by the name of a module.
using LayerShapes = std::map<std::string, Shape, std::less<>>;

// Every quantized module as a dense weight of `dtype`: by default the model's, or else float16.
// A module of a format that pads takes its size from `shapes`, or else from the model's config.
Conversion plan_dequantization(const Checkpoint& quantized, std::optional<DType> dtype,
                               const LayerShapes& shapes = {});

std::optional<Json> read_model_config(const Checkpoint& checkpoint);

}  // namespace bitkiln
