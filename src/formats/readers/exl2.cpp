#include <algorithm>
#include <vector>

#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// EXL2 permutes the inputs into stored rows, and cuts those into groups, each with its own width
// and length. N is padded to a multiple of 32.
//
//   q_weight     [R, N]    each column is a stream of fields, offset by half their range
//   q_groups     [2G]      each group's width, then its first row in q_weight
//   q_scale      [G, N/8]  4-bit codes c: the scale is f16((c + 1)² · f16(q_scale_max / 256))
//   q_scale_max  [G]
//   q_invperm    [K]       the stored row of each input; q_perm, if present, is its inverse
namespace bitkiln {
namespace {
namespace exl2_reader {

std::vector<CodeRun> read_groups(const Module& module) {
  const Tensor stored = module.load("q_groups");
  const auto* entries = stored.data<uint16_t>();
  const int64_t count = stored.size() / 2;
  const int64_t rows = module.outline("q_weight").dim(0);
  std::vector<CodeRun> groups;
  for (int64_t j = 0; j < count; ++j) {
    const int bits = entries[2 * j];
    const int64_t first = entries[2 * j + 1];
    const int64_t end = j + 1 < count ? entries[2 * j + 3] : rows;
    if (bits < 2 || bits > 8 || bits == 7 || (j > 0 && bits > groups.back().bits)) {
      refuse("q_groups gives group {} a width of {}; expected 8, 6, 5, 4, 3 or 2, descending", j,
             bits);
    }
    if ((j == 0 && first != 0) || end <= first || end > rows || (end - first) % bits != 0) {
      refuse(
          "q_groups gives group {} rows {} to {} of the {} in q_weight, which are not the next "
          "whole runs of 32 codes of {} bits",
          j, first, end, rows, bits);
    }
    groups.push_back({(end - first) * 32 / bits, bits, 1 << (bits - 1)});
  }
  return groups;
}

ModuleSummary summarize(const Module& module) {
  const Tensor& codes = module.outline("q_weight", kWord32Types, 2);
  const int64_t channels = codes.dim(1);
  if (channels % 8 != 0) {
    refuse("q_weight is {}, but EXL2 pads its outputs to a multiple of 32", codes.describe());
  }
  const int64_t count = module.outline("q_scale_max", {DType::kF16}, 1).dim(0);
  const std::string layout = text("{} groups and {} outputs", count, channels);
  module.expect("q_groups", kWord16Types, {2 * count}, layout);
  module.expect("q_scale", kWord32Types, {count, channels / 8}, layout);
  int64_t columns = 0;
  int64_t largest = 0;
  for (const CodeRun& group : read_groups(module)) {
    columns += group.columns;
    largest = std::max(largest, group.columns);
  }
  module.expect("q_invperm", {DType::kI32, DType::kI16, DType::kI64}, {columns},
                "the groups in q_groups");
  const double bits = 32 * static_cast<double>(codes.dim(0)) / static_cast<double>(columns);
  return summary_of("exl2", bits, largest, channels, columns);
}

// Some writers store indices as int16, to be read unsigned.
int64_t index_at(const Tensor& indices, int64_t i) {
  return indices.dtype() == DType::kI16 ? indices.data<uint16_t>()[i] : indices.integer_at(i);
}

Tensor read_permutation(const Module& module) {
  const Tensor row_of_input = module.load("q_invperm");
  const int64_t columns = row_of_input.size();
  std::vector<int32_t> input_of_row(columns, -1);
  for (int32_t input = 0; input < columns; ++input) {
    const int64_t row = index_at(row_of_input, input);
    if (row < 0 || row >= columns || input_of_row[row] >= 0) {
      refuse("q_invperm is not a permutation of 0 to {}: entry {} is {}", columns - 1, input, row);
    }
    input_of_row[row] = input;
  }
  if (module.has("q_perm")) {
    module.expect("q_perm", {DType::kI32, DType::kI16, DType::kI64}, {columns});
    const Tensor stored = module.load("q_perm");
    for (int64_t row = 0; row < columns; ++row) {
      if (index_at(stored, row) == input_of_row[row]) continue;
      refuse("q_perm is not the inverse of q_invperm: entry {} is {}, not {}", row,
             index_at(stored, row), input_of_row[row]);
    }
  }
  // A sorted permutation is the identity, which would only cost a gather.
  return std::ranges::is_sorted(input_of_row) ? Tensor{} : Tensor::of(DType::kI32, input_of_row);
}

// The quotient is often subnormal and loses bits, but the codes were chosen against it as it is.
Tensor read_scale_steps(const Module& module) {
  const Tensor largest = module.load("q_scale_max");
  Tensor steps = Tensor::zeros(DType::kF16, {1, largest.size()});
  for (int64_t j = 0; j < largest.size(); ++j) {
    steps.mutable_data<uint16_t>()[j] = float_to_half(largest.float_at(j) / 256);
  }
  return steps;
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& threads) {
  Weight weight = blank_weight(summary);
  std::vector<CodeRun>& runs = weight.codes.runs;
  runs.clear();
  weight.groups = 0;
  auto* group_of = weight.group_of.mutable_data<int32_t>();
  for (const CodeRun& group : read_groups(module)) {
    group_of = std::fill_n(group_of, group.columns, weight.groups++);
    if (runs.empty() || runs.back().bits != group.bits) {
      runs.push_back(group);
    } else {
      runs.back().columns += group.columns;
    }
  }
  const int64_t channels = summary.out_features;
  weight.scale.values =
      transposed(unpacked_fields(module.load("q_scale"), 4, channels, threads), threads);
  weight.scale.encoding = ScaleEncoding::kSquared;
  weight.outer_scale = {read_scale_steps(module), channels};
  weight.rounding = Rounding::kHalf;
  weight.before.permutation = read_permutation(module);
  return weight;
}

CodePlace find_codes(const Module& /*module*/) { return {"q_weight", 1}; }

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  return word_rows(transposed(module.load("q_weight"), threads), 32 * codes.row_words(), threads);
}

}  // namespace exl2_reader
}  // namespace

extern const Reader kExl2Reader{
    exl2_reader::summarize,
    exl2_reader::read_tables,
    exl2_reader::find_codes,
    exl2_reader::read_codes,
    {"q_weight", "q_scale", "q_scale_max", "q_groups", "q_invperm", "q_perm", "q_group_map"},
    /*pads_features=*/true};

}  // namespace bitkiln
