#include "backend/lookup.hpp"

#include "base/error.hpp"

namespace bitkiln {

bool can_look_up(const Blueprint& blueprint) {
  const Weight& weight = blueprint.outline;
  const MatrixFormat& matrix = blueprint.matrix;
  const CodeFamily family = family_of(matrix.element);
  const bool has_exact_codes = family == CodeFamily::kInteger || family == CodeFamily::kMinifloat ||
                               matrix.has_table_of_bytes();
  // A channel's factor is applied last, where the reference has only the final scale.
  const bool keeps_order = matrix.scales == ScaleKind::kNone
                               ? !weight.final_scale
                               : !weight.outer_scale || has_block_factors(matrix.scales);
  return !blueprint.has_transforms() && has_exact_codes && keeps_order && !weight.scale.divides &&
         weight.rounding == Rounding::kNone && matrix.segments.size() == 1 && !matrix.is_ragged() &&
         !matrix.has_zero_points && !blueprint.source_of_slot;
}

void check_can_look_up(const Blueprint& blueprint) {
  if (can_look_up(blueprint)) return;
  fail("the rows of this weight ({}) cannot be looked up", blueprint.matrix.describe());
}

}  // namespace bitkiln
