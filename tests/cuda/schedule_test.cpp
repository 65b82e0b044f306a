#include "cuda/linear/schedule/schedule_table.hpp"

#include <gtest/gtest.h>

#include <array>
#include <random>

#include "cuda/linear/routing.hpp"
#include "cuda/problems.hpp"
#include "support/thinned_weights.hpp"

namespace bitkiln::cuda {
namespace {

void expect_sound(const Problem& problem, const ScheduleTable& table, int rows) {
  const ScheduleTable::Choice choice = table.choose(rows);
  const KernelShape& shape = choice.schedule.shape;
  SCOPED_TRACE(describe(shape));
  ASSERT_EQ(table.shapes().at(choice.shape), shape);
  const Device& gpu = problem.device;
  EXPECT_EQ(shape.on_hopper(),
            gpu.has_wgmma() || (gpu.has_tma() && rows <= 32 && !problem.batch_invariant));
  EXPECT_TRUE(shape.engine != Engine::kWarpgroups || gpu.has_wgmma());
  EXPECT_LE(SharedLayout(shape, problem.format.largest_record()).bytes,
            problem.device.shared_memory);
  EXPECT_LE(shape.threads(), 1024);
  EXPECT_LE(choice.schedule.window, shape.weight_stages);

  const Tiling tiling = choice.schedule.tiling(problem.strips, rows);
  const int longer_by = tiling.longer_tiles > 0 ? tiling.longer_by : 0;
  const int covered = tiling.channel_tiles * tiling.strips + tiling.longer_tiles * longer_by;
  EXPECT_GE(tiling.row_tiles * shape.rows, rows);
  EXPECT_LE(tiling.strips + longer_by, shape.strips());
  EXPECT_GE(covered, problem.strips);
  EXPECT_LT(covered - tiling.strips, problem.strips) << "the last tile is empty";
}

TEST(ScheduleTable, CoversAnyLayerWithAFewKernelsThatFit) {
  std::mt19937 random(1);
  const auto spread_up_to = [&](int bits) {
    return 1 + static_cast<int>(random() % (1U << (1 + random() % bits)));
  };
  for (int trial = 0; trial < 120; ++trial) {
    const Weight like =
        testing::random_weight({256, 16, 1 + trial % 8, 16 << trial % 4, trial % 3 == 0});
    const char* arch = std::array{"sm_86", "sm_80", "sm_90a", "sm_120", "sm_90a"}[trial % 5];
    Problem problem = testing::problem_like(like, spread_up_to(16), spread_up_to(18), arch);
    SCOPED_TRACE(::testing::Message()
                 << arch << ": " << problem.blocks << " blocks, " << problem.strips << " strips");
    problem.batch_invariant = trial % 7 == 0;
    const ScheduleTable table(problem);
    EXPECT_LE(table.shapes().size(), 16);
    for (int i = 0; i < 20; ++i) expect_sound(problem, table, spread_up_to(15));
  }
}

TEST(ScheduleTable, CoversRaggedLayersWithTheLargestTables) {
  for (const char* arch : {"sm_80", "sm_86", "sm_90a"}) {
    for (int trial = 0; trial < 16; ++trial) {
      const Weight like =
          testing::thinned_weight({1024, 16, 1 + trial / 2, 2, false, true, DType::kF32}, 2);
      Problem problem = testing::problem_like(like, 1024, 8192, arch);
      problem.batch_invariant = trial % 2 == 0;
      const ScheduleTable table(problem);
      for (const int rows : {1, 16, 100, 5000}) expect_sound(problem, table, rows);
      EXPECT_FALSE(RoutedScheduleTable(problem).shapes().empty());
    }
  }
}

}  // namespace
}  // namespace bitkiln::cuda
