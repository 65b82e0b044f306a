#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/dtype.hpp"

namespace bitkiln {

// The type of a GGUF tensor. Each of its rows is a sequence of blocks.
struct GgmlType {
  int id = 0;
  std::string_view name;
  int block_columns = 1;
  int block_bytes = 0;
  std::optional<DType> dense = std::nullopt;  // if it is a plain number
};

// Null for an id that ggml did not have when this was written.
const GgmlType* find_ggml_type(int64_t id);

}  // namespace bitkiln
