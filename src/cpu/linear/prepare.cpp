#include <algorithm>
#include <array>
#include <utility>

#include "cpu/linear/fine_quads.hpp"
#include "cpu/linear/stages.hpp"

namespace bitkiln::cpu {
namespace {

// Sums are scaled only at the end of a unit, so before that a row near either end of bf16's range
// would overflow or vanish. A power of two moves it inwards exactly. Returns what undoes that.
float bring_into_range(const RowKernels& kernels, float* values, int64_t count) {
  const float peak = kernels.peak(values, count);
  const float factor = peak > 0x1p64F ? 0x1p64F : (peak < 0x1p-64F ? 0x1p-64F : 1);
  if (factor != 1) kernels.scale(values, count, 1 / factor);
  return factor;
}

// InputTransform::rounds_to_int8. Returns the step, which is not finite if any entry is not.
float round_row(const RowKernels& kernels, float* values, float* spare, int64_t count) {
  kernels.store(values, count, DType::kF16, spare);
  kernels.load(DType::kF16, spare, count, values);
  const float step = round_to_half(kernels.peak(values, count) / 127);
  if (step == 0) {
    std::fill_n(values, count, 0.0F);
  } else {
    kernels.round_to_int8(values, count, step);
  }
  return step;
}

// Returns whether the limbs hold the span's values.
bool encode_limbs(const Batch& batch, int64_t index, int64_t row, const float* values) {
  const Span& span = batch.layer.layout.spans()[index];
  const Plan::Operands& limbs = batch.plan.limbs;
  alignas(64) std::array<float, size_t{kLimbs} * kSpan> digits;
  const bool exact = batch.layer.kernels.rows->split_units(
      values, span.slots, span.unit, limbs.method->kernels[span.segment].factor, digits.data(),
      batch.terms(limbs, index, row));
  for (int64_t limb = 0; limb < kLimbs; ++limb) {
    limbs.method->engine->encode(digits.data() + limb * kSpan, span.slots,
                                 batch.cells(limbs, index, row) + limb * limbs.method->row_cells());
  }
  batch.unsplit(index, row) = !exact;
  return exact;
}

void encode_whole(const Batch& batch, int64_t index, int64_t row, float* values) {
  const Span& span = batch.layer.layout.spans()[index];
  const RowKernels& kernels = *batch.layer.kernels.rows;
  const Plan::Operands& whole = batch.plan.whole;
  alignas(64) std::array<float, kSpan> heads;
  for (int64_t part = 0; part < whole.parts; ++part) {
    float* own = part + 1 < whole.parts ? heads.data() : values;
    if (own != values) kernels.peel(values, span.slots, own);
    kernels.measure_units(own, span.slots, span.unit, batch.layer.rounds_units,
                          whole.method->kernels[span.segment].factor,
                          batch.terms(whole, index, row) + part * kSpanUnits);
    whole.method->engine->encode(own, span.slots,
                                 batch.cells(whole, index, row) + part * whole.method->row_cells());
  }
}

}  // namespace

void prepare_row(const Batch& batch, int64_t row, float* scratch) {
  const Layer& layer = batch.layer;
  const Blueprint& blueprint = layer.blueprint;
  const InputTransform& before = blueprint.outline.before;
  const RowKernels& kernels = *layer.kernels.rows;
  const Call& call = batch.call;
  const int64_t columns = layer.columns;
  float* values = scratch;
  float* spare = scratch + batch.plan.row_floats;

  const int64_t first = (batch.first_row + row) * call.x_stride * size_of(call.dtype);
  const int64_t features = blueprint.in_features();
  kernels.load(call.dtype, static_cast<const std::byte*>(call.x) + first, features, values);
  std::fill(values + features, values + columns, 0.0F);
  const bool within_half = call.dtype == DType::kF16 || before.rounds_to_int8;
  float factor = within_half ? 1 : bring_into_range(kernels, values, features);

  if (blueprint.input_scales) {
    kernels.multiply(values, columns, blueprint.input_scales.in(call.packed));
  }
  if (layer.before) {
    layer.before.apply(layer.kernels, values, spare, columns);
    kernels.scale(values, columns, layer.before.normaliser());
  }
  for (int64_t i = 0; before.rotations && i < before.rotations.pairs.dim(0); ++i) {
    rotate_pairs(values, columns, before.rotations.group,
                 blueprint.pairs.in(call.packed) + i * columns,
                 blueprint.cos_sin.in(call.packed) + i * columns);
  }
  if (blueprint.source_of_slot) {
    kernels.gather(values, blueprint.source_of_slot.in(call.packed), layer.slots, spare);
    std::swap(values, spare);
  } else {
    std::fill(values + columns, values + layer.slots, 0.0F);
  }
  if (before.rounds_to_int8) factor = round_row(kernels, values, spare, layer.slots);

  batch.row_factor(row) = factor;
  for (int64_t index = 0; index < std::ssize(layer.layout.spans()); ++index) {
    float* own = values + layer.layout.spans()[index].first_slot;
    const bool split = batch.plan.limbs && encode_limbs(batch, index, row, own);
    if (!split) encode_whole(batch, index, row, own);
  }
  const Plan::Operands& limbs = batch.plan.limbs;
  if (batch.rows == 1 && limbs && limbs.method->has_row_kernels) list_fine_quads(batch);
}

}  // namespace bitkiln::cpu
