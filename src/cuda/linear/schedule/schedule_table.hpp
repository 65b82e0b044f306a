#pragma once

#include <vector>

#include "cuda/linear/schedule/schedule.hpp"

namespace bitkiln::cuda {

// Longer calls are cut into runs of this many rows.
constexpr int kMaxLaunchRows = 32768;

// A layer's schedule for any number of rows, from a closed set of kernel shapes.
class ScheduleTable {
 public:
  explicit ScheduleTable(Problem problem);

  struct Choice {
    Schedule schedule;
    size_t shape = 0;  // its index in shapes()
  };

  const Problem& problem() const { return problem_; }
  const std::vector<KernelShape>& shapes() const { return shapes_; }
  Choice choose(int rows) const;

 private:
  Problem problem_;
  std::vector<KernelShape> shapes_;
  std::vector<Choice> by_size_;
  std::vector<Choice> for_many_rows_;  // tiled anew for each call
};

}  // namespace bitkiln::cuda
