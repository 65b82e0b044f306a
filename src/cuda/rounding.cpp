#include "cuda/rounding.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace bitkiln::cuda {

void check_pairing(const MatrixFormat& format, Activations activations) {
  if (activations == Activations::kInt8 && format.element != Element::kInteger) {
    fail("activations=\"int8\" needs integer weights; these are {}", format.describe());
  }
  const bool is_fp8 = format.element == Element::kE4M3 || format.element == Element::kE5M2;
  if (activations == Activations::kFp8 && !is_fp8) {
    fail("activations=\"fp8\" needs weights of e4m3fn or e5m2; these are {}", format.describe());
  }
}

int64_t rounding_bytes(const Problem& problem, int64_t rows) {
  if (!problem.rounds_activations) return 0;
  return rows * (int64_t{problem.blocks} * kBlockSlots + int64_t{sizeof(float)});
}

void launch_rounding(const Kernel& kernel, const Problem& problem, MultiplyArguments& arguments,
                     std::byte* workspace, const Turn& turn) {
  const i64 pitch = i64{problem.blocks} * kBlockSlots;
  const RoundingArguments own{arguments.x,
                              reinterpret_cast<char*>(workspace),
                              reinterpret_cast<float*>(workspace + arguments.rows * pitch),
                              arguments.x_pitch,
                              arguments.x_lines,
                              problem.blocks * kBlockSteps,
                              turn.overlaps_next};
  kernel.launch({.blocks_x = arguments.rows,
                 .threads = std::min(kMostRoundingThreads, aligned(pieces(own.steps, 2), kLanes)),
                 .overlaps_previous = turn.overlaps_previous,
                 .stream = turn.stream},
                &own);
  arguments.x = own.bytes;
  arguments.x_pitch = pitch;
  arguments.x_lines = problem.blocks;
  arguments.row_factors = own.row_factors;
}

}  // namespace bitkiln::cuda
