#pragma once

#include <string_view>

#include "formats/containers/gguf.hpp"

namespace bitkiln {

// A GGUF file as the Transformers checkpoint that it was converted from.
struct GgufModel {
  Json config;  // what config.json would hold
  // Under Transformers' names, with experts one by one, and with the converter's changes undone. A
  // quantized matrix becomes the tensors that readers/ggml.cpp describes.
  StoredTensors tensors;
};

// Throws a FormatError that begins with `source` for an architecture, a setting or a tensor that we
// do not know.
GgufModel gguf_model_of(const Gguf& file, std::string_view source);

}  // namespace bitkiln
