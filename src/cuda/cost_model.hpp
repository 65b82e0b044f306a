#pragma once

#include "cuda/plan.hpp"

namespace bitkiln::cuda {

// The time of one call whose weights are not in L2.
double estimated_microseconds(const Problem& problem, const Plan& plan, int rows);

}  // namespace bitkiln::cuda
