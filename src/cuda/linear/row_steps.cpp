#include "cuda/linear/row_steps.hpp"

#include "cuda/linear/schedule/schedule_table.hpp"

#include <algorithm>
#include <cmath>

namespace bitkiln::cuda {
namespace {

bool has_aligned_rows(const Call& call) {
  return is_aligned(call.x, 16) && (call.rows == 1 || call.x_stride % 8 == 0);
}

RowTransform with_hadamard(RowTransform steps, const Hadamard& hadamard) {
  if (!hadamard) return steps;
  steps.normalises = true;
  steps.hadamard_block = static_cast<int>(hadamard.block);
  steps.hadamard_outer = hadamard.outer;
  return steps;
}

float norm_of(const RowTransform& steps) {
  return static_cast<float>(1 / std::sqrt(static_cast<double>(steps.hadamard_block)));
}

}  // namespace

InputSteps::InputSteps(const Blueprint& blueprint, const Problem& problem)
    : blueprint_(blueprint),
      multiprocessors_(problem.device.multiprocessors),
      slots_(problem.blocks * kBlockSlots),
      most_exact_rows_(problem.most_exact_rows()) {
  const InputTransform& before = blueprint.outline.before;
  const bool changes =
      before.scales || before.hadamard || before.rotations || before.rounds_to_int8;
  reads_in_place_ = !changes && !blueprint.source_of_slot && blueprint.in_features() % 64 == 0;
  if (!changes) return;
  const auto scaled = static_cast<bool>(blueprint.input_scales);
  const int rounds = before.rotations ? static_cast<int>(before.rotations.pairs.dim(0)) : 0;
  const int group = rounds > 0 ? static_cast<int>(before.rotations.group) : 1;
  if (rounds > 0 && !before.hadamard && !blueprint.source_of_slot && !before.rounds_to_int8) {
    rotation_ = shaped(RowRotation{.input = problem.format.output,
                                   .output = problem.format.operand,
                                   .scaled = scaled,
                                   .group = group,
                                   .rounds = rounds,
                                   .by_matrix = !problem.batch_invariant},
                       false, problem.device);
    return;
  }
  const RowTransform steps{.input = problem.format.output,
                           .scales_input = scaled,
                           .rotation_group = group,
                           .rotation_rounds = rounds,
                           .gathered_slots = blueprint.source_of_slot ? slots_ : 0,
                           .rounds_to_int8 = before.rounds_to_int8,
                           .output = problem.format.operand};
  transform_ = shaped(with_hadamard(steps, before.hadamard),
                      blueprint.source_of_slot ? blueprint.columns() : slots_, problem.device);
}

bool InputSteps::can_skip(const Call& call) const {
  const bool takes_bytes = call.rows > most_exact_rows_;
  // Rounding takes sorted rows, and a routed kernel counts the 16-byte pieces of x in 32 bits.
  if (call.routing != nullptr &&
      (takes_bytes || call.x_stride >= (int64_t{1} << 35) / kMaxLaunchRows))
    return false;
  return reads_in_place_ && has_aligned_rows(call) &&
         (call.rows == 1 || call.x_stride >= blueprint_.in_features());
}

KernelSource InputSteps::source() const {
  if (rotation_) return rotation_source(*rotation_);
  return transform_ ? transform_source(*transform_) : gather_source();
}

void InputSteps::launch(const Kernel& kernel, const Call& call, void* staged,
                        const RowRouting& routing, const LaunchOrder& order) const {
  if (!transform_ && !rotation_) return launch_gather(kernel, call, staged, routing, order);
  TransformArguments arguments{};
  arguments.input = call.x;
  arguments.output = staged;
  arguments.input_scales = blueprint_.input_scales.in(call.packed);
  arguments.pairs = blueprint_.pairs.in(call.packed);
  arguments.turns = blueprint_.cos_sin.in(call.packed);
  arguments.sources = blueprint_.source_of_slot.in(call.packed);
  arguments.input_stride = call.x_stride;
  arguments.output_stride = slots_;
  arguments.inputs = static_cast<int>(blueprint_.in_features());
  arguments.columns = static_cast<int>(blueprint_.columns());
  arguments.outputs = slots_;
  arguments.rows = call.rows;
  if (rotation_)
    return launch_rotation(kernel, *rotation_, arguments, multiprocessors_, routing, order);
  arguments.scale = norm_of(*transform_);
  launch_transform(kernel, *transform_, arguments, routing, order);
}

void InputSteps::launch_gather(const Kernel& kernel, const Call& call, void* staged,
                               const RowRouting& routing, const LaunchOrder& order) const {
  constexpr int kSharedBytes = 64 * 1024;
  constexpr int kPassSlots = kGatherThreads * kGatherRun;
  const auto rows = static_cast<int>(call.rows);
  const auto columns = static_cast<int>(blueprint_.in_features());
  const bool whole_pieces = has_aligned_rows(call) && columns % 8 == 0;
  const bool through_shared =
      blueprint_.source_of_slot && whole_pieces && 2 * columns <= kSharedBytes;
  // Few rows are cut up to reach every SM; many share each read of the table of sources.
  const int parts = std::clamp(multiprocessors_ / rows, 1, pieces(slots_, kPassSlots));
  const int block_rows =
      call.routing != nullptr
          ? 1
          : std::max(1, std::min({rows / (4 * multiprocessors_), 4, kSharedBytes / 2 / columns}));
  const GatherArguments arguments{static_cast<const unsigned short*>(call.x),
                                  blueprint_.source_of_slot.in(call.packed),
                                  static_cast<unsigned short*>(staged),
                                  routing,
                                  call.x_stride,
                                  rows,
                                  columns,
                                  slots_,
                                  aligned(pieces(slots_, parts), kGatherRun),
                                  block_rows,
                                  whole_pieces,
                                  through_shared,
                                  order.overlaps_next};
  kernel.launch(
      {parts, pieces(rows, block_rows), kGatherThreads,
       through_shared ? block_rows * columns * 2 : 0, 1, order.overlaps_previous, order.stream},
      &arguments);
}

OutputSteps::OutputSteps(const Blueprint& blueprint, const Problem& problem)
    : blueprint_(blueprint),
      transforms_(blueprint.outline.after.hadamard || blueprint.outline.after.scales) {
  const RowTransform steps{.input = problem.format.output,
                           .scales_output = static_cast<bool>(blueprint.output_scales),
                           .adds_bias = transforms_,
                           .output = problem.format.output};
  transform_ = shaped(with_hadamard(steps, blueprint.outline.after.hadamard),
                      blueprint.matrix.channels, problem.device);
}

bool OutputSteps::can_skip(const Call& call) const {
  return !transforms_ && blueprint_.out_features() % 8 == 0 && is_aligned(call.y, 16);
}

void OutputSteps::launch(const Kernel& kernel, const Call& call, const void* staged,
                         const RowRouting& routing, const LaunchOrder& order) const {
  TransformArguments arguments{};
  arguments.input = staged;
  arguments.output = call.y;
  arguments.is_last = true;
  arguments.output_scales = blueprint_.output_scales.in(call.packed);
  arguments.bias = transforms_ ? call.bias : nullptr;
  arguments.bias_type = real_of(call.bias_dtype);
  arguments.input_stride = staged_stride();
  arguments.output_stride = blueprint_.out_features();
  arguments.outputs = static_cast<int>(blueprint_.out_features());
  arguments.inputs = transforms_ ? static_cast<int>(blueprint_.matrix.channels) : arguments.outputs;
  arguments.rows = call.rows;
  arguments.scale = norm_of(transform_);
  launch_transform(kernel, transform_, arguments, routing, order);
}

}  // namespace bitkiln::cuda
