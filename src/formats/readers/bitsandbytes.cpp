#include <algorithm>
#include <numeric>
#include <span>

#include "base/arithmetic.hpp"
#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// bitsandbytes. At 4 bits it takes the matrix as one long row, so a block may span two outputs.
//
//   weight                  two codes to a byte, the first in the high nibble, as bytes or as
//   floats weight.quant_map        float32 [16], the values of NF4 or FP4 weight.absmax float32, a
//   scale for each block weight.quant_state.*    JSON text with the shape and the sizes of blocks
//
// With double quantization absmax is uint8, and the scale is
// nested_quant_map[absmax] · nested_absmax[its block] + nested_offset.
//
// At 8 bits, `weight` is int8 [N, K], and SCB [N] is 127 times each row's scale.
namespace bitkiln {
namespace {
namespace bitsandbytes_reader {

constexpr std::string_view kNf4State = "weight.quant_state.bitsandbytes__nf4";
constexpr std::string_view kFp4State = "weight.quant_state.bitsandbytes__fp4";

struct State {
  std::string_view kind;
  int64_t channels = 0;
  int64_t columns = 0;
  int64_t block = 0;
  int64_t nested_block = 0;  // 0 without double quantization
  float nested_offset = 0;

  int64_t blocks() const { return ceil_div(channels * columns, block); }
};

State state_of(const Module& module) {
  constexpr int64_t kLongestState = 4096;
  const std::string_view name = only_one_of(module, {kFp4State, kNf4State});
  if (const int64_t size = module.outline(name, {DType::kU8}, 1).size(); size > kLongestState) {
    refuse("{} has {} bytes, above the limit of {}", name, size, kLongestState);
  }
  const Tensor bytes = module.load(name);
  const Json json =
      parse_json_object({bytes.data<char>(), static_cast<size_t>(bytes.size())}, name);
  const auto size = [&](const Json* value, std::string_view what) {
    const int64_t number = value == nullptr ? 0 : value->integer().value_or(0);
    if (number < 1 || number > kMaxFeatures) {
      refuse("{} has no {} from 1 to {}: {}", name, what, kMaxFeatures, json.describe());
    }
    return number;
  };
  const Json* shape = json.find("shape");
  const bool is_matrix = shape != nullptr && shape->items.size() == 2;
  State state{name.substr(name.size() - 3),
              size(is_matrix ? &shape->items.front() : nullptr, "shape of two sizes"),
              size(is_matrix ? &shape->items.back() : nullptr, "shape of two sizes"),
              size(json.find("blocksize"), "blocksize")};
  if (!module.has("weight.nested_absmax") && !module.has("weight.nested_quant_map")) return state;
  state.nested_block = size(json.find("nested_blocksize"), "nested_blocksize");
  const Json* offset = json.find("nested_offset");
  const std::optional<double> value = offset == nullptr ? std::nullopt : offset->real();
  if (!value) refuse("{} has no finite nested_offset: {}", name, json.describe());
  state.nested_offset = static_cast<float>(*value);
  return state;
}

ModuleSummary summarize_4bit(const Module& module) {
  const State state = state_of(module);
  const Tensor& codes = module.outline("weight");
  const bool is_storage = has_type(codes, kFloatTypes) || has_type(codes, {DType::kU8, DType::kI8});
  if (!is_storage || codes.bytes() != ceil_div(state.channels * state.columns, 2)) {
    refuse("weight is {}, but its state has the shape [{}, {}]", codes.describe(), state.channels,
           state.columns);
  }
  const std::string layout =
      text("[{}, {}] in blocks of {}", state.channels, state.columns, state.block);
  module.expect("weight.quant_map", {DType::kF32}, {kTableEntries});
  if (state.nested_block == 0) {
    module.expect("weight.absmax", kFloatTypes, {state.blocks()}, layout);
  } else {
    module.expect("weight.absmax", {DType::kU8}, {state.blocks()}, layout);
    module.expect("weight.nested_quant_map", {DType::kF32}, {256});
    module.expect("weight.nested_absmax", {DType::kF32},
                  {ceil_div(state.blocks(), state.nested_block)}, layout);
  }
  return summary_of(text("bnb-{}", state.kind), 4, std::gcd(state.block, state.columns),
                    state.channels, state.columns);
}

Tensor read_block_scales(const Module& module, const State& state) {
  const Tensor stored = module.load("weight.absmax");
  if (state.nested_block == 0) return stored.to_float();
  const Tensor values = module.load("weight.nested_quant_map");
  const Tensor outer = module.load("weight.nested_absmax");
  Tensor scales = Tensor::zeros(DType::kF32, stored.shape());
  for (int64_t i = 0, count = stored.size(); i < count; ++i) {
    scales.mutable_data<float>()[i] = values.data<float>()[stored.data<uint8_t>()[i]] *
                                          outer.data<float>()[i / state.nested_block] +
                                      state.nested_offset;
  }
  return scales;
}

Weight read_4bit_tables(const Module& module, const ModuleSummary& summary,
                        const Threads& /*threads*/) {
  const State state = state_of(module);
  Weight weight = blank_weight(summary, Element::kTable);
  std::copy_n(module.load("weight.quant_map").data<float>(), kTableEntries,
              weight.codes.table.begin());
  const Tensor scales = read_block_scales(module, state);
  const Shape shape{state.channels, weight.groups};
  const int64_t groups_per_block = state.block / summary.group_size;
  if (groups_per_block == 1) {
    weight.scale.values = scales.reinterpret(DType::kF32, shape);
    return weight;
  }
  weight.scale.values = Tensor::zeros(DType::kF32, shape);
  for (int64_t i = 0, count = weight.scale.values.size(); i < count; ++i) {
    weight.scale.values.mutable_data<float>()[i] = scales.data<float>()[i / groups_per_block];
  }
  return weight;
}

Tensor read_4bit_codes(const Module& module, const Codes& codes, const Threads& threads) {
  const Tensor stored = module.load("weight");
  const int64_t columns = codes.columns();
  const int64_t row_bytes = 4 * codes.row_words();
  Tensor words = Tensor::zeros(DType::kU32, {codes.channels, codes.row_words()});
  threads.for_ranges(codes.channels, rows_per_task(row_bytes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const uint8_t* __restrict source = stored.data<uint8_t>() + row * columns / 2;
      uint8_t* __restrict out = words.mutable_data<uint8_t>() + row * row_bytes;
      const int64_t pairs = columns / 2;
      const bool starts_in_a_byte = row * columns % 2 != 0;
      if (starts_in_a_byte) {
        for (int64_t i = 0; i < pairs; ++i) out[i] = (source[i] & 15) | (source[i + 1] & 0xF0);
      } else {
        for (int64_t i = 0; i < pairs; ++i) out[i] = source[i] >> 4 | source[i] << 4;
      }
      if (columns % 2 != 0) out[pairs] = starts_in_a_byte ? source[pairs] & 15 : source[pairs] >> 4;
    }
  });
  return words;
}

ModuleSummary summarize_int8(const Module& module) {
  const Tensor& codes = module.outline("weight", {DType::kI8}, 2);
  module.expect("SCB", kFloatTypes, {codes.dim(0)});
  if (module.has("weight_format")) {
    module.expect_one_element("weight_format", {DType::kU8, DType::kI32, DType::kI64});
    if (const int64_t order = module.load("weight_format").integer_at(0); order != 0) {
      refuse("weight_format is {}, an order for one kind of GPU; only 0, by rows, is supported",
             order);
    }
  }
  return summary_of("bnb-int8", 8, -1, codes.dim(0), codes.dim(1));
}

Weight read_int8_tables(const Module& module, const ModuleSummary& summary,
                        const Threads& /*threads*/) {
  Weight weight = blank_weight(summary);
  weight.codes.runs.front().zero_point = 128;
  const Tensor scales = module.load("SCB");
  weight.scale.values = scales.reinterpret(scales.dtype(), {summary.out_features, 1});
  weight.outer_scale =
      single_scale(Tensor::of(DType::kF32, std::vector{127.0F}), summary.out_features);
  weight.outer_scale.divides = true;
  return weight;
}

CodePlace find_int8_codes(const Module& /*module*/) { return {"weight", 0}; }

Tensor read_int8_codes(const Module& module, const Codes& codes, const Threads& threads) {
  Tensor raised = module.load("weight").clone();
  for (uint8_t& code : std::span(raised.mutable_data<uint8_t>(), raised.size())) code ^= 0x80;
  return word_rows(raised, 8 * codes.columns(), threads);
}

}  // namespace bitsandbytes_reader
}  // namespace

extern const Reader kBitsAndBytes4BitReader{
    bitsandbytes_reader::summarize_4bit,
    bitsandbytes_reader::read_4bit_tables,
    nullptr,
    bitsandbytes_reader::read_4bit_codes,
    {"weight", "weight.absmax", "weight.quant_map", "weight.nested_absmax",
     "weight.nested_quant_map", bitsandbytes_reader::kNf4State, bitsandbytes_reader::kFp4State}};
extern const Reader kBitsAndBytesInt8Reader{bitsandbytes_reader::summarize_int8,
                                            bitsandbytes_reader::read_int8_tables,
                                            bitsandbytes_reader::find_int8_codes,
                                            bitsandbytes_reader::read_int8_codes,
                                            {"weight", "SCB", "weight_format"}};

}  // namespace bitkiln
