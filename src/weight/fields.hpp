#pragma once

#include <string_view>
#include <type_traits>

#include "weight/weight.hpp"

// The one list of a Weight's fields. Archives, the keys of blueprints and concat() all go by it.
namespace bitkiln {

struct Field {
  std::string_view name;
  // Whether all channels share it, so that weights can be joined only if they agree on it.
  bool is_shared = false;
  int version = 1;  // of the first archive that has it
};

// Calls visit(field, member...) with that member of each of the weights. The order is that of an
// archive, so a new field goes last, with the next version.
template <class Visit, class... Weights>
void for_each_field(const Visit& visit, Weights&... w) {
  const auto shared = [&](std::string_view name, auto&... members) {
    visit(Field{name, true}, members...);
  };
  const auto table = [&](Field field, auto&... tables) {
    visit(field, tables.values...);
    visit(field, tables.channel_block...);
    visit(field, tables.divides...);
  };
  const auto table_layout = [&](std::string_view name, auto&... tables) {
    visit(Field{name, false, 3}, tables.group_block...);
    visit(Field{name, false, 3}, tables.encoding...);
  };
  shared("in_features", w.in_features...);
  visit(Field{"out_features"}, w.out_features...);
  shared("element", w.codes.element...);
  visit(Field{"channels"}, w.codes.channels...);
  visit(Field{"runs"}, w.codes.runs...);
  visit(Field{"codes"}, w.codes.words...);
  shared("groups", w.groups...);
  shared("group_of", w.group_of...);
  visit(Field{"zero_points"}, w.zero_points...);
  table({"scale"}, w.scale...);
  table({"outer_scale"}, w.outer_scale...);
  table({"final_scale"}, w.final_scale...);
  shared("rounding", w.rounding...);
  shared("input_hadamard", w.before.hadamard.block...);
  shared("input_hadamard", w.before.hadamard.outer...);
  shared("output_hadamard", w.after.hadamard.block...);
  shared("output_hadamard", w.after.hadamard.outer...);
  shared("input_scales", w.before.scales...);
  shared("rotation_group", w.before.rotations.group...);
  shared("pairs", w.before.rotations.pairs...);
  shared("angles", w.before.rotations.angles...);
  shared("permutation", w.before.permutation...);
  shared("rounds_to_int8", w.before.rounds_to_int8...);
  visit(Field{"output_scales"}, w.after.scales...);
  visit(Field{"bias"}, w.bias...);
  visit(Field{"thinned", false, 2}, w.thinned...);
  visit(Field{"table", true, 3}, w.codes.table...);
  table({"offset", false, 3}, w.offset...);
  table({"outer_offset", false, 3}, w.outer_offset...);
  table_layout("scale", w.scale...);
  table_layout("outer_scale", w.outer_scale...);
  table_layout("final_scale", w.final_scale...);
  table_layout("offset", w.offset...);
  table_layout("outer_offset", w.outer_offset...);
}

// Calls visit(name, tensor) on every tensor of a Weight or const Weight, absent ones too.
template <class AnyWeight, class Visit>
void for_each_tensor(AnyWeight& weight, const Visit& visit) {
  for_each_field(
      [&]<class Member>(const Field& field, Member& member) {
        if constexpr (std::is_same_v<const Member, const Tensor>) visit(field.name, member);
      },
      weight);
}

}  // namespace bitkiln
