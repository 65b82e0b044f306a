#include "cuda/transforms/transforms.hpp"

#include <algorithm>
#include <numeric>

#include "base/error.hpp"

namespace bitkiln::cuda {
namespace {

void check_fits(std::string_view what, int64_t entries, int64_t bytes, const Device& device) {
  constexpr int kStaticBytes = 1024;
  if (bytes + kStaticBytes <= device.shared_memory) return;
  fail("{} {} entries needs {} bytes of shared memory; {} has {}", what, entries,
       bytes + kStaticBytes, device.name, device.shared_memory);
}

void complete(TransformArguments& arguments, const RowRouting& routing, const LaunchOrder& order) {
  note_alignment(arguments);
  arguments.routing = routing;
  arguments.overlaps = order.overlaps_next;
}

// The shortest tile that leaves each SM few thread blocks, since a taller one takes longer.
int tile_rows_for(const RowRotation& rotation, int64_t rows, int strips, int multiprocessors) {
  // Making the matrix takes an SM as long as turning these rows, less multiplying them.
  constexpr int kRowsToRepay = 280;
  if (rotation.by_matrix && strips * rows > int64_t{kRowsToRepay} * multiprocessors)
    return kMatrixSide;
  for (const int tile_rows : {1, 4, 16}) {
    const int64_t blocks = strips * ceil_div(rows, tile_rows);
    const int if_kept = tile_rows == 1 ? 4 : 2;  // such thread blocks are small
    const int per_sm = tile_rows == 16 ? 3 : rotation.keeps_turns(tile_rows) ? if_kept : 1;
    const bool few = rows <= tile_rows || blocks <= per_sm * multiprocessors;
    if (few && tile_rows < rotation.most_tile_rows) return tile_rows;
  }
  return rotation.most_tile_rows;
}

}  // namespace

Real real_of(DType dtype) {
  return dtype == DType::kF16 ? Real::kF16 : dtype == DType::kBF16 ? Real::kBF16 : Real::kF32;
}

RowTransform shaped(RowTransform steps, int64_t row_entries, const Device& device) {
  constexpr int kUsualThreads = 128;
  const bool whole_row = steps.gathered_slots > 0 || steps.rounds_to_int8;
  steps.runs = steps.hadamard_block > 256 || (whole_row && row_entries > 8192) ? 4 : 2;
  const int64_t indivisible =
      std::lcm(std::lcm<int64_t>(kRun, steps.hadamard_block), steps.rotation_group);
  const int64_t span =
      whole_row
          ? round_up(row_entries, indivisible)
          : std::max<int64_t>(1, kUsualThreads * steps.runs * kRun / indivisible) * indivisible;
  if (steps.staged())
    check_fits("a transform that mixes", span, 4 * round_up(span, kLanes), device);
  steps.span = static_cast<int>(span);
  const int sets = pieces(steps.span, steps.runs * kRun);
  const int team = kLanes * pieces(steps.hadamard_outer, kOuterWarpRows);
  // The outer product's registers would leave an SM too few large thread blocks to hide their
  // loads.
  const bool prefers_small =
      steps.hadamard_outer > 1 && team == kLanes && span <= 16384 && !whole_row;
  const int most_threads = prefers_small ? 256 : 512;
  steps.threads =
      aligned(pieces(sets, pieces(sets, std::max(team, most_threads / team * team))), team);
  return steps;
}

RowRotation shaped(RowRotation rotation, bool backward, const Device& device) {
  constexpr int kUsualStrip = 128;
  constexpr int kMostTileEntries = 8192;
  rotation.strip = std::max(1, kUsualStrip / rotation.group) * rotation.group;
  rotation.threads = rotation.strip > 2048 ? 512 : 256;
  // Fewer rounds are limited by DRAM as they are.
  rotation.by_matrix &= rotation.strip == kMatrixSide && rotation.rounds > 2 &&
                        rotation.input != Real::kF32 && rotation.output != Real::kF32 && !backward;
  for (const int tile_rows : {4, 16, 32}) {
    if (tile_rows * rotation.strip <= kMostTileEntries) rotation.most_tile_rows = tile_rows;
  }
  check_fits(backward ? "the gradient of a rotation in groups of" : "a rotation in groups of",
             rotation.group, RotationLayout(rotation, rotation.most_tile_rows, backward).bytes,
             device);
  return rotation;
}

void note_alignment(TransformArguments& arguments) {
  const auto whole = [&](const void* rows, int64_t stride, int length, const void* table) {
    return is_aligned(rows, 16) && is_aligned(table, 16) && length % kRun == 0 &&
           (stride % kRun == 0 || arguments.rows == 1);
  };
  arguments.whole_inputs =
      whole(arguments.input, arguments.input_stride, arguments.inputs, arguments.input_scales);
  arguments.whole_outputs =
      whole(arguments.output, arguments.output_stride, arguments.outputs, arguments.bias);
}

int rotation_parts(const RowRotation& rotation, int64_t rows, int columns, int tile_rows,
                   int multiprocessors) {
  const bool by_matrix = tile_rows == kMatrixSide;
  const int64_t tiles = ceil_div(rows, by_matrix ? rotation.matrix_rows() : tile_rows);
  // Each thread block makes the matrix anew, which costs more than a second one on an SM gains.
  const int per_sm = by_matrix ? 1 : rotation.by_matrix ? kMatrixBlocksPerSm : 4;
  const int resident =
      per_sm * multiprocessors * rotation.threads / rotation.launched_threads(tile_rows);
  const int most = std::max(1, resident / pieces(columns, rotation.strip));
  return tiles == 0 ? 0 : static_cast<int>(ceil_div(tiles, ceil_div(tiles, most)));
}

void launch_transform(const Kernel& kernel, const RowTransform& steps, TransformArguments arguments,
                      const RowRouting& routing, const LaunchOrder& order) {
  complete(arguments, routing, order);
  const auto rows = static_cast<int>(arguments.rows);
  kernel.launch({pieces(arguments.outputs, steps.span_outputs()), rows, steps.threads,
                 static_cast<int>(steps.shared_bytes()), 1, order.overlaps_previous, order.stream},
                &arguments);
}

void launch_rotation(const Kernel& kernel, const RowRotation& rotation,
                     TransformArguments arguments, int multiprocessors, const RowRouting& routing,
                     const LaunchOrder& order) {
  complete(arguments, routing, order);
  const int strips = pieces(arguments.outputs, rotation.strip);
  // Each routed row may have tables of its own.
  const bool routed = routing.sorted != nullptr;
  arguments.tile_rows =
      routed ? 1 : tile_rows_for(rotation, arguments.rows, strips, multiprocessors);
  const int parts = routed ? static_cast<int>(arguments.rows)
                           : rotation_parts(rotation, arguments.rows, arguments.outputs,
                                            arguments.tile_rows, multiprocessors);
  kernel.launch({strips, parts, rotation.launched_threads(arguments.tile_rows),
                 RotationLayout(rotation, arguments.tile_rows, false).bytes, 1,
                 order.overlaps_previous, order.stream},
                &arguments);
}

}  // namespace bitkiln::cuda
