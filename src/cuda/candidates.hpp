#pragma once

#include <vector>

#include "cuda/plan.hpp"

namespace bitkiln::cuda {

Scaling scaling_for(const Problem& problem, const KernelShape& shape);

// Every plan worth considering for this many rows.
std::vector<Plan> candidate_plans(const Problem& problem, int rows);

}  // namespace bitkiln::cuda
