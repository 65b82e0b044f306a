#include "weight/lowering/lowering.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "weight/lowering/arrangement.hpp"

namespace bitkiln {
namespace {

constexpr int64_t kTableAlignment = 16;
constexpr int64_t kChannelsPerTable = 256;

// How the scale chain is divided between the matrix and the channel factors.
struct ScalePlan {
  ScaleKind kind = ScaleKind::kNone;
  bool copied = false;  // the matrix has entries of Weight::scale, not products worked out here
  bool whole = false;   // and it has all of them, so no original is kept
};

ScalePlan plan_scales(const Weight& weight) {
  const ScaleTable& scale = weight.scale;
  const ScaleTable& outer = weight.outer_scale;
  if (!scale.varies_by_group() && !outer.varies_by_group() && weight.rounding != Rounding::kInt8) {
    return {};
  }
  if (!scale || scale.divides) return {ScaleKind::kF32};
  const bool whole = scale.channel_block == 1 && scale.values.dim(1) == weight.groups;
  if (scale.values.dtype() == DType::kU8) {
    const bool one_factor_per_group =
        outer && outer.values.dim(0) == 1 && outer.values.dtype() == DType::kF16 && !outer.divides;
    if (one_factor_per_group && weight.rounding == Rounding::kHalf && !weight.zero_points &&
        weight.codes.element == Element::kInteger) {
      return {ScaleKind::kSquared, true, whole};
    }
    return {ScaleKind::kF32};
  }
  if (outer.varies_by_group() || (outer && weight.rounding != Rounding::kNone)) {
    return {ScaleKind::kF32};
  }
  auto kind = ScaleKind::kF16;
  while (storage_type(kind) != scale.values.dtype()) {
    kind = static_cast<ScaleKind>(static_cast<int>(kind) + 1);
  }
  return {kind, true, whole};
}

float multiplier(const Weight& weight, int64_t channel, int64_t group) {
  const float scale = weight.group_scale(channel, group);
  return weight.scale.divides ? 1.0F / scale : scale;
}

// Visits the tensors that raise() cannot work out from the matrix.
template <class AnyWeight, class Visit>
void for_each_original(AnyWeight& weight, const Visit& visit) {
  const bool scale_is_in_matrix = plan_scales(weight).whole;
  for_each_tensor(weight, [&](std::string_view name, auto& tensor) {
    const bool in_matrix = name == "codes" || name == "group_of" || name == "zero_points" ||
                           (name == "scale" && scale_is_in_matrix);
    if (tensor && !in_matrix && name != "bias") visit(tensor);
  });
}

// Empty if slot s takes entry s of the input.
std::vector<int32_t> sources_of(const Weight& weight, const Arrangement& arrangement) {
  std::vector<int32_t> sources = arrangement.column_of_slot;
  bool in_place = !weight.before.permutation && arrangement.unit_in_block.empty();
  const int64_t columns = weight.codes.columns();
  for (int64_t slot = 0; slot < std::ssize(sources); ++slot) {
    in_place = in_place && sources[slot] == (slot < columns ? slot : -1);
    if (weight.before.permutation && sources[slot] >= 0) {
      sources[slot] = weight.before.permutation.data<int32_t>()[sources[slot]];
    }
  }
  return in_place ? std::vector<int32_t>{} : sources;
}

// Empty if every factor is 1.
std::vector<float> channel_factors_of(const Weight& weight, const ScalePlan& plan) {
  const bool all_scales = plan.kind == ScaleKind::kNone && (weight.scale || weight.outer_scale);
  const bool outer_scale = plan.copied && plan.kind != ScaleKind::kSquared && weight.outer_scale;
  if (!all_scales && !outer_scale && !weight.final_scale) return {};
  std::vector<float> factors(weight.codes.channels, 1.0F);
  for (int64_t n = 0; n < weight.codes.channels; ++n) {
    if (all_scales) factors[n] = multiplier(weight, n, 0);
    if (outer_scale) factors[n] = weight.outer_scale.apply(1.0F, n, 0);
    factors[n] = weight.final_scale.apply(factors[n], n, 0);
  }
  return factors;
}

class SideTableWriter {
 public:
  // Leaves `table` absent if there are no entries.
  template <class T>
  void add(SideTable<T>& table, const T* entries, int64_t count) {
    if (count == 0) return;
    table.offset = std::ssize(bytes_);
    append(entries, count * static_cast<int64_t>(sizeof(T)));
  }
  template <class T>
  void add(SideTable<T>& table, const std::vector<T>& entries) {
    add(table, entries.data(), std::ssize(entries));
  }
  template <class T>
  void add(SideTable<T>& table, const Tensor& entries) {
    add(table, entries.data<T>(), entries.size());
  }

