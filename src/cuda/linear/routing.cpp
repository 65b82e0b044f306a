#include "cuda/linear/routing.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "base/error.hpp"
#include "cuda/linear/schedule/candidates.hpp"
#include "cuda/linear/schedule/cost_model.hpp"

namespace bitkiln::cuda {
namespace {

// Their counters fit the shared memory of any GPU.
constexpr int64_t kMaxExperts = 16384;

// A tile takes as long as this many more rows, or strips, would.
constexpr double kRowsOfOverhead = 32;
constexpr double kStripsOfOverhead = 1.5;

// An expert's number of rows is close to Poisson's law, which for large means is close to normal.
double expected_tiles(double mean_rows, int height) {
  if (mean_rows < 4) return 1 - std::exp(-mean_rows) + std::max(0.0, mean_rows - 3) / height / 8;
  if (mean_rows > 16 * height) return mean_rows / height + 0.5;
  double tiles = 0;
  for (int filled = 0; filled < mean_rows + 4 * std::sqrt(mean_rows); filled += height) {
    tiles += std::erfc((filled + 0.5 - mean_rows) / std::sqrt(2 * mean_rows)) / 2;
  }
  return tiles;
}

// The widest tile of this height that fits.
KernelShape routed_shape(const Problem& problem, int height) {
  const bool is_short = height <= 16 && problem.has_short_engine();
  KernelShape shape{.engine = is_short ? Engine::kWarps : problem.tall_engine(),
                    .rows = height,
                    .routed = true,
                    .byte_operands = problem.takes_bytes(height)};
  shape.scaling = scaling_for(problem, shape);
  const int wide = height <= 32 && shape.on_hopper() ? 1 : 2;
  for (const auto& [warp_strips, warps] : {std::pair{wide, 16 / wide}, {1, 12}, {1, 8}, {1, 4}}) {
    shape.warp_strips = warp_strips;
    shape.slice_warps = warps;
    shape.batch_steps = 4;
    if (!fits_registers(problem, shape)) shape.batch_steps = 2;
    if (fits_registers(problem, shape) && fit_rings(problem, shape)) return shape;
  }
  fail("no kernel for experts fits the {} bytes of shared memory of {}",
       problem.device.shared_memory, problem.device.name);
}

}  // namespace

RoutedScheduleTable::RoutedScheduleTable(Problem problem) : problem_(std::move(problem)) {
  for (const int height : {8, 16, 32, 64, 96, 128}) {
    if (height <= 64 || problem_.tall_engine() == Engine::kWarpgroups)
      shapes_.push_back(routed_shape(problem_, height));
  }
}

ScheduleTable::Choice RoutedScheduleTable::choose(int routes, int experts) const {
  const auto tiles_of = [&](const KernelShape& shape) {
    return experts * expected_tiles(static_cast<double>(routes) / experts, shape.rows);
  };
  const auto shape = std::ranges::min_element(shapes_, {}, [&](const KernelShape& each) {
    return tiles_of(each) * (each.rows + kRowsOfOverhead);
  });

  // Narrower tiles fill the last wave better.
  const double row_tiles = tiles_of(*shape);
  const int granule = shape->warp_strips * (shape->engine == Engine::kWarpgroups ? 4 : 1);
  int best = pieces(problem_.strips, shape->strips());
  double least = std::numeric_limits<double>::infinity();
  for (int strips = shape->strips(); strips >= 4; strips -= granule) {
    const int across = pieces(problem_.strips, strips);
    const double cost = std::ceil(row_tiles * across / problem_.device.multiprocessors) *
                        (strips + kStripsOfOverhead);
    if (cost >= least) continue;
    least = cost;
    best = across;
  }
  return {schedule_with_tiles(problem_, *shape, best, granule),
          static_cast<size_t>(shape - shapes_.begin())};
}

Schedule schedule_for_picked_experts(Problem problem, int experts, int top_k) {
  // Each of a token's routes is one row on its share of the GPU.
  problem.device.multiprocessors = std::max(1, problem.device.multiprocessors / top_k);
  const std::vector<Schedule> schedules = candidate_schedules(problem, 1);
  if (schedules.empty()) fail("no kernel for experts fits {}", problem.device.name);
  Schedule best = std::ranges::min(schedules, {}, [&](const Schedule& schedule) {
    return estimated_microseconds(problem, schedule, 1);
  });
  best.shape.picks_among = experts;
  return best;
}

RouteTables::RouteTables(const Call& run, std::byte* workspace)
    : tiles_(reinterpret_cast<RowTile*>(workspace)),
      sorted_(reinterpret_cast<SortedRoute*>(tiles_ + run.rows)),
      counts_(reinterpret_cast<RouteCounts*>(sorted_ + run.rows)) {}

int64_t RouteTables::bytes(const Call& run) {
  if (run.routing == nullptr) return 0;
  return static_cast<int64_t>(run.rows * (sizeof(RowTile) + sizeof(SortedRoute)) +
                              sizeof(RouteCounts));
}

void RouteTables::launch_sort(const Kernel& kernel, const Call& run, int tile_rows,
                              const LaunchOrder& order) const {
  const Routing& routing = *run.routing;
  if (routing.experts > kMaxExperts) {
    fail("a stack on a GPU may have {} experts, not {}", kMaxExperts, routing.experts);
  }
  const auto routes = static_cast<int>(run.rows);
  const auto experts = static_cast<int>(routing.experts);
  const RouteArguments arguments{routing.ids,
                                 sorted_,
                                 tiles_,
                                 counts_,
                                 routes,
                                 experts,
                                 tile_rows,
                                 routing.id_dtype == DType::kI64,
                                 order.overlaps_next};
  // Several thread blocks share the work, since one SM's scattered writes would be the bottleneck.
  const auto blocks =
      static_cast<int>(std::bit_ceil(static_cast<unsigned>(pieces(routes, kRouteThreads))));
  kernel.launch({.blocks_x = blocks,
                 .threads = std::min(kRouteThreads, aligned(std::max(routes, experts + 1), kLanes)),
                 .shared_bytes = (experts + 1) * 4,
                 .overlaps_previous = order.overlaps_previous,
                 .stream = order.stream},
                &arguments);
}

}  // namespace bitkiln::cuda
