#include "cuda/planner.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "core/error.hpp"
#include "cuda/cost_model.hpp"

namespace bitkiln::cuda {
namespace {

// A call runs the plan of the first size that holds it.
constexpr std::array kSizes{1,   8,   16,  32,  48,  64,  96,  128, 192,
                            256, 320, 384, 448, 512, 640, 768, 896, 1024};
constexpr std::array kManyRows{1152, 1536, 2048, 4096, kMaxLaunchRows};

// A shape that the layer has already is kept unless another is this much faster: it saves a
// compile.
constexpr double kGainWorthAKernel = 1.015;

// Two plans of one family add the same numbers in the same order.
bool same_family(const KernelShape& a, const KernelShape& b) {
  return a.engine == b.engine && a.scaling == b.scaling && a.teams == b.teams &&
         a.cluster == b.cluster;
}

// Work per row is small next to the weights' traffic at one row, and all there is at many, so the
// family is the one that loses least at a size between.
KernelShape invariant_family(const Problem& problem) {
  const int sms = problem.device.multiprocessors;
  if (problem.portable) {
    const int teams = std::clamp(std::min(problem.blocks, 4 * sms / problem.strips), 1, 2);
    return {.engine = Engine::kPortable, .scaling = Scaling::kWeights, .teams = teams};
  }
  const bool fills_half = pieces(problem.strips, 4) * 2 > sms;
  return {.engine = Engine::kWarpgroups,
          .scaling = Scaling::kWeights,
          .cluster = fills_half || problem.blocks < 2 ? 1 : 2};
}

std::vector<Plan> invariant_plans(const Problem& problem, int rows) {
  const KernelShape family = invariant_family(problem);
  std::vector<Plan> plans = candidate_plans(problem, std::max(rows, 32));
  std::erase_if(plans, [&](const Plan& plan) { return !same_family(plan.shape, family); });
  return plans;
}

}  // namespace

Planner::Planner(Problem problem, bool batch_invariant) : problem_(std::move(problem)) {
  const auto plan_for = [&](int rows) {
    Choice best;
    double least = std::numeric_limits<double>::infinity();
    for (const Plan& plan :
         batch_invariant ? invariant_plans(problem_, rows) : candidate_plans(problem_, rows)) {
      const size_t index = std::ranges::find(shapes_, plan.shape) - shapes_.begin();
      const double cost = estimated_microseconds(problem_, plan, rows) *
                          (index == shapes_.size() ? kGainWorthAKernel : 1);
      if (cost >= least) continue;
      least = cost;
      best = {plan, index};
    }
    if (std::isinf(least)) {
      fail("no kernel for {} rows fits the {} bytes of shared memory of {}", rows,
           problem_.device.shared_memory, problem_.device.name);
    }
    if (best.shape == shapes_.size()) shapes_.push_back(best.plan.shape);
    return best;
  };
  for (const int rows : kSizes) by_size_.push_back(plan_for(rows));
  for (const int rows : kManyRows) {
    const Choice choice = plan_for(rows);
    if (std::ranges::count(for_many_rows_, choice.shape, &Choice::shape) == 0) {
      for_many_rows_.push_back(choice);
    }
  }
}

Planner::Choice Planner::choose(int rows) const {
  if (rows <= kSizes.back())
    return by_size_[std::ranges::lower_bound(kSizes, rows) - kSizes.begin()];
  Choice best;
  double least = std::numeric_limits<double>::infinity();
  for (const Choice& choice : for_many_rows_) {
    for (const Plan& plan : tilings_of(problem_, choice.plan, rows)) {
      const double cost = estimated_microseconds(problem_, plan, rows);
      if (cost >= least) continue;
      least = cost;
      best = {plan, choice.shape};
    }
  }
  return best;
}

}  // namespace bitkiln::cuda
