#include "cuda/linear/rounding.hpp"

#include <algorithm>

namespace bitkiln::cuda {

int64_t rounding_bytes(const Problem& problem, int64_t rows) {
  if (!problem.rounds_activations) return 0;
  constexpr int kTallestTile = 128;  // whose factors are read even where it lacks rows
  return rows * problem.blocks * kBlockSlots + (rows + kTallestTile) * int64_t{sizeof(float)};
}

void launch_rounding(const Kernel& kernel, const Problem& problem, MultiplyArguments& arguments,
                     std::byte* workspace, const LaunchOrder& order) {
  const i64 pitch = i64{problem.blocks} * kBlockSlots;
  const RoundingArguments own{arguments.x,
                              reinterpret_cast<char*>(workspace),
                              reinterpret_cast<float*>(workspace + arguments.rows * pitch),
                              arguments.x_pitch,
                              arguments.x_lines,
                              problem.blocks * kBlockSteps,
                              order.overlaps_next};
  kernel.launch({.blocks_x = arguments.rows,
                 .threads = std::min(kMostRoundingThreads, aligned(pieces(own.steps, 2), kLanes)),
                 .overlaps_previous = order.overlaps_previous,
                 .stream = order.stream},
                &own);
  arguments.x = own.bytes;
  arguments.x_pitch = pitch;
  arguments.x_lines = problem.blocks;
  arguments.row_factors = own.row_factors;
}

}  // namespace bitkiln::cuda
