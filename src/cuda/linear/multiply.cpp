#include "cuda/linear/multiply.hpp"

#include <algorithm>
#include <array>
#include <limits>

namespace bitkiln::cuda {
namespace {

// CUtensorMapL2promotion
constexpr int kFetch128Bytes = 2;
constexpr int kFetch256Bytes = 3;

// A tensor of 16-bit elements, copied in boxes whose rows are swizzled over their whole length.
template <size_t kRank>
void encode_map(TensorMap& map, const void* data, const std::array<i64, kRank>& sizes,
                const std::array<i64, kRank - 1>& pitches, const std::array<int, kRank>& box,
                int l2_promotion = kFetch128Bytes) {
  static const DriverFunction<TensorMap*, int, u32, const void*, const i64*, const i64*, const int*,
                              const int*, int, int, int, int>
      encode("cuTensorMapEncodeTiled");
  constexpr int kUint16 = 1;
  constexpr std::array kSteps{1, 1, 1};
  const int swizzle = box[0] == 16 ? 1 : box[0] == 32 ? 2 : 3;
  encode(&map, kUint16, kRank, data, sizes.data(), pitches.data(), box.data(), kSteps.data(), 0,
         swizzle, l2_promotion, 0);
}

// x is [line][row][two bytes], so that one copy fills a stage. Whatever lies outside a
// tensor is read as zeros, and is not written.
void encode_maps(const KernelShape& shape, MultiplyArguments& call) {
  const auto map_x = [&](TensorMap& map, int rows, int lines) {
    if (!shape.x_by_tensor_map() || rows == 0 || (rows > call.rows && !shape.routed)) return;
    encode_map<3>(map, call.x, {64, call.rows, call.x_lines}, {call.x_pitch, kLineBytes},
                  {64, rows, lines});
  };
  map_x(call.x_map, shape.rows,
        shape.multicast == Multicast::kX ? 1 : shape.block_lines() * shape.stage_blocks);
  if (!shape.routed) map_x(call.last_x_map, call.rows % shape.rows, 1);
  if (call.dense_lines > 0 && shape.on_hopper()) {
    encode_map<3>(call.dense_map, call.records, {64, call.channels, call.dense_lines},
                  {i64{call.dense_lines} * kLineBytes, kLineBytes}, {64, kStripChannels, 2},
                  kFetch256Bytes);
  }
  if (shape.stages_outputs) {
    encode_map<2>(call.y_map, call.y, {call.channels, call.rows}, {call.y_pitch},
                  {shape.warp_strips * kStripChannels, shape.rows});
  }
}

}  // namespace

Problem problem_of(const Blueprint& blueprint, const PackedMatrix& matrix, Real output,
                   const Device& device, bool portable) {
  // Rounding to int8 is defined on fp16, whatever x was.
  const Real operand = blueprint.outline.before.rounds_to_int8 ? Real::kF16 : output;
  return {{matrix.records(), operand, output, matrix.pairs_gates()},
          matrix.strips(),
          static_cast<int>(matrix.format().slots() / kBlockSlots),
          device,
          portable || !device.has_tma()};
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
  if (matrix.records().front().dense())
    arguments.dense_lines = static_cast<int>(2 * blueprint.in_features() / kLineBytes);
  for (size_t i = 0; i < matrix.records().size(); ++i)
    arguments.segment_blocks[i] = matrix.blocks(i);
  return arguments;
}

void launch_multiply(const Kernel& kernel, const Problem& problem, const Schedule& schedule,
                     MultiplyArguments& arguments, const LaunchOrder& order) {
  const KernelShape& shape = schedule.shape;
  if (order.stream.needs_arguments()) encode_maps(shape, arguments);
  Tiling tiling = schedule.tiling(problem.strips, arguments.rows);
  const int grid_rows = tiling.row_tiles;
  if (shape.has_experts() && shape.rows <= 32) tiling.row_tiles = 1;  // an expert is read once
  arguments.tiling = tiling;
  arguments.window = schedule.window > 0 ? schedule.window : std::numeric_limits<int>::max();

  arguments.head_start =
      tiling.row_tiles > 1
          ? 0
          : std::min(schedule.head_start, arguments.segment_blocks[0] / shape.cluster);
  // The next call's rounding would crowd onto the few SMs that this kernel leaves idle.
  arguments.overlaps = order.overlaps_next && !shape.byte_operands;

  Launch launch{tiling.channel_tiles * shape.cluster,
                grid_rows,
                shape.threads(),
                SharedLayout(shape, problem.format.largest_record()).bytes,
                shape.cluster_blocks(),
                order.overlaps_previous && shape.on_hopper(),
                order.stream};
  if (shape.persistent()) {
    const i64 tiles = shape.routed ? i64{tiling.channel_tiles} * arguments.rows
                                   : tiles_computed(shape, tiling.channel_tiles, tiling.row_tiles);
    launch.blocks_x = static_cast<int>(std::min<i64>(
        tiles, i64{launch.cluster} * clusters_at_once(problem.device, launch.cluster)));
    launch.blocks_y = 1;
  }
  // Two thread blocks on one SM would leave another idle, so each asks for over half its memory.
  launch.shared_bytes = std::max(launch.shared_bytes, problem.device.shared_memory / 2 + 2048);
  kernel.launch(launch, &arguments);
}

}  // namespace bitkiln::cuda
