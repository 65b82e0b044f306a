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

 private:
  Problem problem_;
  std::vector<KernelShape> shapes_;  // by height
};

// The schedule for a token or two, whose routes are not sorted (see KernelShape::picks_among).
Schedule schedule_for_picked_experts(Problem problem, int experts, int top_k);

// The tables of one launch, in its workspace.
class RouteTables {
 public:
  RouteTables(const Call& run, std::byte* workspace);

  static int64_t bytes(const Call& run);

  void launch_sort(const Kernel& kernel, const Call& run, int tile_rows,
                   const LaunchOrder& order) const;
  RoutedTiles for_multiply(const Call& run, int outputs) const {
    return {
        counts_, tiles_, sorted_, static_cast<unsigned short*>(run.y), run.routing->expert_stride,
        outputs, 0,      0};
  }
  const SortedRoute* sorted() const { return sorted_; }

 private:
  RowTile* tiles_;
  SortedRoute* sorted_;
  RouteCounts* counts_;
};

}  // namespace bitkiln::cuda
