#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "base/arithmetic.hpp"
#include "formats/planes.hpp"
#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"
#include "weight/hadamard_matrices.hpp"

// GPTQ, for b bits, words of w bits and G groups:
//
//   qweight  [ceil(K·b/w), N]  each column is a stream of fields, always in the order of the inputs
//   qzeros   [G, ceil(N·b/w)]  each row is a stream of fields
//   scales   [G, N]
//   g_idx    [K]               each input's group, unsorted with act-order; old files lack it
//
// The format "gptq" stores zero points minus one, "gptq_v2" as they are, and "gptq_p" as they are
// but with both packed tensors in planes (see planes.hpp).
namespace bitkiln {
namespace {
namespace gptq_reader {

constexpr DTypes kWordTypes = {DType::kI32, DType::kU32, DType::kI16, DType::kU16,
                               DType::kI8,  DType::kU8,  DType::kI64, DType::kU64};

bool is_planar(const Module& module) { return module.settings.format == "gptq_p"; }

int64_t count_columns(const Module& module, const Tensor& qweight) {
  if (module.has("g_idx")) return module.outline("g_idx", kIndexTypes, 1).dim(0);
  if (module.options.in_features != 0) return module.options.in_features;
  return qweight.dim(0) * size_of(qweight.dtype()) * 8 / module.settings.bits;
}

void check_words(const Module& module, const Tensor& qweight, const ModuleSummary& summary) {
  const Settings& settings = module.settings;
  const int word_bytes = size_of(qweight.dtype());
  if (settings.bits < 2) refuse("GPTQ has 2 to 8 bits, but the config says {}", settings.bits);
  if (settings.word_type && size_of(*settings.word_type) != word_bytes) {
    refuse("qweight is {}, but the config's pack_dtype is {}", qweight.describe(),
           name_of(*settings.word_type));
  }
  if (has_several_planes(settings.bits) &&
      (word_bytes != 4 || summary.in_features % 32 != 0 || summary.out_features % 32 != 0)) {
    refuse("qweight is {}, but {} need 32-bit words and multiples of 32 inputs and outputs",
           qweight.describe(), describe_layout(summary));
  }
}

ModuleSummary summarize(const Module& module) {
  const Settings& settings = module.settings;
  const Tensor& qweight = module.outline("qweight", kWordTypes, 2);
  const Tensor& scales = module.outline("scales", kFloatTypes, 2);
  const int64_t channels = qweight.dim(1);
  if (scales.dim(1) == 8 * channels) {
    refuse("qweight is {} and scales is {}, which is AWQ's layout, but the config means GPTQ",
           qweight.describe(), scales.describe());
  }
  const int64_t columns = count_columns(module, qweight);
  ModuleSummary summary =
      summary_of(settings.format, settings.bits, settings.group_size, channels, columns);
  check_words(module, qweight, summary);

  // A slice of the inputs may come with the whole layer's tables; check_group_sizes() decides.
  int64_t groups = count_groups(columns, settings.group_size);
  if (module.has("g_idx") && settings.group_size > 0) groups = std::max(groups, scales.dim(0));
  const int64_t word_bits = int64_t{8} * size_of(qweight.dtype());
  const std::string layout = describe_layout(summary);
  module.expect("qweight", {qweight.dtype()},
                {ceil_div(columns * settings.bits, word_bits), channels}, layout);
  module.expect("scales", kFloatTypes, {groups, channels}, layout);
  module.expect("qzeros", {qweight.dtype()},
                {groups, ceil_div(channels * settings.bits, word_bits)}, layout);
  return summary;
}

// With more groups than the config implies, this is either a slice of the inputs, or a whole layer
// whose groups are smaller than the config says.
void check_group_sizes(const Weight& weight, const ModuleSummary& summary) {
  std::vector<int64_t> sizes(weight.groups);
  for (int64_t i = 0; i < summary.in_features; ++i) ++sizes[weight.group_of.data<int32_t>()[i]];
  const int64_t largest = std::ranges::max(sizes);
  const bool whole_layer = std::ranges::count(sizes, largest) + 1 >= weight.groups &&
                           std::ranges::min(sizes) > 0 &&
                           (largest % 16 == 0 || std::ranges::min(sizes) == largest);
  if (whole_layer || largest > summary.group_size) {
    refuse(
        "scales has {} groups and g_idx puts {} inputs in one, but the config's group size is {}",
        weight.groups, largest, summary.group_size);
  }
}

// GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next field. Before
// version 7, its constants for 3 bits were not even one per field.
Tensor with_word_offsets(const Tensor& qzeros, int bits) {
  constexpr std::array<uint64_t, 3> kThreeBitOffsets{0x24924924, 0x92492492, 0x49249249};
  const uint64_t ones = ~uint64_t{0} / ((1U << bits) - 1);
  Tensor result = qzeros.clone();
  const int size = size_of(result.dtype());
  for (int64_t i = 0, count = result.size(); i < count; ++i) {
    const uint64_t word = qzeros.integer_at(i) + (bits == 3 ? kThreeBitOffsets[i % 3] : ones);
    std::memcpy(result.mutable_data() + i * size, &word, size);
  }
  return result;
}

Tensor read_zero_points(const Module& module, int64_t channels, const Threads& threads) {
  const Settings& settings = module.settings;
  const int bits = settings.bits;
  const int version = settings.gptqmodel_version.value_or(0);
  const bool minus_one = settings.format == "gptq";
  const bool by_words = minus_one && version >= 9 && (bits != 3 || version < 7000);

  Tensor words = module.load("qzeros");
  if (by_words) words = with_word_offsets(words, bits);
  words = word_rows(words, channels * bits, threads);
  if (is_planar(module)) words = fields_from_planes(words, bits, threads);
  Tensor zero_points = unpacked_fields(words, bits, channels, threads);
  if (minus_one && !by_words) {
    auto* first = zero_points.mutable_data<uint8_t>();
    std::transform(first, first + zero_points.size(), first,
                   [bits](int stored) { return (stored + 1) & ((1 << bits) - 1); });
  }
  return transposed(zero_points, threads);
}

// A file read in the wrong convention looks plausible, but is off by one step everywhere.
void check_convention(const Module& module, const Weight& weight) {
  const Settings& settings = module.settings;
  const int middle = 1 << (settings.bits - 1);
  const int mislabelled = settings.format == "gptq" ? middle + 1 : middle - 1;
  const auto* first = weight.zero_points.data<uint8_t>();
  const bool off_by_one = std::all_of(first, first + weight.zero_points.size(),
                                      [&](int zero) { return zero == mislabelled; });
  // Old configs have no `sym` even where the zero points vary.
  if (!settings.symmetric.value_or(off_by_one)) return;
  expect_symmetric(weight, "qzeros",
                   off_by_one
                       ? text("the file is probably not in the format \"{}\" but in \"{}\"",
                              settings.format, settings.format == "gptq" ? "gptq_v2" : "gptq")
                       : "if that is intended, set \"sym\" to false");
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& threads) {
  Weight weight = blank_weight(summary);
  if (module.has("g_idx")) {
    const int64_t implied_groups = std::exchange(weight.groups, module.outline("scales").dim(0));
    weight.group_of = read_group_index(module, "g_idx", weight.groups);
    if (weight.groups != implied_groups) check_group_sizes(weight, summary);
  } else {
    expect_groups_in_order(module, "g_idx", weight.groups);
  }
  weight.scale.values = transposed(module.load("scales"), threads);
  weight.zero_points = read_zero_points(module, summary.out_features, threads);
  check_convention(module, weight);
  if (module.settings.rotated) weight.before.hadamard = rotation_hadamard(summary.in_features);
  return weight;
}

CodePlace find_codes(const Module& /*module*/) { return {"qweight", 1}; }

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  const int bits = module.settings.bits;
  const Tensor words =
      word_rows(transposed(module.load("qweight"), threads), codes.columns() * bits, threads);
  return is_planar(module) ? fields_from_planes(words, bits, threads) : words;
}

}  // namespace gptq_reader
}  // namespace

extern const Reader kGptqReader{gptq_reader::summarize,
                                gptq_reader::read_tables,
                                gptq_reader::find_codes,
                                gptq_reader::read_codes,
                                {"qweight", "qzeros", "scales", "g_idx"}};

}  // namespace bitkiln
