#include "weight/lowering/matrix.hpp"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.hpp"
#include "base/text.hpp"

namespace bitkiln {
namespace {

template <class Measure>
int64_t total(const std::vector<Segment>& segments, Measure measure) {
  int64_t sum = 0;
  for (const Segment& segment : segments) sum += measure(segment);
  return sum;
}

float entry_at(const Matrix& matrix, const Tensor& table, const Tensor& factors, int64_t channel,
               int64_t unit) {
  const float entry = table.float_at(channel * table.dim(1) + unit);
  if (!factors) return entry;
  const int64_t block = unit * matrix.format.segments.front().unit / kFactorSlots;
  return entry * factors.float_at(channel * factors.dim(1) + block);
}

std::string_view name_of(ScaleKind kind) {
  if (kind == ScaleKind::kSquared) return "squared";
  if (has_block_factors(kind)) return "two-level";
  return name_of(storage_type(kind));
}

}  // namespace

DType storage_type(ScaleKind kind) {
  switch (kind) {
    case ScaleKind::kF16:
      return DType::kF16;
    case ScaleKind::kBF16:
      return DType::kBF16;
    case ScaleKind::kF32:
      return DType::kF32;
    case ScaleKind::kE4M3:
      return DType::kE4M3;
    case ScaleKind::kE8M0:
      return DType::kE8M0;
    case ScaleKind::kBlockInt8:
      return DType::kI8;
    case ScaleKind::kNone:
    case ScaleKind::kSquared:
    case ScaleKind::kBlockUint4:
      break;
  }
  return DType::kU8;
}

bool MatrixFormat::has_table_of_bytes() const {
  const auto is_int8 = [](float value) {
    return value == std::clamp(std::rint(value), -128.0F, 127.0F);
  };
  return element == Element::kTable && std::ranges::all_of(table, is_int8);
}

int64_t MatrixFormat::slots() const {
  return total(segments, [](const Segment& segment) { return segment.slots; });
}

int64_t MatrixFormat::units() const {
  return total(segments, [](const Segment& segment) { return segment.units(); });
}

int64_t MatrixFormat::row_words() const {
  return total(segments, [](const Segment& segment) { return segment.words(); }) +
         (has_half_bit(element) ? slots() / 64 : 0);
}

int64_t MatrixFormat::factor_blocks() const { return ceil_div(slots(), kFactorSlots); }

std::string MatrixFormat::describe() const {
  std::string widths;
  std::string lengths;
  for (const Segment& segment : segments) {
    widths += text("{}{}", widths.empty() ? "" : "/", pair_bits(element, segment.bits) / 2.0);
    lengths +=
        text("{}{}", lengths.empty() ? "" : "/", is_ragged() ? segment.ragged_units : segment.unit);
  }
  std::string description(name_of(element));
  if (!is_condensed(element)) description = text("{}-bit {}", widths, description);
  if (scales != ScaleKind::kNone) {
    description += text(", {} scales{}", name_of(scales), has_offsets ? " and offsets" : "");
    if (!is_ragged()) description += " per " + lengths;
  }
  if (is_ragged()) description += text(", ragged with {} groups per {}", lengths, kRaggedSlots);
  if (has_zero_points) description += ", zero points";
  if (rounds_to_int8) description += ", rounded to int8";
  return description;
}

float Matrix::scale_at(int64_t channel, int64_t unit) const {
  return entry_at(*this, scales, scale_factors, channel, unit);
}

float Matrix::offset_at(int64_t channel, int64_t unit) const {
  return offsets ? entry_at(*this, offsets, offset_factors, channel, unit) : 0;
}

Matrix Matrix::blank(const MatrixFormat& format) {
  Matrix matrix;
  matrix.format = format;
  matrix.words = Tensor::zeros(DType::kU32, {format.channels, format.row_words()});
  const Shape per_unit{format.channels, format.units()};
  if (format.scales != ScaleKind::kNone) {
    matrix.scales = Tensor::zeros(storage_type(format.scales), per_unit);
  }
  if (format.has_offsets) matrix.offsets = Tensor::zeros(storage_type(format.scales), per_unit);
  if (has_block_factors(format.scales)) {
    const Shape per_block{format.channels, format.factor_blocks()};
    matrix.scale_factors = Tensor::zeros(DType::kF16, per_block);
    if (format.has_offsets) matrix.offset_factors = Tensor::zeros(DType::kF16, per_block);
  }
  if (format.has_zero_points) matrix.zero_points = Tensor::zeros(DType::kU8, per_unit);
  if (format.is_ragged()) matrix.unit_in_block = Tensor::zeros(DType::kU8, {format.slots()});
  return matrix;
}

}  // namespace bitkiln
