#pragma once

#include <vector>

#include "backend/backend.hpp"
#include "cuda/linear/multiply.hpp"
#include "cuda/linear/schedule/schedule_table.hpp"

// A stack of experts in one multiplication. The host never sees the ids, so it schedules for their
// being spread evenly, and a kernel of its own cuts the rows into tiles.
namespace bitkiln::cuda {

class RoutedScheduleTable {
 public:
  explicit RoutedScheduleTable(Problem problem);

  const std::vector<KernelShape>& shapes() const { return shapes_; }
  ScheduleTable::Choice choose(int routes, int experts) const;

  // So few routes seldom share an expert, and each can be a product of its own.
  bool may_leave_unsorted(int64_t routes, int64_t experts) const;
  ScheduleTable::Choice choose_unsorted(int routes) const { return unsorted_[routes - 1]; }

 private:
  void add_unsorted_schedules();

  Problem problem_;
  std::vector<KernelShape> shapes_;              // by height, then those for unsorted routes
  std::vector<ScheduleTable::Choice> unsorted_;  // by the number of routes
};

// The schedule for a token or two, whose routes are not sorted (see KernelShape::picks_among).
Schedule schedule_for_picked_experts(const Problem& problem, int experts, int top_k);

ExpertIds ids_of(const Routing& routing);

// The tables of one launch, in its workspace.
class RouteTables {
 public:
  RouteTables(const Call& run, std::byte* workspace);

  static int64_t bytes(const Call& run);

  void launch_sort(const Kernel& kernel, const Call& run, const KernelShape& shape,
                   const LaunchOrder& order) const;
  void add_to(RoutedTiles& routed) const {
    routed.counts = counts_;
    routed.tiles = tiles_;
    routed.sorted = sorted_;
  }
  const SortedRoute* sorted() const { return sorted_; }

 private:
  RowTile* tiles_;
  SortedRoute* sorted_;
  RouteCounts* counts_;
};

}  // namespace bitkiln::cuda
