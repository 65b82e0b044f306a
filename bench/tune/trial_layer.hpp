#pragma once

#include <vector>

#include "cuda/linear/multiply.hpp"
#include "stopwatch.hpp"
#include "support/random_weight.hpp"

namespace bitkiln::tune {

struct Timing {
  double alone = 0;       // microseconds
  double overlapped = 0;  // with programmatic dependent launch
  double error = 0;       // relative, over a few rows
};

struct Use {
  DType dtype = DType::kF16;
  bool portable = false;
  bool rounds_activations = false;
  int most_rows = 1;
};

// A layer on GPU 0, in enough copies that none stays in L2, that runs any schedule it is given.
class TrialLayer {
 public:
  TrialLayer(const Weight& weight, const Use& use);

  const cuda::Problem& problem() const { return problem_; }
  const cuda::Kernel& kernel(const cuda::Schedule& schedule) const;
  Timing time(const Stopwatch& stopwatch, const cuda::Schedule& schedule, int rows) const;

 private:
  TrialLayer(const Weight& weight, Lowered lowered, const Use& use);

  Blueprint blueprint_;
  cuda::PackedMatrix matrix_;
  cuda::Problem problem_;
  DType dtype_;
  std::vector<cuda::DeviceMemory> copies_;
  cuda::DeviceMemory x_;
  cuda::DeviceMemory y_;
  cuda::DeviceMemory rounded_;
  Tensor expected_;  // x repeats after these few rows
};

}  // namespace bitkiln::tune
