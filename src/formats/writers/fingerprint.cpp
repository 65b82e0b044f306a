#include "formats/writers/fingerprint.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "base/hash.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln {
namespace {

using Summary = std::vector<uint64_t>;

// A row of equal entries hashes as one entry does, since a table may hold it either way.
template <class T>
uint64_t hash_of_row(std::span<const T> row) {
  const bool is_uniform = std::equal(row.begin() + 1, row.end(), row.begin());
  return hash_bytes(row.data(), sizeof(T) * (is_uniform ? 1 : row.size()));
}

uint64_t hash_of_floats(const Tensor& tensor, int64_t count) {
  std::vector<float> values(tensor ? count : 0);
  if (tensor) load_floats(tensor, 0, values);
  return hash_bytes(values.data(), sizeof(float) * values.size());
}

uint64_t hash_of_bytes(const Tensor& tensor) {
  return fingerprint(tensor.data(), tensor ? tensor.bytes() : 0);
}

// What each byte stands for in a table of a one-byte type.
CodeValues values_of_bytes(const ScaleTable& table) {
  ScaleTable every{.values = Tensor::zeros(table.values.dtype(), {1, 256}),
                   .encoding = table.encoding};
  CodeValues values{};
  for (int code = 0; code < 256; ++code) {
    every.values.mutable_data<uint8_t>()[code] = code;
    values[code] = every.at(0, code);
  }
  return values;
}

void add_scales(Summary& summary, const ScaleTable& table, int64_t channels) {
  const Tensor& values = table.values;
  const int64_t width = values ? values.dim(1) : 1;
  const bool has_bytes = values && !is_float(values.dtype());
  const CodeValues byte_values = has_bytes ? values_of_bytes(table) : CodeValues{};
  if (width > 1 && table.group_block > 1) summary.push_back(table.group_block);
  std::vector<float> row(width, 1);
  const uint64_t ones = hash_of_row<float>(row);
  uint64_t hash = ones;
  for (int64_t channel = 0; channel < channels; ++channel) {
    if (values && channel % table.channel_block == 0) {
      const int64_t first = channel / table.channel_block * width;
      if (has_bytes) {
        look_up_fields(values.data() + first, 8, byte_values, row);
      } else {
        load_floats(values, first, row);
      }
      hash = hash_of_row<float>(row);
    }
    summary.push_back(table.divides && hash != ones ? ~hash : hash);
  }
}

void add_zero_points(Summary& summary, const Weight& weight, int64_t channels) {
  std::vector<uint8_t> of_runs;
  for (const CodeRun& run : weight.codes.runs) of_runs.push_back(run.zero_point);
  const auto* table = weight.zero_points.data<uint8_t>();
  for (int64_t channel = 0; channel < channels; ++channel) {
    summary.push_back(hash_of_row<uint8_t>(
        weight.zero_points ? std::span(table + channel * weight.groups, weight.groups) : of_runs));
  }
}

}  // namespace

bool permutes_inputs(const Weight& weight) {
  const Tensor& permutation = weight.before.permutation;
  return permutation && permutation != consecutive_groups(permutation.size(), 1);
}

uint64_t fingerprint(const void* data, int64_t bytes) { return hash_bytes(data, bytes); }

uint64_t fingerprint(const Weight& weight) {
  const Codes& codes = weight.codes;
  const InputTransform& before = weight.before;
  // A cut drops the channels that only pad, unless they are mixed with the others.
  const bool is_mixed = weight.after.hadamard || is_trellis(codes.element);
  const int64_t channels = is_mixed ? codes.channels : weight.out_features;
  const std::string_view element = name_of(codes.element);

  Summary summary;
  const auto add = [&](auto... numbers) {
    (summary.push_back(static_cast<uint64_t>(numbers)), ...);
  };
  add(weight.in_features, weight.out_features, weight.groups, weight.rounding);
  add(fingerprint(element.data(), std::ssize(element)));
  for (const CodeRun& run : codes.runs) add(run.columns, run.bits);
  add(fingerprint(codes.words.data(), 4 * channels * codes.row_words()));
  add(hash_of_bytes(weight.group_of));
  add_zero_points(summary, weight, channels);
  for (const ScaleTable* table : {&weight.scale, &weight.outer_scale, &weight.final_scale}) {
    add_scales(summary, *table, channels);
  }
  if (weight.offset) {
    add_scales(summary, weight.offset, channels);
    add_scales(summary, weight.outer_offset, channels);
  }
  if (codes.element == Element::kTable) add(fingerprint(codes.table.data(), sizeof codes.table));
  add(hash_of_floats(before.scales, codes.columns()), before.hadamard.block, before.hadamard.outer);
  add(before.rotations.group, hash_of_bytes(before.rotations.pairs));
  add(hash_of_bytes(before.rotations.angles));
  add(hash_of_bytes(permutes_inputs(weight) ? before.permutation : Tensor()),
      before.rounds_to_int8);
  add(weight.after.hadamard.block, weight.after.hadamard.outer);
  add(hash_of_floats(weight.after.scales, channels));
  return hash_bytes(summary.data(), sizeof(uint64_t) * summary.size());
}

}  // namespace bitkiln
