#include "support/vectors.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "formats/containers/safetensors.hpp"

namespace bitkiln::testing {
namespace {

Safetensors open_vector(std::string_view name) {
  return open_safetensors(test_data(text("vectors/{}.safetensors", name)));
}

// A capture from a GPU has no config, and no prefix to set the layer's tensors apart.
void read_capture(std::string_view name, const TensorMap& all, LayerVector& vector) {
  for (const char* member : {"trellis", "suh", "svh", "mcg", "mul1", "B", "s_channel", "s_group"}) {
    if (all.contains(member)) vector.tensors[member] = all.at(member);
  }
  const std::string group_size = vector_metadata(name, "group_size");
  vector.config = text(R"({{"quant_method": "{}", "group_size": {}}})",
                       vector_metadata(name, "format"), group_size.empty() ? "null" : group_size);
  vector.expected_y = all.at("y").to_float();
}

}  // namespace

std::filesystem::path test_data(std::string_view relative_path) {
  // The variable serves test programs that run away from the tree they were built in.
  const std::string moved = environment("BITKILN_TEST_DATA");
  return std::filesystem::path(moved.empty() ? BITKILN_TEST_DATA : moved) / relative_path;
}

std::vector<std::string> vectors_in(std::string_view folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(test_data("vectors") / folder)) {
    names.push_back(text("{}/{}", folder, entry.path().stem().native()));
  }
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> layer_vectors() {
  std::vector<std::string> names;
  for (const char* folder :
       {"awq", "bitsandbytes", "compressed-tensors", "exl2", "exl3-cpu", "exl3-half", "exl3", "fp4",
        "fp8", "gguf", "gptq", "mlx", "modelopt", "paroquant", "quark", "qqq-gpu", "qqq"}) {
    std::ranges::copy(vectors_in(folder), std::back_inserter(names));
  }
  return names;
}

TensorMap vector_tensors(std::string_view name) {
  TensorMap tensors;
  for (const auto& [key, tensor] : open_vector(name).tensors) tensors[key] = tensor.load();
  return tensors;
}

std::string vector_metadata(std::string_view name, std::string_view key) {
  return open_vector(name).metadata[std::string(key)];
}

LayerVector load_layer_vector(std::string_view name) {
  constexpr std::string_view kPrefix = "layer.";
  const TensorMap all = vector_tensors(name);
  LayerVector vector;
  vector.x = all.at("x");
  if (all.contains("expected.y")) {
    for (const auto& [key, tensor] : all) {
      if (key.starts_with(kPrefix)) vector.tensors[key.substr(kPrefix.size())] = tensor;
    }
    vector.config = vector_metadata(name, "quantization_config");
    vector.expected_y = all.at("expected.y");
    vector.expected_weight = all.at("expected.weight");
    vector.weight_tolerance = std::stod(vector_metadata(name, "weight_tolerance"));
  } else {
    read_capture(name, all, vector);
  }
  vector.weight = read_weight(vector.tensors, Config::parse(vector.config), "layer", one_thread());
  return vector;
}

std::string test_name_of(std::string vector_name) {
  std::ranges::replace_if(
      vector_name, [](char letter) { return letter == '/' || letter == '-'; }, '_');
  return vector_name;
}

}  // namespace bitkiln::testing
