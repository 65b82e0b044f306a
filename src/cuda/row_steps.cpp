#include "cuda/row_steps.hpp"

#include <algorithm>
#include <numeric>

#include "core/error.hpp"

namespace bitkiln::cuda {
namespace {

bool is_aligned(const void* pointer, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

bool has_aligned_rows(const Call& call) {
  return is_aligned(call.x, 16) && (call.rows == 1 || call.x_stride % 8 == 0);
}

// Cuts rows into spans of whole Hadamard blocks and rotation groups, or leaves them whole if
// `whole_row_outputs` is not 0.
RowTransform with_spans(RowTransform steps, int64_t columns, int whole_row_outputs,
                        const Device& device) {
  constexpr int kUsualSpan = 1024;
  const int64_t indivisible =
      std::lcm<int64_t>(std::max(steps.hadamard_block, 1), std::max(steps.rotation_group, 1));
  const int64_t span = whole_row_outputs > 0
                           ? columns
                           : std::max<int64_t>(1, kUsualSpan / indivisible) * indivisible;
  steps.span = static_cast<int>(span);
  steps.span_outputs = whole_row_outputs > 0 ? whole_row_outputs : steps.span;
  steps.threads = span > 2 * kUsualSpan ? 1024 : steps.rotation_rounds > 0 ? 512 : 256;
  if (steps.shared_bytes() + 1024 > device.shared_memory) {
    fail("a transform that mixes {} entries needs {} bytes of shared memory; {} has {}", span,
         steps.shared_bytes() + 1024, device.name, device.shared_memory);
  }
  return steps;
}

// Thread blocks beyond those with work only look ahead.
int blocks_across(int with_work, int blocks_down, const RowContext& context) {
  return std::max(with_work, pieces(context.lookahead.blocks, blocks_down));
}

void launch_transform(const Kernel& kernel, const RowTransform& steps,
                      TransformArguments& arguments, int64_t rows, const RowContext& context,
                      const Turn& turn) {
  arguments.routing = context.routing;
  arguments.lookahead = context.lookahead;
  arguments.overlaps = turn.overlaps_next;
  kernel.launch({blocks_across(pieces(arguments.outputs, steps.span_outputs),
                               static_cast<int>(rows), context),
                 static_cast<int>(rows), steps.threads, steps.shared_bytes(), 1,
                 turn.overlaps_previous, turn.stream},
                &arguments);
}

}  // namespace

Real real_of(DType dtype) {
  return dtype == DType::kF16 ? Real::kF16 : dtype == DType::kBF16 ? Real::kBF16 : Real::kF32;
}

InputSteps::InputSteps(const Blueprint& blueprint, const Problem& problem)
    : blueprint_(blueprint),
      multiprocessors_(problem.device.multiprocessors),
      slots_(problem.blocks * kBlockSlots) {
  const InputTransform& before = blueprint.outline.before;
  const bool changes =
      before.scales || before.hadamard || before.rotations || before.rounds_to_int8;
  reads_in_place_ = !changes && !blueprint.source_of_slot && blueprint.in_features() % 64 == 0;
  if (!changes) return;
  const RowTransform steps{
      .input = problem.format.output,
      .output = problem.format.operand,
      .hadamard_block = static_cast<int>(before.hadamard.block),
      .hadamard_outer = before.hadamard ? before.hadamard.outer : 1,
      .rotation_group = static_cast<int>(before.rotations.group),
      .rotation_rounds = before.rotations ? static_cast<int>(before.rotations.pairs.dim(0)) : 0,
      .rounds_to_int8 = before.rounds_to_int8};
  const bool whole_rows = blueprint.source_of_slot || before.rounds_to_int8;
  transform_ = with_spans(steps, blueprint.columns(), whole_rows ? slots_ : 0, problem.device);
}

bool InputSteps::can_skip(const Call& call) const {
  return reads_in_place_ && call.routing == nullptr && has_aligned_rows(call) &&
         (call.rows == 1 || call.x_stride >= blueprint_.in_features());
}

KernelSource InputSteps::source() const {
  return transform_ ? transform_source(*transform_) : gather_source();
}

void InputSteps::launch(const Kernel& kernel, const Call& call, void* staged,
                        const RowContext& context, const Turn& turn) const {
  if (!transform_) return launch_gather(kernel, call, staged, context, turn);
  TransformArguments arguments{};
  arguments.input = call.x;
  arguments.output = staged;
  arguments.input_scales = blueprint_.input_scales.in(call.packed);
  arguments.pairs = blueprint_.pairs.in(call.packed);
  arguments.cos_sin = blueprint_.cos_sin.in(call.packed);
  arguments.sources = blueprint_.source_of_slot.in(call.packed);
  arguments.input_stride = call.x_stride;
  arguments.output_stride = slots_;
  arguments.inputs = static_cast<int>(blueprint_.in_features());
  arguments.columns = static_cast<int>(blueprint_.columns());
  arguments.outputs = slots_;
  launch_transform(kernel, *transform_, arguments, call.rows, context, turn);
}

void InputSteps::launch_gather(const Kernel& kernel, const Call& call, void* staged,
                               const RowContext& context, const Turn& turn) const {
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
                                  context.routing,
                                  context.lookahead,
                                  call.x_stride,
                                  rows,
                                  columns,
                                  slots_,
                                  aligned(pieces(slots_, parts), kGatherRun),
                                  block_rows,
                                  whole_pieces,
                                  through_shared,
                                  turn.overlaps_next};
  kernel.launch({blocks_across(parts, pieces(rows, block_rows), context), pieces(rows, block_rows),
                 kGatherThreads, through_shared ? block_rows * columns * 2 : 0, 1,
                 turn.overlaps_previous, turn.stream},
                &arguments);
}

OutputSteps::OutputSteps(const Blueprint& blueprint, const Problem& problem)
    : blueprint_(blueprint),
      transforms_(blueprint.outline.after.hadamard || blueprint.outline.after.scales) {
  const Hadamard& hadamard = blueprint.outline.after.hadamard;
  transform_ = with_spans({.input = problem.format.output,
                           .output = problem.format.output,
                           .hadamard_block = static_cast<int>(hadamard.block),
                           .hadamard_outer = hadamard ? hadamard.outer : 1},
                          blueprint.matrix.channels, 0, problem.device);
}

bool OutputSteps::can_skip(const Call& call) const {
  return !transforms_ && blueprint_.out_features() % 8 == 0 && is_aligned(call.y, 16);
}

void OutputSteps::launch(const Kernel& kernel, const Call& call, const void* staged,
                         const RowContext& context, const Turn& turn) const {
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
  arguments.columns = arguments.inputs;
  launch_transform(kernel, transform_, arguments, call.rows, context, turn);
}

}  // namespace bitkiln::cuda
