#include "weight/lowering/arrangement.hpp"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.hpp"
#include "weight/lowering/ragged_blocks.hpp"

namespace bitkiln {
namespace {

// The columns of one run that are in one group.
struct Group {
  int32_t number;
  std::vector<int32_t> columns;
};
using Groups = std::vector<Group>;

std::vector<Groups> groups_by_run(const Weight& weight) {
  const auto group_of = [&](int32_t column) { return weight.group_of.data<int32_t>()[column]; };
  std::vector<Groups> runs;
  int32_t first_column = 0;
  for (const CodeRun& run : weight.codes.runs) {
    std::vector<int32_t> sorted(run.columns);
    std::iota(sorted.begin(), sorted.end(), first_column);
    std::ranges::stable_sort(sorted, {}, group_of);
    Groups& groups = runs.emplace_back();
    for (const int32_t column : sorted) {
      if (groups.empty() || groups.back().number != group_of(column)) {
        groups.push_back({group_of(column), {}});
      }
      groups.back().columns.push_back(column);
    }
    first_column += static_cast<int32_t>(run.columns);
  }
  return runs;
}

double bits_per_channel(const Segment& segment) {
  constexpr int64_t kScaleBits = 16;
  return static_cast<double>(segment.slots * segment.bits + segment.units() * kScaleBits);
}

// With the unit that makes a channel smallest. A shorter unit also means more work per slot, so it
// has to save a little more than nothing.
Segment padded_segment(const CodeRun& run, const Groups& groups, int slot_multiple) {
  constexpr double kWorthwhile = 0.98;
  const auto with_unit = [&](int unit) {
    int64_t slots = 0;
    for (const Group& group : groups) slots += round_up(std::ssize(group.columns), unit);
    return Segment{round_up(slots, slot_multiple), run.bits, unit, run.zero_point};
  };
  Segment best = with_unit(128);
  for (const int unit : {64, 32, 16}) {
    const Segment other = with_unit(unit);
    if (bits_per_channel(other) < kWorthwhile * bits_per_channel(best)) best = other;
  }
  return best;
}

// It has room for any sizes of the groups, so that a stack's experts get equal segments.
Segment ragged_segment(const CodeRun& run, int64_t groups, int grain) {
  const int64_t blocks = ceil_div(run.columns + groups * (grain - 1), kRaggedSlots);
  const int64_t units = std::min<int64_t>(portions_per_block(groups, blocks), kRaggedSlots / grain);
  return {blocks * kRaggedSlots, run.bits, kRaggedSlots, run.zero_point, static_cast<int>(units)};
}

std::vector<Segment> choose_segments(const Weight& weight, const std::vector<Groups>& runs,
                                     int slot_multiple, int ragged_grain) {
  // Ragged kernels do about twice the work for each slot, so a little padding is the better buy.
  constexpr double kTolerablePadding = 1.25;
  std::vector<Segment> padded;
  std::vector<Segment> ragged;
  double excess = 0;
  for (size_t i = 0; i < runs.size(); ++i) {
    const CodeRun& run = weight.codes.runs[i];
    padded.push_back(padded_segment(run, runs[i], slot_multiple));
    if (ragged_grain == 0 || weight.rounding == Rounding::kInt8) continue;
    const int64_t groups = runs.size() == 1 ? weight.groups : std::ssize(runs[i]);
    ragged.push_back(ragged_segment(run, std::min(groups, run.columns), ragged_grain));
    excess += bits_per_channel(padded[i]) - kTolerablePadding * bits_per_channel(ragged[i]);
  }
  const CodeFamily family = family_of(weight.codes.element);
  const bool has_ragged_kernels =
      (family == CodeFamily::kInteger || family == CodeFamily::kMinifloat) &&
      !is_condensed(weight.codes.element) && weight.scale.varies_by_group() && !weight.offset;
  return !ragged.empty() && has_ragged_kernels && (weight.thinned || excess > 0) ? ragged : padded;
}

void place_padded(const Segment& segment, const Groups& groups, Arrangement& arrangement) {
  auto& columns = arrangement.column_of_slot;
  auto& units = arrangement.group_of_unit;
  const size_t end_slot = columns.size() + segment.slots;
  const size_t end_unit = units.size() + segment.units();
  for (const Group& group : groups) {
    const int64_t size = std::ssize(group.columns);
    units.insert(units.end(), ceil_div(size, segment.unit), group.number);
    columns.insert(columns.end(), group.columns.begin(), group.columns.end());
    columns.insert(columns.end(), round_up(size, segment.unit) - size, -1);
  }
  columns.resize(end_slot, -1);
  units.resize(end_unit, -1);
}

void place_ragged(const Segment& segment, const Groups& groups, int grain,
                  Arrangement& arrangement) {
  auto& [segments, columns, units, unit_in_block] = arrangement;
  std::vector<int64_t> sizes;
  for (const Group& group : groups) sizes.push_back(round_up(std::ssize(group.columns), grain));
  for (const auto& block :
       deal_out(sizes, segment.slots / kRaggedSlots, kRaggedSlots, segment.ragged_units)) {
    const size_t end_slot = columns.size() + kRaggedSlots;
    const size_t end_unit = units.size() + segment.ragged_units;
    uint8_t unit = 0;
    for (const Portion& portion : block) {
      const Group& group = groups[portion.item];
      for (int64_t i = portion.begin; i < portion.end; ++i) {
        columns.push_back(i < std::ssize(group.columns) ? group.columns[i] : -1);
      }
      units.push_back(group.number);
      unit_in_block.resize(columns.size(), unit++);
    }
    columns.resize(end_slot, -1);
    units.resize(end_unit, -1);
    unit_in_block.resize(end_slot, block.empty() ? 0 : unit - 1);
  }
}

// One stream of fields in a row of the source, and what it becomes in a row of the destination.
struct Move {
  int bits;
  int64_t source_fields;
  std::vector<int32_t> source_of_field;  // `source_fields` for a field that stays zero

