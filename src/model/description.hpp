#pragma once

#include <functional>
#include <string_view>

#include "model/model.hpp"

// A model, its state and a request as JSON, in which an array is its address, dtype and shape. The
// dataclasses of python/bitkiln/_decoder.py name the fields. Reading checks that all sizes agree.
namespace bitkiln::model {

// What a layout's id stands for.
struct PackedLayout {
  const Backend* backend;
  int64_t inputs;
  int64_t outputs;
  int64_t bytes;
};

using FindLayout = std::function<PackedLayout(int64_t id)>;

Model read_model(std::string_view json, const FindLayout& find_layout);
State read_state(std::string_view json, const Model& model);
Request read_request(std::string_view json, const Model& model, const State& state);

}  // namespace bitkiln::model
