#include "cuda/transforms/operators.hpp"

#include <algorithm>
#include <mutex>
#include <tuple>
#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cuda/transforms/transforms.hpp"

namespace bitkiln::cuda {
namespace {

// The kernel of kSource(settings...), without writing that source at each call.
template <auto kSource, class... Settings>
const Kernel& kernel_for(int device, const Settings&... settings) {
  using Key = std::tuple<int, Settings...>;
  static std::mutex mutex;
  static auto& known = *new std::vector<std::pair<Key, const Kernel*>>;
  const Key key{device, settings...};
  const std::scoped_lock lock(mutex);
  for (const auto& [other, kernel] : known) {
    if (other == key) return *kernel;
  }
  return *known.emplace_back(key, &Kernel::of(kSource(settings...), device)).second;
}

const Device& supported_device(int index) {
  check_supported(device(index));
  return device(index);
}

// The kernels read nothing until the previous one has ended, so they may always start before it.
LaunchOrder order_in(const Context& context) {
  const bool overlaps = device(context.device).has_tma() && kernels_may_overlap();
  return {context.stream, overlaps, overlaps};
}

TransformArguments contiguous(const void* x, void* y, int64_t rows, int64_t length) {
  TransformArguments arguments{};
  arguments.input = x;
  arguments.output = y;
  arguments.rows = rows;
  arguments.input_stride = arguments.output_stride = length;
  arguments.inputs = arguments.columns = arguments.outputs = static_cast<int>(length);
  return arguments;
}

RowRotation rotation_of(const RotateCall& call, DType output) {
  return {.input = real_of(call.x.dtype),
          .output = real_of(output),
          .scaled = static_cast<bool>(call.channel_scales),
          .scales = real_of(call.channel_scales.dtype),
          .from_angles = true,
          .angles = real_of(call.angles.dtype),
          .group = static_cast<int>(call.group),
          .rounds = static_cast<int>(call.rounds),
          .by_matrix = true};
}

TransformArguments arguments_of(const RotateCall& call, const Reals& output) {
  TransformArguments arguments = contiguous(call.x.data, output.data, call.rows, call.length);
  arguments.input_scales = call.channel_scales.data;
  arguments.pairs = call.pairs;
  arguments.turns = call.angles.data;
  return arguments;
}

// How a backward pass divides the rows, and what each part sums.
struct BackwardSchedule {
  RowRotation rotation;
  int parts;
  int64_t angles;
  int64_t scales;

  BackwardSchedule(const RotateCall& call, const Device& gpu)
      : rotation(shaped(rotation_of(call, call.x.dtype), true, gpu)),
        parts(rotation_parts(rotation, call.rows, static_cast<int>(call.length),
                             rotation.most_tile_rows, gpu.multiprocessors)),
        angles(call.rounds * call.length / 2),
        scales(call.channel_scales ? call.length : 0) {}

