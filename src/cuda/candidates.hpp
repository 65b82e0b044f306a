#pragma once

#include <vector>

#include "cuda/plan.hpp"

namespace bitkiln::cuda {

// Every plan worth considering for this many rows.
std::vector<Plan> candidate_plans(const Problem& problem, int rows);

}  // namespace bitkiln::cuda
