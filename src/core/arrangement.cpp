#include "core/arrangement.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"

namespace bitkiln {
namespace {

int64_t padded_slots(const std::vector<int64_t>& group_sizes, int unit, int slot_multiple) {
  int64_t slots = 0;
  for (const int64_t size : group_sizes) slots += round_up(size, unit);
  return round_up(slots, slot_multiple);
}

// The unit that makes a channel smallest. A shorter unit also means more work per slot, so it has
// to save a little more than nothing.
int choose_unit(const std::vector<int64_t>& group_sizes, int bits, int slot_multiple) {
  constexpr double kScaleBits = 16;
  constexpr double kWorthwhile = 0.98;
  const auto size_in_bits = [&](int unit) {
    return static_cast<double>(padded_slots(group_sizes, unit, slot_multiple)) *
           (bits + kScaleBits / unit);
  };
  int best = 128;
  for (const int unit : {64, 32, 16}) {
    if (size_in_bits(unit) < kWorthwhile * size_in_bits(best)) best = unit;
  }
  return best;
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

enum class Direction { kToSlots, kToColumns };

std::vector<Move> moves_of(const Codes& codes, const Arrangement& arrangement,
                           Direction direction) {
  std::vector<Move> moves;
  const int32_t* column_of_slot = arrangement.column_of_slot.data();
  int64_t first_column = 0;
  for (size_t i = 0; i < codes.runs.size(); ++i) {
    const int64_t columns = codes.runs[i].columns;
    const int64_t slots = arrangement.segments[i].slots;
    const bool to_slots = direction == Direction::kToSlots;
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

Arrangement arrange(const Weight& weight, int slot_multiple) {
  Arrangement arrangement;
  const auto group_of = [&](int32_t column) { return weight.group_of.data<int32_t>()[column]; };
  int32_t first_column = 0;
  for (const CodeRun& run : weight.codes.runs) {
    std::vector<int32_t> sorted(run.columns);
    std::iota(sorted.begin(), sorted.end(), first_column);
    std::ranges::stable_sort(sorted, {}, group_of);
    std::vector<int64_t> group_sizes;
    for (size_t i = 0; i < sorted.size(); ++i) {
      if (i == 0 || group_of(sorted[i]) != group_of(sorted[i - 1])) group_sizes.push_back(0);
      ++group_sizes.back();
    }

    const int unit = choose_unit(group_sizes, run.bits, slot_multiple);
    const Segment segment{padded_slots(group_sizes, unit, slot_multiple), run.bits, unit,
                          run.zero_point};
    arrangement.segments.push_back(segment);
    auto& column_of_slot = arrangement.column_of_slot;
    auto& group_of_unit = arrangement.group_of_unit;
    const size_t end_slot = column_of_slot.size() + segment.slots;
    const size_t end_unit = group_of_unit.size() + segment.units();
    auto next = sorted.begin();
    for (const int64_t size : group_sizes) {
      group_of_unit.insert(group_of_unit.end(), ceil_div(size, unit), group_of(*next));
      column_of_slot.insert(column_of_slot.end(), next, next + size);
      column_of_slot.insert(column_of_slot.end(), round_up(size, unit) - size, -1);
      next += size;
    }
    column_of_slot.resize(end_slot, -1);
    group_of_unit.resize(end_unit, -1);
    first_column += static_cast<int32_t>(run.columns);
  }
  return arrangement;
}

Tensor words_by_slot(const Codes& codes, const Arrangement& arrangement, const Threads& threads) {
  return move_fields(codes.words, moves_of(codes, arrangement, Direction::kToSlots), threads);
}

Tensor words_by_column(const Codes& codes, const Arrangement& arrangement, const Tensor& by_slot,
                       const Threads& threads) {
  return move_fields(by_slot, moves_of(codes, arrangement, Direction::kToColumns), threads);
}

}  // namespace bitkiln
