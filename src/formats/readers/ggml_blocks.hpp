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
  // Writes a byte for each code of the block.
  using ReadCodes = void (*)(const uint8_t* block, uint8_t* codes);
  using ReadTables = void (*)(const uint8_t* block, const BlockTables& tables);

  std::string_view name;
  double bits;  // of a code, as ModuleSummary has them
  int zero_point;
  int group;
  ReadCodes read_codes;
  ReadTables read_tables;
  // Scales of int8 or uint8 have an outer scale of float16 for each block.
  DType scale_type = DType::kF16;
  bool has_offsets = false;
  Element element = Element::kInteger;
  CodeTable table{};
  // Of every weight. With it apart, the table and the scales are integers.
  float factor = 1;
};

// Null for a type that we do not read.
const GgmlLayout* find_ggml_layout(std::string_view name);

// The same among IQ1, IQ2 and IQ3 alone.
const GgmlLayout* find_ggml_codebook_layout(std::string_view name);

}  // namespace bitkiln
