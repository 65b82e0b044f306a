#pragma once

#include <span>

#include "cuda/linear/schedule/cost_model.hpp"

namespace bitkiln::tune {

struct Measurement {
  const cuda::Problem* problem;
  cuda::Schedule schedule;
  int rows;
  double microseconds;
};

// Fits the cost model's constants by least squares on the logarithm of the time, and prints them
// as members of Costs, with the errors before and after.
void print_fitted_costs(std::span<const Measurement> measurements);

}  // namespace bitkiln::tune