  void append(const void* data, int64_t size) {
    const auto* begin = static_cast<const uint8_t*>(data);
    bytes_.insert(bytes_.end(), begin, begin + size);
    bytes_.resize(round_up(std::ssize(bytes_), kTableAlignment));
  }

  int64_t size() const { return std::ssize(bytes_); }

  Tensor finish() {
    bytes_.resize(round_up(size(), 256));
    return Tensor::of(DType::kU8, bytes_);
  }

 private:
  std::vector<uint8_t> bytes_;
};

// All of a lowered weight but the matrix's numbers.
Lowered lower_side_tables(const Weight& weight, const Arrangement& arrangement) {
  const ScalePlan plan = plan_scales(weight);
  Lowered lowered;
  Blueprint& blueprint = lowered.blueprint;
  blueprint.outline = weight;
  blueprint.outline.bias = {};
  for_each_tensor(blueprint.outline, [](std::string_view, Tensor& tensor) {
    if (tensor) tensor = Tensor::outline(tensor.dtype(), tensor.shape());
  });
  blueprint.matrix = {weight.codes.element,
                      weight.codes.channels,
                      arrangement.segments,
                      plan.kind,
                      static_cast<bool>(weight.zero_points),
                      weight.rounding == Rounding::kInt8};

  std::vector<float> cos_sin;
  const Tensor& angles = weight.before.rotations.angles;
  for (int64_t i = 0; i < angles.size(); ++i) {
    cos_sin.insert(cos_sin.end(), {std::cos(angles.float_at(i)), std::sin(angles.float_at(i))});
  }
  std::vector<float> unit_factors;
  if (plan.kind == ScaleKind::kSquared) {
    for (const int32_t group : arrangement.group_of_unit) {
      unit_factors.push_back(group < 0 ? 0.0F : weight.outer_scale.at(0, group));
    }
  }

  SideTableWriter writer;
  writer.add(blueprint.input_scales, weight.before.scales.to_float());
  writer.add(blueprint.pairs, weight.before.rotations.pairs);
  writer.add(blueprint.cos_sin, cos_sin);
  writer.add(blueprint.source_of_slot, sources_of(weight, arrangement));
  writer.add(blueprint.unit_factors, unit_factors);
  writer.add(blueprint.channel_factors, channel_factors_of(weight, plan));
  writer.add(blueprint.output_scales, weight.after.scales.to_float());
  writer.add(blueprint.group_of_unit, arrangement.group_of_unit);
  blueprint.originals.offset = writer.size();
  for_each_original(weight,
                    [&](const Tensor& tensor) { writer.append(tensor.data(), tensor.bytes()); });
  lowered.side_tables = writer.finish();
  blueprint.matrix_offset = lowered.side_tables.bytes();
  return lowered;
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
  threads.for_ranges(rows, kChannelsPerTable, [&](int64_t begin, int64_t end) {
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

Tensor unit_scales_of(const Weight& weight, const std::vector<int32_t>& group_of_unit,
                      const Threads& threads) {
  const ScalePlan plan = plan_scales(weight);
  const int64_t channels = weight.codes.channels;
  if (plan.kind == ScaleKind::kNone) return {};
  if (plan.copied) {
    return pick_columns(weight.scale.values, channels, weight.scale.channel_block, group_of_unit,
                        threads);
  }
  Tensor scales = Tensor::zeros(DType::kF32, {channels, std::ssize(group_of_unit)});
  threads.for_ranges(channels, kChannelsPerTable, [&](int64_t begin, int64_t end) {
    float* next = scales.mutable_data<float>() + begin * scales.dim(1);
    for (int64_t n = begin; n < end; ++n) {
      for (const int32_t group : group_of_unit)
        *next++ = group < 0 ? 0 : multiplier(weight, n, group);
    }
  });
  return scales;
}

// `weight` has its originals back.
Arrangement read_arrangement(const Blueprint& blueprint, const std::byte* side_tables,
                             const Matrix& matrix, const Weight& weight) {
  Arrangement arrangement{blueprint.matrix.segments, {}, {}, {}};
  const uint8_t* units = matrix.unit_in_block.data<uint8_t>();
  arrangement.unit_in_block.assign(units, units + matrix.unit_in_block.size());
  const int32_t* groups = blueprint.group_of_unit.in(side_tables);
  arrangement.group_of_unit.assign(groups, groups + blueprint.matrix.units());

  std::vector<int32_t> column_of_source(blueprint.columns());
  std::iota(column_of_source.begin(), column_of_source.end(), 0);
  for (int32_t column = 0; column < weight.before.permutation.size(); ++column) {
    column_of_source.at(weight.before.permutation.data<int32_t>()[column]) = column;
  }
  const int32_t* sources = blueprint.source_of_slot.in(side_tables);
  for (int64_t slot = 0, slots = blueprint.matrix.slots(); slot < slots; ++slot) {
    const int64_t source = sources != nullptr ? sources[slot] : slot;
    const bool padding = source < 0 || source >= std::ssize(column_of_source);
    arrangement.column_of_slot.push_back(padding ? -1 : column_of_source[source]);
  }
  return arrangement;
}

}  // namespace

std::string Blueprint::key() const {
  const Weight& weight = outline;
  std::string key = text("{} {} {} {} {} {} {} {} {} {} {}", weight.in_features,
                         weight.out_features, matrix.describe(), static_cast<int>(weight.rounding),
                         weight.before.hadamard.block, weight.before.hadamard.outer,
                         weight.before.rotations.group, weight.before.rounds_to_int8,
                         weight.after.hadamard.block, weight.after.hadamard.outer, weight.groups);
  for (const ScaleTable* table : {&weight.scale, &weight.outer_scale, &weight.final_scale}) {
    key += text(" {}{}", table->divides ? '/' : '*', table->channel_block);
  }
  for (size_t i = 0; i < matrix.segments.size(); ++i) {
    const Segment& segment = matrix.segments[i];
    key += text(" ({} {} {} {} {})", weight.codes.runs[i].columns, segment.slots, segment.unit,
                segment.zero_point, segment.ragged_units);
  }
  for_each_tensor(weight,
                  [&](std::string_view, const Tensor& tensor) { key += ", " + tensor.describe(); });
  return key + (source_of_slot ? ", gathered" : "") + (weight.thinned ? ", thinned" : "");
}

Blueprint blueprint_of(const Weight& weight, int slot_multiple, int ragged_grain) {
  return lower_side_tables(weight, arrange(weight, slot_multiple, ragged_grain)).blueprint;
}

Lowered lower(const Weight& weight, int slot_multiple, const Threads& threads, int ragged_grain) {
  const Arrangement arrangement = arrange(weight, slot_multiple, ragged_grain);
  Lowered lowered = lower_side_tables(weight, arrangement);
  Matrix& matrix = lowered.matrix;
  matrix.format = lowered.blueprint.matrix;
  matrix.words = words_by_slot(weight.codes, arrangement, threads);
  matrix.scales = unit_scales_of(weight, arrangement.group_of_unit, threads);
  if (weight.zero_points) {
    matrix.zero_points = pick_columns(weight.zero_points, weight.codes.channels, 1,
                                      arrangement.group_of_unit, threads);
  }
  if (matrix.format.is_ragged()) {
    matrix.unit_in_block = Tensor::of(DType::kU8, arrangement.unit_in_block);
  }
  return lowered;
}

Weight raise(const Blueprint& blueprint, const std::byte* side_tables, const Matrix& matrix,
             const Threads& threads) {
  Weight weight = blueprint.outline;
  const std::byte* next = blueprint.originals.in(side_tables);
  for_each_original(weight, [&](Tensor& tensor) {
    tensor = Tensor::view(tensor.dtype(), tensor.shape(), next).clone();
    next += round_up(tensor.bytes(), kTableAlignment);
  });
  const Arrangement arrangement = read_arrangement(blueprint, side_tables, matrix, weight);
  weight.codes.words = words_by_column(weight.codes, arrangement, matrix.words, threads);

  weight.group_of = Tensor::zeros(DType::kI32, {blueprint.columns()});
  std::vector<int32_t> unit_of_group(weight.groups, -1);
  const std::vector<int32_t> unit_of_slot = arrangement.unit_of_slot();
  for (size_t slot = 0; slot < unit_of_slot.size(); ++slot) {
    const int32_t column = arrangement.column_of_slot[slot];
    if (column < 0) continue;
    const int32_t group = arrangement.group_of_unit.at(unit_of_slot[slot]);
    unit_of_group.at(group) = unit_of_slot[slot];
    weight.group_of.mutable_data<int32_t>()[column] = group;
  }
  const auto by_group = [&](const Tensor& by_unit) {
    return pick_columns(by_unit, weight.codes.channels, 1, unit_of_group, threads);
  };
  if (plan_scales(weight).whole) weight.scale.values = by_group(matrix.scales);
  if (weight.zero_points) weight.zero_points = by_group(matrix.zero_points);
  return weight;
}

}  // namespace bitkiln