  int64_t part_stride() const { return angles + scales; }
};

void sum_parts(const BackwardSchedule& schedule, const float* sums, int64_t count,
               const Reals& output, const Context& context) {
  if (count == 0) return;
  const SumArguments arguments{sums,  output.data,    schedule.part_stride(),
                               count, schedule.parts, real_of(output.dtype)};
  kernel_for<sum_source>(context.device)
      .launch({.blocks_x = static_cast<int>(ceil_div(count, kSumThreads)),
               .threads = kSumThreads,
               .stream = context.stream},
              &arguments);
}

}  // namespace

void hadamard(const HadamardCall& call, const Context& context) {
  const RowTransform steps = shaped({.input = real_of(call.x.dtype),
                                     .normalises = true,
                                     .hadamard_block = static_cast<int>(call.shape.block),
                                     .hadamard_outer = call.shape.outer,
                                     .output = real_of(call.y.dtype)},
                                    call.length, supported_device(context.device));
  const Kernel& kernel = kernel_for<transform_source>(context.device, steps,
                                                      OuterMatrix{call.family, call.transposed});
  const OnDevice on_device(context.device);
  // Short rows that need no padding are taken as the blocks of one long row.
  const bool joined = call.length == steps.hadamard_block && call.length < steps.span;
  const int64_t most_rows = joined ? (1 << 30) / call.length / kRun * kRun : 32768;
  for (int64_t row = 0; row < call.rows; row += most_rows) {
    const int64_t rows = std::min(most_rows, call.rows - row);
    TransformArguments arguments =
        contiguous(call.x.at(row * call.length), call.y.at(row * call.length), joined ? 1 : rows,
                   joined ? rows * call.length : call.length);
    arguments.scale = call.scale;
    // A thread block that has a whole long row waits for it with nothing else to do.
    if (call.length > steps.span / 2 && steps.staged())
      arguments.rows_ahead = device(context.device).multiprocessors;
    launch_transform(kernel, steps, arguments, {}, order_in(context));
  }
}

void rotate(const RotateCall& call, const Reals& y, const Context& context) {
  const Device& gpu = supported_device(context.device);
  const RowRotation rotation = shaped(rotation_of(call, y.dtype), false, gpu);
  if (call.rows == 0) return;
  const OnDevice on_device(context.device);
  // Thread blocks that start early crowd on to a few SMs, which costs more than it saves.
  LaunchOrder order = order_in(context);
  order.overlaps_previous = false;
  launch_rotation(kernel_for<rotation_source>(context.device, rotation), rotation,
                  arguments_of(call, y), gpu.multiprocessors, {}, order);
}

int64_t rotate_backward_floats(const RotateCall& call, int device) {
  const BackwardSchedule schedule(call, supported_device(device));
  return schedule.parts * schedule.part_stride();
}

void rotate_backward(const RotateCall& call, const RotateGradients& gradients, float* workspace,
                     const Context& context) {
  const BackwardSchedule schedule(call, supported_device(context.device));
  const OnDevice on_device(context.device);
  if (schedule.parts > 0) {
    RowRotation rotation = schedule.rotation;
    rotation.output = real_of(gradients.x.dtype);
    rotation.gradient = real_of(gradients.y.dtype);
    RotationGradientArguments arguments{arguments_of(call, gradients.x), gradients.y.data,
                                        workspace, schedule.part_stride()};
    note_alignment(arguments.forward);
    arguments.forward.whole_inputs &= is_aligned(arguments.gradient, 16);
    kernel_for<rotation_backward_source>(context.device, rotation)
        .launch({.blocks_x = pieces(arguments.forward.columns, rotation.strip),
                 .blocks_y = schedule.parts,
                 .threads = rotation.threads,
                 .shared_bytes = RotationLayout(rotation, rotation.most_tile_rows, true).bytes,
                 .stream = context.stream},
                &arguments);
  }
  sum_parts(schedule, workspace, schedule.angles, gradients.angles, context);
  sum_parts(schedule, workspace + schedule.angles, schedule.scales, gradients.channel_scales,
            context);
}

void rms_norm(const NormCall& call, const Context& context) {
  supported_device(context.device);
  if (size_of(call.x.dtype) != 2 || call.width < 1 || call.width % kNormPiece != 0 ||
      call.width > kWidestNorm || call.rows < 1 || !std::in_range<int>(call.rows)) {
    fail("there is no kernel to normalise {} rows of {} {}", call.rows, call.width,
         name_of(call.x.dtype));
  }
  if (!is_aligned(call.x.data, 16) || !is_aligned(call.weight, 16) || !is_aligned(call.y, 16) ||
      !is_aligned(call.residual, 16) || !is_aligned(call.sum, 16))
    fail("the rows to normalise are not aligned to 16 bytes");
  const auto width = static_cast<int>(call.width);
  const LaunchOrder order = order_in(context);
  const NormArguments arguments{call.x.data, call.residual, call.weight,        call.y,
                                call.sum,    call.epsilon,  order.overlaps_next};
  const OnDevice on_device(context.device);
  kernel_for<norm_source>(context.device, real_of(call.x.dtype), width)
      .launch({.blocks_x = static_cast<int>(call.rows),
               .threads = norm_threads(width),
               .overlaps_previous = order.overlaps_previous,
               .stream = order.stream},
              &arguments);
}

}  // namespace bitkiln::cuda
