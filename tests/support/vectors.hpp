#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "formats/read.hpp"
#include "weight/weight.hpp"

// The golden vectors of tests/data/vectors, each named as "gptq/v1_b4_g128_sym".
namespace bitkiln::testing {

struct LayerVector {
  TensorMap tensors;   // as the checkpoint has them, without the module's name
  std::string config;  // JSON; its rules apply to the name "layer"
  Weight weight;       // read from those two

  Tensor x;           // float16 [3, in_features]
  Tensor expected_y;  // float32 [3, out_features], bias included

  // [out_features, in_features] of float16 or float32; absent in the captures from a GPU.
  Tensor expected_weight;
  double weight_tolerance = 0;  // 0: the weight, rounded to that type, is equal
};

std::filesystem::path test_data(std::string_view relative_path);

// Sorted. The first takes any folder; the second lists every layer of every format.
std::vector<std::string> vectors_in(std::string_view folder);
std::vector<std::string> layer_vectors();

LayerVector load_layer_vector(std::string_view name);

// For vectors of the other kinds: all their tensors, and one entry of their metadata ("" if none).
TensorMap vector_tensors(std::string_view name);
std::string vector_metadata(std::string_view name, std::string_view key);

// A vector's name as GoogleTest accepts it: "gptq_v1_b4_g128_sym".
std::string test_name_of(std::string vector_name);

}  // namespace bitkiln::testing
