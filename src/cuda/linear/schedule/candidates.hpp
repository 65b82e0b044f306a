#pragma once

#include <vector>

#include "cuda/linear/schedule/schedule.hpp"

namespace bitkiln::cuda {

Scaling scaling_for(const Problem& problem, const KernelShape& shape);

// Every schedule worth considering for this many rows.
std::vector<Schedule> candidate_schedules(const Problem& problem, int rows);

}  // namespace bitkiln::cuda
