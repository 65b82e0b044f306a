#pragma once

#include <cstdint>
#include <string_view>

#include "weight/weight.hpp"

// Where each of ggml's quantized types keeps the codes and scales of a block.
namespace bitkiln {

// One block's entries in the tables of a Weight. A pointer is null if the type has no such table.
struct BlockTables {
  uint8_t* scales;
  uint8_t* offsets;
  uint8_t* outer_scale;
  uint8_t* outer_offset;
};

struct GgmlLayout {
  std::string_view name;
  int bits;
  int zero_point;
  int group;
  // Writes a byte for each code of the block.
  void (*read_codes)(const uint8_t* block, uint8_t* codes);
  void (*read_tables)(const uint8_t* block, const BlockTables& tables);
  // Scales of int8 or uint8 have an outer scale of float16 for each block.
  DType scale_type = DType::kF16;
  bool has_offsets = false;
  Element element = Element::kInteger;
};

// Null for a type that we do not read.
const GgmlLayout* find_ggml_layout(std::string_view name);

// The values of IQ4_NL's and IQ4_XS's codes.
inline constexpr CodeTable kIq4Values{-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

}  // namespace bitkiln
