#pragma once

#include <vector>

#include "cuda/ops/launcher.hpp"

// Rewrites a step for a GPU, where each launch costs as much as reading several megabytes.
namespace bitkiln::cuda {

struct FusedOp {
  ops::Op op;
  Fusion fusion;
  const LaunchSequence* sequence = nullptr;  // this and the fusion are a Multiply's
  bool repeats_routes = false;               // of the multiplication before it
};

// Moves activations, norms, residuals and the choice of experts into the multiplications that can
// take them.
std::vector<FusedOp> fuse(const ops::Step& step, const Target& target);

void launch_multiply(Launcher& launcher, const FusedOp& multiply);

}  // namespace bitkiln::cuda
