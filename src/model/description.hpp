#pragma once

#include <functional>
#include <string_view>

#include "model/model.hpp"

// A model, its state and a request as JSON, in which an array is its address, dtype and shape. The
// dataclasses of _binding/decoder.py name the fields. Reading checks that all sizes agree.
namespace bitkiln::model {

// What a layer type's id stands for.
struct PackedType {
  const Backend* backend;
  int64_t inputs;
  int64_t outputs;
  int64_t bytes;
};

using FindLayout = std::function<PackedType(int64_t id)>;

Model read_model(std::string_view json, const FindLayout& find_layer_type);
State read_state(std::string_view json, const Model& model);
Request read_request(std::string_view json, const Model& model, const State& state);

}  // namespace bitkiln::model
