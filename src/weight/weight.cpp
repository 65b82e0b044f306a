#include "weight/weight.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace bitkiln {

std::string_view name_of(Element element) { return traits_of(element).name; }

DType minifloat_type(Element element) {
  switch (element) {
    case Element::kE4M3:
      return DType::kE4M3;
    case Element::kE5M2:
      return DType::kE5M2;
    case Element::kE4M3Fnuz:
      return DType::kE4M3Fnuz;
    case Element::kE5M2Fnuz:
      return DType::kE5M2Fnuz;
    case Element::kE2M1:
      return DType::kE2M1Pair;
    case Element::kInteger:
    case Element::kTrellis3Inst:
    case Element::kTrellisMcg:
    case Element::kTrellisMul1:
    case Element::kTrellisMul1Half:
    case Element::kTable:
    case Element::kBinary:
    case Element::kTernary:
      break;
  }
  fail("{} codes are not minifloats", name_of(element));
}

int64_t Codes::columns() const {
  int64_t total = 0;
  for (const CodeRun& run : runs) total += run.columns;
  return total;
}

int64_t Codes::row_words() const {
  int64_t total = 0;
  for (const CodeRun& run : runs) total += run.words();
  return total + (has_half_bit(element) ? columns() / 64 : 0);
}

float ScaleTable::at(int64_t channel, int64_t group) const {
  if (!values) return 1.0F;
  const float entry = values.float_at(channel / channel_block * values.dim(1) + column_of(group));
  return encoding == ScaleEncoding::kSquared ? (entry + 1) * (entry + 1) : entry;
}

float ScaleTable::apply(float value, int64_t channel, int64_t group) const {
  return divides ? value / at(channel, group) : value * at(channel, group);
}

float Weight::group_scale(int64_t channel, int64_t group) const {
  const float product = outer_scale.apply(scale.at(channel, group), channel, group);
  return rounding == Rounding::kHalf ? round_to_half(product) : product;
}

float Weight::group_offset(int64_t channel, int64_t group) const {
  return offset ? offset.at(channel, group) * outer_offset.at(channel, group) : 0;
}

Tensor consecutive_groups(int64_t columns, int64_t group_size) {
  Tensor group_of = Tensor::zeros(DType::kI32, {columns});
  for (int64_t c = 0; c < columns; ++c) {
    group_of.mutable_data<int32_t>()[c] = static_cast<int32_t>(c / group_size);
  }
  return group_of;
}

void collapse_uniform_zero_points(Weight& weight) {
  if (weight.zero_points.size() == 0) return;
  const auto* begin = weight.zero_points.data<uint8_t>();
  if (!std::equal(begin + 1, begin + weight.zero_points.size(), begin)) return;
  for (CodeRun& run : weight.codes.runs) run.zero_point = *begin;
  weight.zero_points = {};
}

}  // namespace bitkiln
