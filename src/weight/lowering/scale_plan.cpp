#include "weight/lowering/scale_plan.hpp"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln {
namespace {

constexpr int64_t kTableRowsPerTask = 256;

bool have_one_layout(const ScaleTable& one, const ScaleTable& other) {
  return one.values.dtype() == other.values.dtype() && one.values.shape() == other.values.shape() &&
         one.channel_block == other.channel_block && one.group_block == other.group_block &&
         one.encoding == other.encoding;
}

// The column of `outer` for each block of kFactorSlots slots, or -1 for a block of padding. Empty
// if a block would need two.
std::vector<int32_t> columns_by_block(const ScaleTable& outer, const Segment& segment,
                                      const std::vector<int32_t>& group_of_unit) {
  std::vector<int32_t> columns(ceil_div(segment.slots, kFactorSlots), -1);
  for (size_t unit = 0; unit < group_of_unit.size(); ++unit) {
    if (group_of_unit[unit] < 0) continue;
    const auto own = static_cast<int32_t>(outer.column_of(group_of_unit[unit]));
    int32_t& column = columns[unit * segment.unit / kFactorSlots];
    if (column >= 0 && column != own) return {};
    column = own;
  }
  return columns;
}

// Whether the outer tables can become block factors.
bool has_two_levels(const Weight& weight, const std::vector<Segment>& segments,
                    const std::vector<int32_t>& group_of_unit) {
  const ScaleTable& outer = weight.outer_scale;
  return outer && outer.values.dtype() == DType::kF16 && outer.channel_block == 1 &&
         !outer.divides && weight.rounding == Rounding::kNone &&
         (!weight.offset || have_one_layout(weight.outer_offset, outer)) && segments.size() == 1 &&
         segments.front().ragged_units == 0 &&
         !columns_by_block(outer, segments.front(), group_of_unit).empty();
}

bool has_one_factor_per_group(const Weight& weight) {
  const ScaleTable& outer = weight.outer_scale;
  return outer && outer.values.dim(0) == 1 && outer.values.dtype() == DType::kF16 &&
         !outer.divides && weight.rounding == Rounding::kHalf && !weight.zero_points;
}

float multiplier(const Weight& weight, int64_t channel, int64_t group) {
  const float scale = weight.group_scale(channel, group);
  return weight.scale.divides ? 1.0F / scale : scale;
}

// result[n, j] = table[n / row_block, column_of[j]], or zero where column_of[j] is negative. A
// table of one column gives that for every j.
Tensor pick_columns(const Tensor& table, int64_t rows, int64_t row_block,
                    const std::vector<int32_t>& column_of, const Threads& threads) {
  const int64_t width = table.dim(1);
  const int64_t picks = std::ssize(column_of);
  const bool unchanged = row_block == 1 && picks == width && column_of.front() == 0 &&
                         std::ranges::adjacent_find(column_of, [](int32_t a, int32_t b) {
                           return b != a + 1;
                         }) == column_of.end();
  if (unchanged) return table;
  Tensor result = Tensor::zeros(table.dtype(), {rows, picks});
  const int size = size_of(table.dtype());
  threads.for_ranges(rows, kTableRowsPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      const std::byte* row = table.data() + n / row_block * width * size;
      for (int64_t j = 0; j < picks; ++j) {
        if (column_of[j] < 0) continue;
        std::memcpy(result.mutable_data() + (n * picks + j) * size,
                    row + (width > 1 ? int64_t{column_of[j]} * size : 0), size);
      }
    }
  });
  return result;
}

// float32 [channels, units] of entry(channel, group), and zero for padding.
template <class Entry>
Tensor computed_table(int64_t channels, const std::vector<int32_t>& group_of_unit,
                      const Threads& threads, const Entry& entry) {
  Tensor table = Tensor::zeros(DType::kF32, {channels, std::ssize(group_of_unit)});
  threads.for_ranges(channels, kTableRowsPerTask, [&](int64_t begin, int64_t end) {
    float* next = table.mutable_data<float>() + begin * table.dim(1);
    for (int64_t n = begin; n < end; ++n) {
      for (const int32_t group : group_of_unit) *next++ = group < 0 ? 0 : entry(n, group);
    }
  });
  return table;
}

// For each of `count` values, an index at which `values` has it, or -1.
std::vector<int32_t> inverted(const std::vector<int32_t>& values, int64_t count) {
  std::vector<int32_t> indices(count, -1);
  for (int32_t i = 0; i < std::ssize(values); ++i) {
    if (values[i] >= 0) indices.at(values[i]) = i;
  }
  return indices;
}

}  // namespace

bool ScalePlan::holds(std::string_view tensor) const {
  if (tensor == "scale" || tensor == "offset") return whole;
  if (tensor == "outer_scale" || tensor == "outer_offset") return has_block_factors(kind);
  return tensor == "zero_points";
}

