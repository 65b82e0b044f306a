#include "cuda/linear/schedule/schedule_table.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <map>
#include <utility>

#include "base/error.hpp"
#include "cuda/linear/schedule/candidates.hpp"
#include "cuda/linear/schedule/cost_model.hpp"

namespace bitkiln::cuda {
namespace {

// A call runs the schedule of the first size that holds it.
constexpr std::array kSizes{1,   8,   16,  32,  48,  64,  96,  128, 192,
                            256, 320, 384, 448, 512, 640, 768, 896, 1024};
constexpr std::array kManyRows{4096, 2048, kMaxLaunchRows, 1536, 1152};

// A shape that the layer has already is kept unless another is enough faster to be worth compiling.
// Sizes that are powers of two are the common ones, so they choose first and ask for less.
double cost_with_new_kernel(double microseconds, int rows, size_t kernels) {
  if (std::has_single_bit(static_cast<unsigned>(rows))) return microseconds * 1.01;
  if (kernels < 12) return microseconds * 1.04 + 0.5;
  return microseconds * (kernels < 14 ? 1.09 : 1.5) + 1.5;
}

constexpr double kNever = std::numeric_limits<double>::infinity();

// Schedules of one engine and scaling that split K alike add the same numbers in the same order.
using Split = std::pair<int, int>;
Split split_of(const Schedule& schedule) {
  return {schedule.shape.k_slices, schedule.shape.cluster};
}

// The split whose worst case, over few rows and many, is closest to the best split's.
Split steadiest_split(const Problem& problem) {
  constexpr std::array kProbes{1, 16, 64, 256, 1024, 4096};
  std::map<Split, std::vector<double>> costs;
  std::vector<double> least(kProbes.size(), kNever);
  for (size_t i = 0; i < kProbes.size(); ++i) {
    for (const Schedule& schedule : candidate_schedules(problem, kProbes[i])) {
      const double cost = estimated_microseconds(problem, schedule, kProbes[i]);
      double& own = costs.try_emplace(split_of(schedule), kProbes.size(), kNever).first->second[i];
      own = std::min(own, cost);
      least[i] = std::min(least[i], cost);
    }
  }
  std::pair<double, Split> best{kNever, {1, 1}};
  for (const auto& [split, own] : costs) {
    double worst = 1;
    for (size_t i = 0; i < kProbes.size(); ++i) worst = std::max(worst, own[i] / least[i]);
    best = std::min(best, {worst, split});
  }
  return best.second;
}

}  // namespace

ScheduleTable::ScheduleTable(Problem problem) : problem_(std::move(problem)) {
  const Split fixed_split = problem_.batch_invariant ? steadiest_split(problem_) : Split{};
  const auto schedule_for = [&](int rows) {
    Choice best;
    double least = kNever;
    for (const Schedule& schedule : candidate_schedules(problem_, rows)) {
      if (problem_.batch_invariant && split_of(schedule) != fixed_split) continue;
      const size_t index = std::ranges::find(shapes_, schedule.shape) - shapes_.begin();
      double cost = estimated_microseconds(problem_, schedule, rows);
      if (index == shapes_.size()) cost = cost_with_new_kernel(cost, rows, index);
      if (cost >= least) continue;
      least = cost;
      best = {schedule, index};
    }
    if (least == kNever) {
      fail("no kernel for {} rows fits the {} bytes of shared memory of {}", rows,
           problem_.device.shared_memory, problem_.device.name);
    }
    if (best.shape == shapes_.size()) shapes_.push_back(best.schedule.shape);
    return best;
  };
  by_size_.resize(kSizes.size());
  for (const bool powers_of_two : {true, false}) {
    for (size_t i = 0; i < kSizes.size(); ++i) {
      if (std::has_single_bit(static_cast<unsigned>(kSizes[i])) == powers_of_two)
        by_size_[i] = schedule_for(kSizes[i]);
    }
  }
  for (const int rows : kManyRows) {
    const Choice choice = schedule_for(rows);
    if (std::ranges::count(for_many_rows_, choice.shape, &Choice::shape) == 0) {
      for_many_rows_.push_back(choice);
    }
  }
}

ScheduleTable::Choice ScheduleTable::choose(int rows) const {
  if (rows <= kSizes.back())
    return by_size_[std::ranges::lower_bound(kSizes, rows) - kSizes.begin()];
  Choice best;
  double least = kNever;
  for (const Choice& choice : for_many_rows_) {
    for (const Schedule& schedule : schedules_of(problem_, choice.schedule.shape, rows)) {
      const double cost = estimated_microseconds(problem_, schedule, rows);
      if (cost >= least) continue;
      least = cost;
      best = {schedule, choice.shape};
    }
  }
  return best;
}

}  // namespace bitkiln::cuda
