#include <algorithm>
#include <vector>

#include "formats/containers/ggml_types.hpp"
#include "formats/readers/ggml_blocks.hpp"
#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// A quantized matrix of a GGUF file, as gguf_model.hpp presents it.
//
//   ggml_blocks   uint8 [N, bytes]  each row is blocks of codes with their scales
//   ggml_type     int32 [1]         the number of their type
//   ggml_rows     int32 [N]         if present, the stored row of each output
//   ggml_columns  int32 [K]         if present, the input that each stored column meets
namespace bitkiln {
namespace {
namespace ggml_reader {

struct Blocks {
  const GgmlType& type;
  const GgmlLayout& layout;
  int64_t channels;
  int64_t per_row;
};

Blocks blocks_of(const Module& module) {
  module.expect_one_element("ggml_type", kIndexTypes);
  const int64_t id = module.load("ggml_type").integer_at(0);
  const GgmlType* type = find_ggml_type(id);
  if (type == nullptr) refuse("the GGUF type {} is unknown", id);
  const GgmlLayout* layout = find_ggml_layout(type->name);
  if (layout == nullptr) refuse("the GGUF type {} is not supported", type->name);
  const Tensor& blocks = module.outline("ggml_blocks", {DType::kU8}, 2);
  if (blocks.dim(1) % type->block_bytes != 0) {
    refuse("ggml_blocks is {}, but a block of {} has {} bytes", blocks.describe(), type->name,
           type->block_bytes);
  }
  return {*type, *layout, blocks.dim(0), blocks.dim(1) / type->block_bytes};
}

// Calls visit(first output, end, stored row of an output) for ranges of outputs.
template <class Visit>
void for_rows(const Module& module, const Threads& threads, const Visit& visit) {
  const Tensor stored = module.load("ggml_blocks");
  const int64_t row_bytes = stored.dim(1);
  const Tensor rows =
      module.has("ggml_rows") ? read_group_index(module, "ggml_rows", stored.dim(0)) : Tensor{};
  const auto row_of = [&](int64_t output) {
    return stored.data<uint8_t>() + (rows ? rows.data<int32_t>()[output] : output) * row_bytes;
  };
  threads.for_ranges(stored.dim(0), rows_per_task(row_bytes),
                     [&](int64_t begin, int64_t end) { visit(begin, end, row_of); });
}

ModuleSummary summarize(const Module& module) {
  const auto [type, layout, channels, per_row] = blocks_of(module);
  const ModuleSummary summary = summary_of("gguf-" + lower_case(type.name), layout.bits,
                                           layout.group, channels, per_row * type.block_columns);
  if (module.has("ggml_rows")) module.expect("ggml_rows", {DType::kI32}, {channels});
  if (module.has("ggml_columns"))
    module.expect("ggml_columns", {DType::kI32}, {summary.in_features});
  return summary;
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& threads) {
  const Blocks blocks = blocks_of(module);
  const GgmlLayout& layout = blocks.layout;
  Weight weight = blank_weight(summary, layout.element);
  weight.codes.runs.front().zero_point = layout.zero_point;
  weight.codes.table = layout.table;
  if (layout.factor != 1) {
    weight.final_scale =
        single_scale(Tensor::of(DType::kF32, std::vector{layout.factor}), blocks.channels);
  }
  if (module.has("ggml_columns")) weight.before.permutation = module.load("ggml_columns");

  const bool has_nibbles = layout.scale_type == DType::kU8;
  const auto allocate = [&](ScaleTable& inner, ScaleTable& outer) {
    inner.values = Tensor::zeros(layout.scale_type, {blocks.channels, weight.groups});
    if (has_nibbles) inner.encoding = ScaleEncoding::kUint4;
    if (!has_nibbles && layout.scale_type != DType::kI8) return;
    outer.values = Tensor::zeros(DType::kF16, {blocks.channels, blocks.per_row});
    outer.group_block = weight.groups / blocks.per_row;
  };
  allocate(weight.scale, weight.outer_scale);
  if (layout.has_offsets) allocate(weight.offset, weight.outer_offset);

  const auto first_of = [](ScaleTable& table) { return table.values.mutable_data<uint8_t>(); };
  const BlockTables first{first_of(weight.scale), first_of(weight.offset),
                          first_of(weight.outer_scale), first_of(weight.outer_offset)};
  const int64_t inner_bytes = weight.groups / blocks.per_row * size_of(layout.scale_type);
  const auto entry = [](uint8_t* table, int64_t byte) { return table ? table + byte : nullptr; };
  for_rows(module, threads, [&](int64_t begin, int64_t end, const auto& row_of) {
    for (int64_t output = begin; output < end; ++output) {
      const uint8_t* block = row_of(output);
      for (int64_t i = output * blocks.per_row; i < (output + 1) * blocks.per_row; ++i) {
        layout.read_tables(
            block, {entry(first.scales, i * inner_bytes), entry(first.offsets, i * inner_bytes),
                    entry(first.outer_scale, 2 * i), entry(first.outer_offset, 2 * i)});
        block += blocks.type.block_bytes;
      }
    }
  });
  return weight;
}

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  const Blocks blocks = blocks_of(module);
  const int64_t row_words = codes.row_words();
  Tensor words = Tensor::zeros(DType::kU32, {codes.channels, row_words});
  for_rows(module, threads, [&](int64_t begin, int64_t end, const auto& row_of) {
    std::vector<uint8_t> fields(codes.columns());
    for (int64_t output = begin; output < end; ++output) {
      const uint8_t* row = row_of(output);
      for (int64_t i = 0; i < blocks.per_row; ++i) {
        blocks.layout.read_codes(row + i * blocks.type.block_bytes,
                                 &fields[i * blocks.type.block_columns]);
      }
      pack_fields(fields.data(), std::ssize(fields), codes.runs.front().bits,
                  words.mutable_data<uint32_t>() + output * row_words);
    }
  });
  return words;
}

}  // namespace ggml_reader
}  // namespace

extern const Reader kGgmlReader{ggml_reader::summarize,
                                ggml_reader::read_tables,
                                nullptr,
                                ggml_reader::read_codes,
                                {"ggml_blocks", "ggml_type", "ggml_rows", "ggml_columns"}};

}  // namespace bitkiln