ScalePlan plan_scales(const Weight& weight, const std::vector<Segment>& segments,
                      const std::vector<int32_t>& group_of_unit) {
  constexpr ScalePlan kProducts{ScaleKind::kF32};
  const ScaleTable& scale = weight.scale;
  const ScaleTable& outer = weight.outer_scale;
  if (!scale.varies_by_group() && !outer.varies_by_group() && !weight.offset &&
      weight.rounding != Rounding::kInt8) {
    return {};
  }
  if (!scale || scale.divides || scale.group_block != 1) return kProducts;
  if (weight.offset && !have_one_layout(weight.offset, scale)) return kProducts;
  const bool whole = scale.channel_block == 1 && scale.values.dim(1) == weight.groups;
  const DType dtype = scale.values.dtype();
  if (scale.encoding == ScaleEncoding::kSquared) {
    return has_one_factor_per_group(weight) ? ScalePlan{ScaleKind::kSquared, true, whole}
                                            : kProducts;
  }
  if (dtype == DType::kI8 || dtype == DType::kU8) {
    if (!has_two_levels(weight, segments, group_of_unit)) return kProducts;
    return {dtype == DType::kI8 ? ScaleKind::kBlockInt8 : ScaleKind::kBlockUint4, true, whole};
  }
  // An outer scale that becomes a channel's factor would scale the offsets too.
  if (weight.offset && (outer || weight.outer_offset || !is_float(dtype))) return kProducts;
  if (outer.varies_by_group() || (outer && weight.rounding != Rounding::kNone)) return kProducts;
  for (const ScaleKind kind :
       {ScaleKind::kF16, ScaleKind::kBF16, ScaleKind::kF32, ScaleKind::kE4M3, ScaleKind::kE8M0}) {
    if (storage_type(kind) == dtype) return {kind, true, whole};
  }
  return kProducts;
}

std::vector<float> channel_factors_of(const Weight& weight, const ScalePlan& plan) {
  const bool all_scales = plan.kind == ScaleKind::kNone && (weight.scale || weight.outer_scale);
  const bool outer_scale = plan.copied && plan.kind != ScaleKind::kSquared &&
                           !has_block_factors(plan.kind) && weight.outer_scale;
  if (!all_scales && !outer_scale && !weight.final_scale) return {};
  std::vector<float> factors(weight.codes.channels, 1.0F);
  for (int64_t n = 0; n < weight.codes.channels; ++n) {
    if (all_scales) factors[n] = multiplier(weight, n, 0);
    if (outer_scale) factors[n] = weight.outer_scale.apply(1.0F, n, 0);
    factors[n] = weight.final_scale.apply(factors[n], n, 0);
  }
  return factors;
}

void lower_tables(const Weight& weight, const ScalePlan& plan,
                  const std::vector<int32_t>& group_of_unit, Matrix& matrix,
                  const Threads& threads) {
  const int64_t channels = weight.codes.channels;
  const auto picked = [&](const ScaleTable& table, const std::vector<int32_t>& columns) {
    return table ? pick_columns(table.values, channels, table.channel_block, columns, threads)
                 : Tensor{};
  };
  matrix.zero_points = picked({weight.zero_points}, group_of_unit);
  if (plan.copied) {
    matrix.scales = picked(weight.scale, group_of_unit);
    matrix.offsets = picked(weight.offset, group_of_unit);
  } else if (plan.kind != ScaleKind::kNone) {
    const auto scale = [&](int64_t n, int64_t group) { return multiplier(weight, n, group); };
    const auto offset = [&](int64_t n, int64_t group) { return weight.group_offset(n, group); };
    matrix.scales = computed_table(channels, group_of_unit, threads, scale);
    if (weight.offset) matrix.offsets = computed_table(channels, group_of_unit, threads, offset);
  }
  if (!has_block_factors(plan.kind)) return;
  const std::vector<int32_t> columns =
      columns_by_block(weight.outer_scale, matrix.format.segments.front(), group_of_unit);
  matrix.scale_factors = picked(weight.outer_scale, columns);
  matrix.offset_factors = picked(weight.outer_offset, columns);
}

void raise_tables(const Matrix& matrix, const ScalePlan& plan,
                  const std::vector<int32_t>& group_of_unit, Weight& weight,
                  const Threads& threads) {
  const auto picked = [&](const Tensor& table, const std::vector<int32_t>& columns) {
    return table ? pick_columns(table, weight.codes.channels, 1, columns, threads) : table;
  };
  const std::vector<int32_t> unit_of_group = inverted(group_of_unit, weight.groups);
  weight.zero_points = picked(matrix.zero_points, unit_of_group);
  if (plan.whole) {
    weight.scale.values = picked(matrix.scales, unit_of_group);
    weight.offset.values = picked(matrix.offsets, unit_of_group);
  }
  if (!has_block_factors(plan.kind)) return;
  const std::vector<int32_t> blocks =
      inverted(columns_by_block(weight.outer_scale, matrix.format.segments.front(), group_of_unit),
               weight.outer_scale.values.dim(1));
  weight.outer_scale.values = picked(matrix.scale_factors, blocks);
  weight.outer_offset.values = picked(matrix.offset_factors, blocks);
}

}  // namespace bitkiln