  int64_t source_words() const { return ceil_div(source_fields * bits, 32); }
  int64_t words() const { return ceil_div(std::ssize(source_of_field) * bits, 32); }

  bool keeps_order() const {
    const int64_t shared = std::min<int64_t>(source_fields, std::ssize(source_of_field));
    for (int64_t i = 0; i < shared; ++i) {
      if (source_of_field[i] != i) return false;
    }
    return true;
  }

  // `fields` has room for source_fields + 1 bytes.
  void reorder(const uint32_t* source, uint32_t* destination, uint8_t* fields) const {
    const int width = bits;
    for (int64_t i = 0, count = source_fields; i < count; ++i)
      fields[i] = get_field(source, width, i);
    fields[source_fields] = 0;
    uint64_t pending = 0;
    int filled = 0;
    for (const int32_t index : source_of_field) {
      pending |= uint64_t{fields[index]} << filled;
      filled += width;
      if (filled >= 32) {
        *destination++ = static_cast<uint32_t>(pending);
        pending >>= 32;
        filled -= 32;
      }
    }
    if (filled > 0) *destination = static_cast<uint32_t>(pending);
  }
};

Tensor move_fields(const Tensor& source, const std::vector<Move>& moves, const Threads& threads) {
  const int64_t source_words = source.dim(1);
  int64_t row_words = 0;
  for (const Move& move : moves) row_words += move.words();
  const bool in_order = std::ranges::all_of(moves, &Move::keeps_order);
  if (in_order && row_words == source_words) return source;

  Tensor result = Tensor::zeros(DType::kU32, {source.dim(0), row_words});
  threads.for_ranges(source.dim(0), 64, [&](int64_t begin, int64_t end) {
    const uint32_t* from = source.data<uint32_t>() + begin * source_words;
    uint32_t* to = result.mutable_data<uint32_t>() + begin * row_words;
    std::vector<uint8_t> fields;
    for (int64_t n = begin; n < end; ++n) {
      for (const Move& move : moves) {
        if (in_order) {
          std::copy_n(from, std::min(move.words(), move.source_words()), to);
        } else {
          fields.resize(move.source_fields + 1);
          move.reorder(from, to, fields.data());
        }
        from += move.source_words();
        to += move.words();
      }
    }
  });
  return result;
}

enum class Towards { kSlots, kColumns };

std::vector<Move> moves_of(const Codes& codes, const Arrangement& arrangement, Towards direction) {
  std::vector<Move> moves;
  const int32_t* column_of_slot = arrangement.column_of_slot.data();
  int64_t first_column = 0;
  for (size_t i = 0; i < codes.runs.size(); ++i) {
    const int64_t columns = codes.runs[i].columns;
    const int64_t slots = arrangement.segments[i].slots;
    const bool to_slots = direction == Towards::kSlots;
    Move move{codes.runs[i].bits, to_slots ? columns : slots, {}};
    move.source_of_field.assign(to_slots ? slots : columns,
                                static_cast<int32_t>(move.source_fields));
    for (int32_t slot = 0; slot < slots; ++slot) {
      if (column_of_slot[slot] < 0) continue;
      const auto column = static_cast<int32_t>(column_of_slot[slot] - first_column);
      move.source_of_field[to_slots ? slot : column] = to_slots ? column : slot;
    }
    moves.push_back(std::move(move));
    column_of_slot += slots;
    first_column += columns;
  }
  return moves;
}

}  // namespace

std::vector<int32_t> Arrangement::unit_of_slot() const {
  std::vector<int32_t> units;
  int64_t first = 0;
  for (const Segment& segment : segments) {
    for (int64_t slot = 0; slot < segment.slots; ++slot) {
      const int within = unit_in_block.empty() ? 0 : unit_in_block[units.size()];
      units.push_back(static_cast<int32_t>(first + segment.units_in(slot) + within));
    }
    first += segment.units();
  }
  return units;
}

Arrangement arrange(const Weight& weight, int slot_multiple, int ragged_grain) {
  const std::vector<Groups> runs = groups_by_run(weight);
  Arrangement arrangement{choose_segments(weight, runs, slot_multiple, ragged_grain), {}, {}, {}};
  for (size_t i = 0; i < runs.size(); ++i) {
    const Segment& segment = arrangement.segments[i];
    if (segment.ragged_units > 0) {
      place_ragged(segment, runs[i], ragged_grain, arrangement);
    } else {
      place_padded(segment, runs[i], arrangement);
    }
  }
  return arrangement;
}

Tensor words_by_slot(const Codes& codes, const Arrangement& arrangement, const Threads& threads) {
  if (is_trellis(codes.element)) return codes.words;  // whole tiles, which need no padding
  return move_fields(codes.words, moves_of(codes, arrangement, Towards::kSlots), threads);
}

Tensor words_by_column(const Codes& codes, const Arrangement& arrangement, const Tensor& by_slot,
                       const Threads& threads) {
  if (is_trellis(codes.element)) return by_slot;
  return move_fields(by_slot, moves_of(codes, arrangement, Towards::kColumns), threads);
}

}  // namespace bitkiln
