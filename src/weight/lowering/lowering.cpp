#include "weight/lowering/lowering.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "weight/fields.hpp"
#include "weight/lowering/arrangement.hpp"
#include "weight/lowering/scale_plan.hpp"

namespace bitkiln {
namespace {

constexpr int64_t kTableAlignment = 16;

// Visits the tensors that raise() cannot work out from the matrix.
template <class AnyWeight, class Visit>
void for_each_original(AnyWeight& weight, const ScalePlan& plan, const Visit& visit) {
  for_each_tensor(weight, [&](std::string_view name, auto& tensor) {
    const bool in_matrix = name == "codes" || name == "group_of" || plan.holds(name);
    if (tensor && !in_matrix && name != "bias") visit(tensor);
  });
}

std::string key_of(const Tensor& tensor) { return tensor.describe(); }

std::string key_of(const CodeTable& table) {
  std::string key;
  for (const float value : table) key += text("{} ", value);
  return key;
}

std::string key_of(const std::vector<CodeRun>& runs) {
  std::string key;
  for (const CodeRun& run : runs) key += text("({} {} {})", run.columns, run.bits, run.zero_point);
  return key;
}

template <class Number>
std::string key_of(Number number) {
  return std::to_string(static_cast<int64_t>(number));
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
  const ScalePlan plan = plan_scales(weight, arrangement.segments, arrangement.group_of_unit);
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
                      weight.rounding == Rounding::kInt8,
                      static_cast<bool>(weight.offset),
                      weight.codes.table};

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
  for_each_original(weight, plan,
                    [&](const Tensor& tensor) { writer.append(tensor.data(), tensor.bytes()); });
  lowered.side_tables = writer.finish();
  blueprint.matrix_offset = lowered.side_tables.bytes();
  return lowered;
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
  std::string key = matrix.describe();
  for_each_field([&](const Field&, const auto& member) { key += ", " + key_of(member); }, outline);
  for (const Segment& segment : matrix.segments) {
    key += text(" ({} {} {})", segment.slots, segment.unit, segment.ragged_units);
  }
  return key + (source_of_slot ? ", gathered" : "");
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
  lower_tables(weight, plan_scales(weight, arrangement.segments, arrangement.group_of_unit),
               arrangement.group_of_unit, matrix, threads);
  if (matrix.format.is_ragged()) {
    matrix.unit_in_block = Tensor::of(DType::kU8, arrangement.unit_in_block);
  }
  return lowered;
}

Weight raise(const Blueprint& blueprint, const std::byte* side_tables, const Matrix& matrix,
             const Threads& threads) {
  Weight weight = blueprint.outline;
  const int32_t* groups = blueprint.group_of_unit.in(side_tables);
  const ScalePlan plan =
      plan_scales(weight, blueprint.matrix.segments, {groups, groups + blueprint.matrix.units()});
  const std::byte* next = blueprint.originals.in(side_tables);
  for_each_original(weight, plan, [&](Tensor& tensor) {
    tensor = Tensor::view(tensor.dtype(), tensor.shape(), next).clone();
    next += round_up(tensor.bytes(), kTableAlignment);
  });
  const Arrangement arrangement = read_arrangement(blueprint, side_tables, matrix, weight);
  weight.codes.words = words_by_column(weight.codes, arrangement, matrix.words, threads);

  weight.group_of = Tensor::zeros(DType::kI32, {blueprint.columns()});
  const std::vector<int32_t> unit_of_slot = arrangement.unit_of_slot();
  for (size_t slot = 0; slot < unit_of_slot.size(); ++slot) {
    const int32_t column = arrangement.column_of_slot[slot];
    if (column < 0) continue;
    weight.group_of.mutable_data<int32_t>()[column] =
        arrangement.group_of_unit.at(unit_of_slot[slot]);
  }
  raise_tables(matrix, plan, arrangement.group_of_unit, weight, threads);
  return weight;
}

}  // namespace bitkiln
