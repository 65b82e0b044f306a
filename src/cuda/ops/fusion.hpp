#pragma once

#include <vector>

#include "cuda/ops/launcher.hpp"

// Rewrites a step for a GPU, where each launch costs as much as reading several megabytes.
namespace bitkiln::cuda {

struct FusedOp {
  ops::Op op;
  Fusion fusion;                     // an Attend uses only its prefetch
  const Program* program = nullptr;  // of a Multiply
};

// Moves activations, norms, residuals and the choice of experts into the multiplications that can
// take them, and gives kernels the weights of later ones to prefetch.
std::vector<FusedOp> fuse(const ops::Step& step, const Target& target);

void launch_multiply(Launcher& launcher, const FusedOp& multiply);

}  // namespace bitkiln::cuda
