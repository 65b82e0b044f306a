#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <initializer_list>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "weight/trellis.hpp"
#include "weight/weight.hpp"

namespace bitkiln {
namespace {

using DTypes = std::initializer_list<DType>;
constexpr DTypes kFloats = {DType::kF16, DType::kBF16, DType::kF32};
constexpr size_t kMaxRuns = 8;
constexpr int64_t kMaxRounds = 256;

void expect_range(std::string_view what, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) {
    fail<FormatError>("{} is {}, outside {} to {}", what, value, least, most);
  }
}

void expect(bool holds, std::string_view otherwise) {
  if (!holds) fail<FormatError>("{}", otherwise);
}

void expect_tensor(std::string_view what, const Tensor& tensor, DTypes dtypes, const Shape& shape) {
  if (!tensor || tensor.shape() != shape || std::ranges::count(dtypes, tensor.dtype()) == 0) {
    fail<FormatError>("{} is {}; expected {} {}", what, tensor.describe(), name_of(*dtypes.begin()),
                      describe(shape));
  }
}

template <class T>
void expect_below(std::string_view what, const Tensor& tensor, int64_t limit) {
  if (tensor.size() == 0) return;
  const auto [least, most] =
      std::minmax_element(tensor.data<T>(), tensor.data<T>() + tensor.size());
  expect_range(what, *least, 0, limit - 1);
  expect_range(what, *most, 0, limit - 1);
}

// Each `length` consecutive entries hold 0..length-1 once.
template <class T>
void expect_permutations(std::string_view what, const Tensor& tensor, int64_t length) {
  expect_below<T>(text("an entry of {}", what), tensor, length);
  std::vector<int64_t> last_seen_in(length, -1);
  for (int64_t i = 0, size = tensor.size(); i < size; ++i) {
    const T entry = tensor.data<T>()[i];
    if (last_seen_in[entry] == i / length) {
      fail<FormatError>("{} is no permutation: entry {} repeats {}", what, i, entry);
    }
    last_seen_in[entry] = i / length;
  }
}

// Packing has no room for the codes that these elements leave out.
void validate_condensed_codes(const Codes& codes) {
  expect(codes.runs.size() == 1 && codes.runs.front().zero_point == 1,
         "binary and ternary codes have one run, with the zero point 1");
  const auto* words = codes.words.data<uint32_t>();
  const uint32_t any_upper_bit = codes.element == Element::kBinary ? ~0U : 0;
  uint32_t unused = 0;
  for (int64_t i = 0, count = codes.words.size(); i < count; ++i)
    unused |= words[i] & (words[i] >> 1 | any_upper_bit);
  expect((unused & 0x55555555) == 0, "a binary code is odd, or a ternary code is 3");
}

void validate_codes(const Codes& codes) {
  const CodeTraits traits = traits_of(codes.element);
  expect(traits.name != nullptr, "the kind of code is unknown");
  const bool integer = traits.family == CodeFamily::kInteger;
  for (const float value : codes.table) {
    expect(std::isfinite(value), "the table of the codes' values has an entry that is not finite");
    expect(value == 0 || traits.family == CodeFamily::kTable,
           "these codes take no table of values");
  }
  expect_range("the number of channels", codes.channels, 1, kMaxFeatures);
  expect_range("the number of code widths", std::ssize(codes.runs), 1, integer ? kMaxRuns : 1);
  for (const CodeRun& run : codes.runs) {
    expect_range("the number of columns", run.columns, 1, kMaxFeatures);
    expect_range("the code width", run.bits, 1,
                 has_half_bit(codes.element) ? trellis::kMostBitsWithAHalf : 8);
    expect_range("the zero point", run.zero_point, 0, integer ? (1 << run.bits) - 1 : 0);
    if (traits.bits != 0) expect_range("the code width", run.bits, traits.bits, traits.bits);
  }
  expect_range("the number of columns", codes.columns(), 1, kMaxFeatures);
  const int64_t row_words = codes.row_words();
  expect_tensor("the codes", codes.words, {DType::kU32}, {codes.channels, row_words});
  expect(!is_trellis(codes.element) || (codes.columns() % 128 == 0 && codes.channels % 16 == 0),
         "trellis codes need a multiple of 128 columns and of 16 channels");
  if (is_condensed(codes.element)) validate_condensed_codes(codes);

  int64_t end = 0;
  for (const CodeRun& run : codes.runs) {
    end += run.words();
    const int64_t used = run.columns * run.bits % 32;
    for (int64_t n = 0; used != 0 && n < codes.channels; ++n) {
      expect(codes.words.data<uint32_t>()[n * row_words + end - 1] >> used == 0,
             "the bits after a row's last code are not zero");
    }
  }
}

void validate_scale(std::string_view what, const ScaleTable& table, int64_t channels,
                    int64_t groups) {
  expect_range(text("the channel block of {}", what), table.channel_block, 1, kMaxFeatures);
  expect_range(text("the group block of {}", what), table.group_block, 1, kMaxFeatures);
  if (!table) return;
  const bool one_column = table.values.shape().size() == 2 && table.values.dim(1) == 1;
  const Shape shape{ceil_div(channels, table.channel_block),
                    one_column ? 1 : ceil_div(groups, table.group_block)};
  if (table.encoding == ScaleEncoding::kNumber) {
    expect_tensor(what, table.values,
                  {DType::kF16, DType::kBF16, DType::kF32, DType::kE4M3, DType::kE8M0, DType::kI8},
                  shape);
  } else {
    expect_tensor(what, table.values, {DType::kU8}, shape);
    expect_below<uint8_t>("a scale code", table.values, 16);
  }
}

void validate_offsets(const Weight& weight) {
  const Codes& codes = weight.codes;
  validate_scale("the offsets", weight.offset, codes.channels, weight.groups);
  validate_scale("the outer offsets", weight.outer_offset, codes.channels, weight.groups);
  expect(!weight.offset.divides && !weight.outer_offset.divides, "an offset does not divide");
  expect(weight.offset || !weight.outer_offset, "outer offsets need offsets");
  if (!weight.offset) return;
  expect(codes.element == Element::kInteger && codes.runs.size() == 1 && !weight.zero_points &&
             codes.runs.front().zero_point == 0 && weight.rounding == Rounding::kNone,
         "only integer codes of one width, with no zero point and no rounding, have offsets");
}

void validate_groups(const Weight& weight) {
  const Codes& codes = weight.codes;
  expect_range("the number of groups", weight.groups, 1,
               is_trellis(codes.element) ? 1 : kMaxFeatures);
  expect_tensor("the group index", weight.group_of, {DType::kI32}, {codes.columns()});
  expect_below<int32_t>("a group index", weight.group_of, weight.groups);
  if (weight.zero_points) {
    expect(codes.element == Element::kInteger, "only integer codes have zero points");
    expect_tensor("the zero points", weight.zero_points, {DType::kU8},
                  {codes.channels, weight.groups});
    const int bits = std::ranges::min(codes.runs, {}, &CodeRun::bits).bits;
    expect_below<uint8_t>("a zero point", weight.zero_points, 1 << bits);
  }
  validate_scale("the scales", weight.scale, codes.channels, weight.groups);
  validate_scale("the outer scales", weight.outer_scale, codes.channels, weight.groups);
  validate_scale("the final scales", weight.final_scale, codes.channels, 1);
  expect(weight.rounding <= Rounding::kInt8, "the kind of rounding is unknown");
  expect(weight.rounding == Rounding::kNone || codes.element == Element::kInteger,
         "only integer codes are rounded after scaling");
  expect(!weight.scale.divides || (!weight.outer_scale && weight.rounding == Rounding::kNone),
         "a dividing scale takes no outer scale and no rounding");
}

void validate_hadamard(const Hadamard& hadamard, int64_t length) {
  if (!hadamard) return;
  constexpr std::array kOrders{1, 12, 20, 28, 36, 40, 52, 60, 108, 140, 156, 172};
  if (hadamard.block < 0 || length % hadamard.block != 0 ||
      std::ranges::count(kOrders, hadamard.outer) == 0 || hadamard.block % hadamard.outer != 0 ||
      !std::has_single_bit(static_cast<uint64_t>(hadamard.block / hadamard.outer))) {
    fail<FormatError>("{} entries have no Hadamard transform in blocks of {} with a factor of {}",
                      length, hadamard.block, hadamard.outer);
  }
}

void validate_rotations(const PairRotations& rotations, int64_t columns) {
  if (!rotations) {
    expect(!rotations.pairs && !rotations.angles, "rotations need a group size");
    return;
  }
  if (rotations.group < 0 || rotations.group % 2 != 0 || columns % rotations.group != 0) {
    fail<FormatError>("the rotation group, {}, must be even and divide {}", rotations.group,
                      columns);
  }
  const int64_t rounds = rotations.pairs.shape().empty() ? 0 : rotations.pairs.dim(0);
  expect_range("the number of rotation rounds", rounds, 0, kMaxRounds);
  expect_tensor("the rotation pairs", rotations.pairs, {DType::kI16}, {rounds, columns});
  expect_tensor("the rotation angles", rotations.angles, kFloats, {rounds, columns / 2});
  expect_permutations<int16_t>("the rotation pairs", rotations.pairs, rotations.group);
}

}  // namespace

void validate(const Weight& weight) {
  validate_codes(weight.codes);
  const int64_t columns = weight.codes.columns();
  const int64_t channels = weight.codes.channels;
  expect_range("in_features", weight.in_features, 1, columns);
  expect_range("out_features", weight.out_features, 1, channels);
  validate_groups(weight);
  validate_offsets(weight);

  const InputTransform& before = weight.before;
  if (before.scales) expect_tensor("the input scales", before.scales, kFloats, {columns});
  validate_hadamard(before.hadamard, columns);
  validate_rotations(before.rotations, columns);
  if (before.permutation) {
    expect_tensor("the permutation", before.permutation, {DType::kI32}, {columns});
    expect_permutations<int32_t>("the column order", before.permutation, columns);
  }
  const OutputTransform& after = weight.after;
  validate_hadamard(after.hadamard, channels);
  if (after.scales) expect_tensor("the output scales", after.scales, kFloats, {channels});
  if (weight.bias) expect_tensor("the bias", weight.bias, kFloats, {weight.out_features});
}

}  // namespace bitkiln
