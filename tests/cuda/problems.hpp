#pragma once

#include "cuda/linear/backend.hpp"
#include "cuda/linear/multiply.hpp"

namespace bitkiln::testing {

// A layer of this size, with the format of `like`, on the first usual GPU of `arch`.
inline cuda::Problem problem_like(const Weight& like, int in_features, int out_features,
                                  const std::string& arch, cuda::Real type = cuda::Real::kF16) {
  const Blueprint blueprint = blueprint_of(like, cuda::kSlotMultiple, cuda::kRaggedGrain);
  cuda::Problem problem = cuda::problem_of(blueprint, cuda::PackedMatrix(blueprint.matrix), type,
                                           cuda::usual_devices(arch).front(), false);
  problem.blocks = cuda::pieces(in_features, cuda::kBlockSlots);
  problem.strips = cuda::pieces(out_features, cuda::kStripChannels);
  return problem;
}

}  // namespace bitkiln::testing
