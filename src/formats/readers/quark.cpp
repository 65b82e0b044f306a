#include <algorithm>

#include "base/arithmetic.hpp"
#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// Quark's integers, which are signed or not as the config says. Its floats are in fp8.cpp and
// fp4.cpp. `weight` and weight_zero_point are packed along their last axis:
//
//                      tensor   channel  group   group, at 3 bits
//   weight             [N, K]   [N, K]   [K, N]  [N, K]
//   weight_zero_point  []       [N]      [G, N]  [N, G]
//   weight_scale       []       [N]      [G, N]  [G, N]
//
//   int2          an int32 each          int3    a stream of fields in uint8
//   uint2         four to a uint8, from the top  8 bits  a byte each
//   int4, uint4   eight to an int32, in AWQ's order if the config says so
namespace bitkiln {
namespace {
namespace quark_reader {

bool is_signed(const Settings& settings) { return settings.format.starts_with("int"); }
bool has_groups(const Settings& settings) { return settings.strategy == "group"; }
bool has_inputs_first(const Settings& settings) {
  return has_groups(settings) && settings.bits != 3;
}

DType stored_type(const Settings& settings) {
  if (settings.bits == 4 || settings.format == "int2") return DType::kI32;
  return settings.format == "int8" ? DType::kI8 : DType::kU8;
}

int field_bits(const Settings& settings) { return settings.format == "int2" ? 32 : settings.bits; }

int64_t packed_length(const Settings& settings, int64_t count) {
  return ceil_div(count * field_bits(settings), 8 * size_of(stored_type(settings)));
}

ModuleSummary summarize(const Module& module) {
  const Settings& settings = module.settings;
  const DType type = stored_type(settings);
  const Tensor& codes = module.outline("weight", {type}, 2);
  Shape shape{codes.dim(0), codes.dim(1) * 8 * size_of(type) / field_bits(settings)};
  module.expect("weight", {type}, {shape[0], packed_length(settings, shape[1])}, "whole codes");
  if (has_inputs_first(settings)) std::ranges::reverse(shape);
  ModuleSummary summary = summary_of("quark-" + settings.format, settings.bits, settings.group_size,
                                     shape[0], shape[1]);
  if (settings.strategy == "tensor") {
    module.expect_one_element("weight_scale", kFloatTypes);
    module.expect_one_element("weight_zero_point", {type});
    return summary;
  }
  Shape table{summary.out_features};
  if (has_groups(settings)) {
    table.insert(table.begin(), count_groups(summary.in_features, settings.group_size));
  }
  module.expect("weight_scale", kFloatTypes, table, describe_layout(summary));
  if (!has_inputs_first(settings)) std::ranges::reverse(table);
  table.back() = packed_length(settings, table.back());
  module.expect("weight_zero_point", {type}, table, describe_layout(summary));
  return summary;
}

// The word with its fields from the bottom up.
uint32_t in_order(const Settings& settings, uint32_t word) {
  const auto swap = [&](uint32_t mask, int distance) {
    const uint32_t swapped = (word >> distance ^ word) & mask;
    word ^= swapped | swapped << distance;
  };
  if (settings.bits == 2) {
    swap(0x33333333, 2);
    swap(0x0F0F0F0F, 4);
  } else {
    swap(0x0000FF00, 8);
    swap(0x00F000F0, 4);
  }
  return word;
}

// The first `count` fields of each row as uint8, those that are signed offset by half their range.
Tensor fields_of(const Settings& settings, const Tensor& rows, int64_t count,
                 const Threads& threads) {
  const int bits = settings.bits;
  Tensor fields;
  if (field_bits(settings) == 32) {
    fields = Tensor::zeros(DType::kU8, rows.shape());
    std::transform(rows.data<int32_t>(), rows.data<int32_t>() + rows.size(),
                   fields.mutable_data<uint8_t>(), [](int32_t value) {
                     if (value < -2 || value > 1) refuse("{} does not fit the type int2", value);
                     return value & 3;
                   });
  } else {
    Tensor words = word_rows(rows, 8 * rows.bytes() / rows.dim(0), threads);
    if (bits == 2 || (bits == 4 && settings.has_awq_order)) {
      words = words.clone();
      auto* first = words.mutable_data<uint32_t>();
      std::transform(first, first + words.size(), first,
                     [&](uint32_t word) { return in_order(settings, word); });
    }
    fields = unpacked_fields(words, bits, count, threads);
  }
  if (!is_signed(settings)) return fields;
  Tensor offset = Tensor::zeros(DType::kU8, fields.shape());
  std::transform(fields.data<uint8_t>(), fields.data<uint8_t>() + fields.size(),
                 offset.mutable_data<uint8_t>(),
                 [bits](int field) { return field ^ 1 << (bits - 1); });
  return offset;
}

// [N, count] from a tensor that is laid out as the weight is.
Tensor by_channel(const Settings& settings, const Tensor& stored, int64_t channels, int64_t count,
                  const Threads& threads) {
  if (!has_inputs_first(settings)) return fields_of(settings, stored, count, threads);
  return transposed(fields_of(settings, stored, channels, threads), threads);
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& threads) {
  const Settings& settings = module.settings;
  const int64_t channels = summary.out_features;
  const Tensor scales = module.load("weight_scale");
  const Tensor zeros = module.load("weight_zero_point");
  Weight weight = blank_weight(summary);
  if (has_groups(settings)) {
    weight.scale.values = transposed(scales, threads);
    weight.zero_points = by_channel(settings, zeros, channels, weight.groups, threads);
  } else if (settings.strategy == "channel") {
    weight.scale.values = scales.reinterpret(scales.dtype(), {channels, 1});
    const Tensor row = zeros.reinterpret(zeros.dtype(), {1, zeros.size()});
    weight.zero_points =
        fields_of(settings, row, channels, threads).reinterpret(DType::kU8, {channels, 1});
  } else {
    weight.scale = single_scale(scales, channels);
    const int sign = is_signed(settings) ? 1 << (settings.bits - 1) : 0;
    weight.codes.runs.front().zero_point =
        static_cast<int>(zeros.integer_at(0) & ((1 << settings.bits) - 1)) ^ sign;
  }
  return weight;
}

CodePlace find_codes(const Module& module) {
  return {"weight", has_inputs_first(module.settings) ? 1U : 0U};
}

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  const Settings& settings = module.settings;
  return packed_fields(
      by_channel(settings, module.load("weight"), codes.channels, codes.columns(), threads),
      settings.bits, threads);
}

}  // namespace quark_reader
}  // namespace

extern const Reader kQuarkIntegerReader{quark_reader::summarize,
                                        quark_reader::read_tables,
                                        quark_reader::find_codes,
                                        quark_reader::read_codes,
                                        {"weight", "weight_scale", "weight_zero_point"}};

}  // namespace bitkiln
