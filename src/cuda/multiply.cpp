#include "cuda/multiply.hpp"

#include <algorithm>
#include <array>
#include <limits>

namespace bitkiln::cuda {
namespace {

// x as [chunk of 64 columns][row][column], so that one copy fills a stage with swizzled lines.
// Whatever lies outside x arrives as zeros.
void encode_x_map(const KernelShape& shape, MultiplyArguments& arguments) {
  static const DriverFunction<TensorMap*, int, u32, const void*, const u64*, const u64*, const u32*,
                              const u32*, int, int, int, int>
      encode("cuTensorMapEncodeTiled");
  constexpr int kUint16 = 1;
  constexpr int kSwizzle128 = 3;
  constexpr int kFetch128 = 2;
  const std::array<u64, 3> sizes{64, static_cast<u64>(arguments.rows),
                                 static_cast<u64>(arguments.columns / 64)};
  const std::array<u64, 2> pitches{static_cast<u64>(arguments.x_pitch), 128};
  const std::array<u32, 3> box{64, static_cast<u32>(shape.rows), 2U * shape.stage_blocks};
  const std::array<u32, 3> steps{1, 1, 1};
  encode(&arguments.x_map, kUint16, 3, arguments.x, sizes.data(), pitches.data(), box.data(),
         steps.data(), 0, kSwizzle128, kFetch128, 0);
}

}  // namespace

Problem problem_of(const Blueprint& blueprint, const PackedMatrix& matrix, Real output,
                   const Device& device, bool portable) {
  // Rounding to int8 is defined on fp16, whatever x was.
  const Real operand = blueprint.outline.before.rounds_to_int8 ? Real::kF16 : output;
  return {{matrix.records(), operand, output},
          matrix.strips(),
          static_cast<int>(matrix.format().slots() / kBlockSlots),
          device,
          portable || device.capability != 90};
}

MultiplyArguments weight_arguments(const Blueprint& blueprint, const PackedMatrix& matrix,
                                   const std::byte* packed) {
  MultiplyArguments arguments{};
  arguments.records = reinterpret_cast<const char*>(packed + blueprint.matrix_offset);
  arguments.normalizers =
      reinterpret_cast<const float*>(arguments.records + matrix.normalizers_offset());
  arguments.channel_factors = blueprint.channel_factors.in(packed);
  arguments.unit_factors = blueprint.unit_factors.in(packed);
  arguments.strips = matrix.strips();
  for (size_t i = 0; i < matrix.records().size(); ++i)
    arguments.segment_blocks[i] = matrix.blocks(i);
  return arguments;
}

void launch_multiply(const Kernel& kernel, const Problem& problem, const Plan& plan,
                     MultiplyArguments& arguments, const Turn& turn) {
  const KernelShape& shape = plan.shape;
  if (shape.x_by_tensor_map()) encode_x_map(shape, arguments);
  const Tiling tiling = plan.tiling(problem.strips, arguments.rows);
  arguments.tiling = tiling;
  arguments.window = plan.window > 0 ? plan.window : std::numeric_limits<int>::max();
  arguments.stagger_ns = plan.stagger_ns;
  arguments.head_start = std::min(plan.head_start, arguments.segment_blocks[0] / shape.cluster);
  arguments.overlaps = turn.overlaps_next;

  Launch launch{tiling.channel_tiles * shape.cluster,
                tiling.row_tiles,
                shape.threads(),
                SharedLayout(shape, problem.format.largest_record()).bytes,
                shape.cluster,
                turn.overlaps_previous && shape.on_hopper(),
                turn.stream};
  if (shape.persistent()) {
    launch.blocks_x = static_cast<int>(std::min<i64>(i64{tiling.channel_tiles} * tiling.row_tiles,
                                                     problem.device.multiprocessors));
    launch.blocks_y = 1;
  }
  // Two thread blocks on one SM would leave another idle, so each asks for over half its memory.
  if (plan.whole_sm) {
    launch.shared_bytes = std::max(launch.shared_bytes, problem.device.shared_memory / 2 + 2048);
  }
  kernel.launch(launch, &arguments);
}

}  // namespace bitkiln::cuda
