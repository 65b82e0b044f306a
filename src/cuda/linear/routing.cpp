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

constexpr int kMostUnsortedRoutes = 16;

// A tile takes as long as this many more rows, or strips, would.
constexpr double kRowsOfOverhead = 24;
constexpr double kStripsOfOverhead = 1.5;

// The chance that an expert has over `rows`. Their number is close to Poisson's law, which for
// large means is close to normal.
double chance_of_more(double mean_rows, int rows) {
  if (mean_rows < 4 && rows == 0) return 1 - std::exp(-mean_rows);
  return std::erfc((rows + 0.5 - mean_rows) / std::sqrt(2 * mean_rows)) / 2;
}

// Of one expert: those tiles of this height that have over `least` rows.
double expected_tiles(double mean_rows, int height, int least = 0) {
  if (mean_rows > 16 * height) return (mean_rows - least) / height + 0.5;
  double tiles = 0;
  for (int filled = least; filled < mean_rows + 4 * std::sqrt(mean_rows); filled += height)
    tiles += chance_of_more(mean_rows, filled);
  return tiles;
}

// Of one expert, in the time of a row.
double expected_cost(const KernelShape& shape, double mean_rows) {
  const TileHeights heights = shape.heights();
  double cost = 0;
  double taller_tiles = 0;
  for (int kind = 0; kind < kTileKinds && heights.rows[kind] > 0; ++kind) {
    const double tiles = expected_tiles(mean_rows, shape.rows, heights.below(kind)) - taller_tiles;
    // A kernel for taller tiles has shallower rings, so its short ones cost a little more.
    const double rows = heights.rows[kind] + (shape.rows - heights.rows[kind]) / 8.0;
    cost += tiles * (rows + kRowsOfOverhead);
    taller_tiles += tiles;
  }
  return cost;
}

// Each route is one row on its share of the GPU.
Problem share_of(Problem problem, int routes) {
  problem.device.multiprocessors = std::max(1, problem.device.multiprocessors / routes);
  return problem;
}

Schedule fastest_for_one_row(const Problem& problem, const std::vector<Schedule>& schedules) {
  if (schedules.empty()) fail("no kernel for experts fits {}", problem.device.name);
  return std::ranges::min(schedules, {}, [&](const Schedule& schedule) {
    return estimated_microseconds(problem, schedule, 1);
  });
}

// The widest tile of this height that fits.
KernelShape routed_shape(const Problem& problem, int height) {
  const bool is_short = height <= 16 && problem.has_short_engine();
  KernelShape shape{.engine = is_short ? Engine::kWarps : problem.tall_engine(),
                    .rows = height,
                    .routed = true,
                    .byte_operands = problem.takes_bytes(height)};
  shape.scaling = scaling_for(problem, shape);
  shape.table_in_shared = problem.keeps_table_in_shared();
  const int wide = height <= 32 && shape.on_hopper() ? 1 : 2;
  for (const auto& [warp_strips, warps] : {std::pair{wide, 16 / wide}, {1, 12}, {1, 8}, {1, 4}}) {
    shape.warp_strips = warp_strips;
    shape.slice_warps = warps;
    shape.batch_steps = 4;
    if (!fits_registers(problem, shape)) shape.batch_steps = 2;
    // Beside so many sums, ptxas serialises the wgmma instructions of longer batches.
    if (height * warp_strips > 256) shape.batch_steps = 1;
    if (fits_registers(problem, shape) && fit_rings(problem, shape)) return shape;
  }
  fail("no kernel for experts fits the {} bytes of shared memory of {}",
       problem.device.shared_memory, problem.device.name);
}

}  // namespace

RoutedScheduleTable::RoutedScheduleTable(Problem problem) : problem_(std::move(problem)) {
  // Experts often have about 128 or 256 rows, which tiles of 128 would just fail to hold.
  const int tallest = problem_.takes_bytes(kMaxLaunchRows) ? 128 : 144;
  for (const int height : {8, 16, 32, 48, 64, 96, tallest}) {
    if (height <= 32 || height == 64 || problem_.tall_engine() == Engine::kWarpgroups)
      shapes_.push_back(routed_shape(problem_, height));
  }
  if (!problem_.batch_invariant) add_unsorted_schedules();
}

// The powers of two choose kernels, and the numbers between them only tile anew.
void RoutedScheduleTable::add_unsorted_schedules() {
  unsorted_.resize(kMostUnsortedRoutes);
  KernelShape shape;
  for (int routes = kMostUnsortedRoutes; routes > 0; --routes) {
    const Problem share = share_of(problem_, routes);
    const bool chooses = routes > 1 && std::has_single_bit(static_cast<unsigned>(routes));
    Schedule schedule = fastest_for_one_row(
        share, chooses ? candidate_schedules(share, 1) : schedules_of(share, shape, 1));
    schedule.shape.reads_ids = true;
    shape = schedule.shape;
    const size_t index = std::ranges::find(shapes_, shape) - shapes_.begin();
    if (index == shapes_.size()) shapes_.push_back(shape);
    unsorted_[routes - 1] = {schedule, index};
  }
}

bool RoutedScheduleTable::may_leave_unsorted(int64_t routes, int64_t experts) const {
  return routes <= std::ssize(unsorted_) && (routes <= 2 || 4 * routes <= experts);
}

ScheduleTable::Choice RoutedScheduleTable::choose(int routes, int experts) const {
  const double mean_rows = static_cast<double>(routes) / experts;
  const auto shape = std::ranges::min_element(shapes_, {}, [&](const KernelShape& each) {
    const bool applies = each.routed && (!each.byte_operands || problem_.takes_bytes(routes));
    return applies ? expected_cost(each, mean_rows) : std::numeric_limits<double>::infinity();
  });

  // Narrower tiles fill the last wave better.
  const double row_tiles = experts * expected_tiles(mean_rows, shape->rows);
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

Schedule schedule_for_picked_experts(const Problem& problem, int experts, int top_k) {
  const Problem share = share_of(problem, top_k);
  Schedule best = fastest_for_one_row(share, candidate_schedules(share, 1));
  best.shape.picks_among = experts;
  return best;
}

ExpertIds ids_of(const Routing& routing) {
  if (routing.experts > kMaxExperts) {
    fail("a stack on a GPU may have {} experts, not {}", kMaxExperts, routing.experts);
  }
  return {routing.ids, static_cast<int>(routing.experts), routing.id_dtype == DType::kI64};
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

void RouteTables::launch_sort(const Kernel& kernel, const Call& run, const KernelShape& shape,
                              const LaunchOrder& order) const {
  const auto routes = static_cast<int>(run.rows);
  const RouteArguments arguments{
      ids_of(*run.routing), sorted_, tiles_, counts_, routes, shape.heights(), order.overlaps_next};
  const int experts = arguments.ids.experts;
  static_assert(kMaxLaunchRows < 1 << 16, "the kernel counts routes in 16 bits");
  kernel.launch({.blocks_x = pieces(routes, kRouteThreads),
                 .threads = std::min(kRouteThreads, aligned(std::max(routes, experts + 1), kLanes)),
                 .shared_bytes = (experts + 1) * 4,
                 .overlaps_previous = order.overlaps_previous,
                 .stream = order.stream},
                &arguments);
}

}  // namespace bitkiln::cuda
