#include "weight/lowering/matrix.hpp"

#include <array>

#include "base/text.hpp"

namespace bitkiln {
namespace {

template <class Measure>
int64_t total(const std::vector<Segment>& segments, Measure measure) {
  int64_t sum = 0;
  for (const Segment& segment : segments) sum += measure(segment);
  return sum;
}

}  // namespace

DType storage_type(ScaleKind kind) {
  constexpr std::array kTypes{DType::kU8,   DType::kF16,  DType::kBF16, DType::kF32,
                              DType::kE4M3, DType::kE8M0, DType::kU8};
  return kTypes.at(static_cast<size_t>(kind));
}

int64_t MatrixFormat::slots() const {
  return total(segments, [](const Segment& segment) { return segment.slots; });
}

int64_t MatrixFormat::units() const {
  return total(segments, [](const Segment& segment) { return segment.units(); });
}

int64_t MatrixFormat::row_words() const {
  return total(segments, [](const Segment& segment) { return segment.words(); });
}

std::string MatrixFormat::describe() const {
  std::string widths;
  std::string lengths;
  for (const Segment& segment : segments) {
    widths += text("{}{}", widths.empty() ? "" : "/", segment.bits);
    lengths +=
        text("{}{}", lengths.empty() ? "" : "/", is_ragged() ? segment.ragged_units : segment.unit);
  }
  std::string description = text("{}-bit {}", widths, name_of(element));
  if (scales != ScaleKind::kNone) {
    description += text(", {} scales",
                        scales == ScaleKind::kSquared ? "squared" : name_of(storage_type(scales)));
    if (!is_ragged()) description += " per " + lengths;
  }
  if (is_ragged()) description += text(", ragged with {} groups per {}", lengths, kRaggedSlots);
  if (has_zero_points) description += ", zero points";
  if (rounds_to_int8) description += ", rounded to int8";
  return description;
}

Matrix Matrix::blank(const MatrixFormat& format) {
  Matrix matrix;
  matrix.format = format;
  matrix.words = Tensor::zeros(DType::kU32, {format.channels, format.row_words()});
  const Shape per_unit{format.channels, format.units()};
  if (format.scales != ScaleKind::kNone) {
    matrix.scales = Tensor::zeros(storage_type(format.scales), per_unit);
  }
  if (format.has_zero_points) matrix.zero_points = Tensor::zeros(DType::kU8, per_unit);
  if (format.is_ragged()) matrix.unit_in_block = Tensor::zeros(DType::kU8, {format.slots()});
  return matrix;
}

}  // namespace bitkiln
