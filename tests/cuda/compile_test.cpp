// Compiles kernels with NVRTC, which needs no GPU.

#include <gtest/gtest.h>

#include <sstream>

#include "cuda/compiling.hpp"
#include "cuda/linear/routing.hpp"
#include "cuda/linear/row_steps.hpp"
#include "cuda/linear/schedule/schedule_table.hpp"
#include "cuda/problems.hpp"
#include "gptqmodel/foreign.hpp"
#include "support/random_weight.hpp"
#include "support/thinned_weights.hpp"
#include "support/vectors.hpp"

namespace bitkiln::cuda {
namespace {

class Compiles : public testing::Compiles {
 protected:
  // Every kernel that a layer of this size may run, or those for few and for many rows.
  static void expect_kernels_clean(const Problem& problem, bool all) {
    const ScheduleTable table(problem);
    const std::vector<KernelShape> shapes =
        all ? table.shapes()
            : std::vector{table.choose(1).schedule.shape, table.choose(4096).schedule.shape};
    own_threads().for_each(std::ssize(shapes), [&](int64_t i) {
      expect_clean(multiply_source(problem.format, shapes[i]), problem.device);
    });
  }
};

using ForArch = Compiles;
INSTANTIATE_TEST_SUITE_P(Kernels, ForArch,
                         ::testing::Values("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100",
                                           "sm_120"));

TEST_P(ForArch, EveryKernelFamily) {
  for (const char* name : {"gptq/v1_b4_g32_actorder", "exl3-cpu/b3_mcg"}) {
    const Weight weight = testing::load_layer_vector(name).weight;
    const Blueprint blueprint = blueprint_of(weight, kSlotMultiple);
    const Problem problem = testing::problem_like(weight, 4096, 4096, GetParam(), Real::kBF16);
    expect_kernels_clean(problem, false);
    expect_clean(InputSteps(blueprint, problem).source(), problem.device);
    expect_clean(OutputSteps(blueprint, problem).source(), problem.device);
  }
}

TEST_P(ForArch, HalfBits) {
  const Weight weight = testing::load_layer_vector("exl3-half/b3_5").weight;
  const Problem problem = testing::problem_like(weight, 4096, 4096, GetParam(), Real::kBF16);
  const ScheduleTable table(problem);
  expect_clean(multiply_source(problem.format, table.choose(1).schedule.shape), problem.device);
}

TEST_P(ForArch, KernelsForExperts) {
  const Problem problem = testing::problem_like(testing::random_weight({}), 2048, 1536, GetParam());
  expect_clean(route_source(), problem.device);
  const RoutedScheduleTable table(problem);
  for (const KernelShape& shape : table.shapes()) {
    if (!problem.device.has_wgmma() && shape.rows != 32 && shape.rows != 8) continue;
    expect_clean(multiply_source(problem.format, shape), problem.device);
  }
  expect_clean(sum_routes_source(Real::kBF16), problem.device);
}

TEST_P(ForArch, TallestTilesOfGatedExperts) {
  for (const bool rounds_activations : {false, true}) {
    Problem problem =
        testing::problem_like(testing::random_weight({}), 2048, 1536, GetParam(), Real::kBF16);
    problem.format.pairs_gates = true;
    problem.rounds_activations = rounds_activations;
    const KernelShape shape = RoutedScheduleTable(problem).choose(kMaxLaunchRows, 8).schedule.shape;
    expect_clean(multiply_source(problem.format, shape, {.activates = true}), problem.device);
  }
}

TEST_P(ForArch, TablesAndFp4) {
  for (const char* name : {"bitsandbytes/nf4_k256", "fp4/nvfp4_modelopt"}) {
    const Problem problem =
        testing::problem_like(testing::load_layer_vector(name).weight, 4096, 4096, GetParam());
    expect_clean(multiply_source(problem.format, ScheduleTable(problem).choose(16).schedule.shape),
                 problem.device);
  }
}

TEST_P(ForArch, TernaryCodes) {
  const Weight weight = testing::load_layer_vector("gguf/tq1_0").weight;
  expect_kernels_clean(testing::problem_like(weight, 4096, 4096, GetParam(), Real::kBF16), false);
}

TEST_P(ForArch, RaggedLayers) {
  for (const Weight& weight : testing::thinned_weights()) {
    const Problem problem = testing::problem_like(weight, 1024, 8192, GetParam());
    EXPECT_FALSE(RoutedScheduleTable(problem).shapes().empty());
    expect_kernels_clean(problem, problem.device.has_wgmma());
    if (!problem.device.has_wgmma()) break;
  }
}

TEST_P(ForArch, RmsNorm) {
  for (const int width : {8, 4104, kWidestNorm})
    expect_clean(norm_source(Real::kBF16, width), usual_devices(GetParam()).front());
}

TEST_P(ForArch, ByteOperands) {
  for (const char* name : {"awq/gemm_g128", "fp8/block128_multiply_partial"}) {
    Problem problem =
        testing::problem_like(testing::load_layer_vector(name).weight, 4096, 4096, GetParam());
    if (problem.format.segments[0].bits == 8 && !problem.device.has_fast_fp8()) continue;
    problem.rounds_activations = true;
    expect_clean(rounding_source(problem.format), problem.device);
    const ScheduleTable table(problem);
    for (const KernelShape& shape : table.shapes()) {
      if (!problem.device.has_wgmma() ? shape == table.choose(4096).schedule.shape
                                      : shape.byte_operands)
        expect_clean(multiply_source(problem.format, shape), problem.device);
    }
  }
}

TEST_P(ForArch, StandaloneTransforms) {
  const Device device = usual_devices(GetParam()).front();
  const RowTransform steps{.normalises = true, .hadamard_block = 14336, .hadamard_outer = 28};
  const RowRotation rotation{
      .scaled = true, .from_angles = true, .group = 128, .rounds = 8, .by_matrix = true};
  expect_all_clean(
      {transform_source(shaped(steps, 0, device)), rotation_source(shaped(rotation, false, device)),
       rotation_backward_source(shaped(rotation, true, device)), sum_source()},
      device);
}

using Transforms = Compiles;

TEST_F(Transforms, HadamardsWithoutSpills) {
  const Device device = usual_devices("sm_90a").front();
  std::vector<KernelSource> sources;
  for (const auto& [block, outer] : {std::pair{2, 1},
                                     {128, 1},
                                     {4096, 1},
                                     {32768, 1},
                                     {36, 36},
                                     {5120, 40},
                                     {28672, 28},
                                     {11008, 172}}) {
    for (const Real type : {Real::kF16, Real::kF32}) {
      const RowTransform steps{.input = type,
                               .normalises = true,
                               .hadamard_block = block,
                               .hadamard_outer = outer,
                               .output = type};
      sources.push_back(transform_source(shaped(steps, 0, device)));
    }
  }
  expect_all_clean(sources, device);
}

TEST_F(Transforms, RotationsWithoutSpills) {
  const Device device = usual_devices("sm_90a").front();
  std::vector<KernelSource> sources;
  for (const auto& [group, rounds] : {std::pair{6, 3}, {128, 20}, {256, 8}, {8192, 1}}) {
    const RowRotation rotation{.input = Real::kF32,
                               .output = Real::kF32,
                               .gradient = Real::kF32,
                               .scaled = true,
                               .from_angles = true,
                               .group = group,
                               .rounds = rounds};
    sources.push_back(rotation_source(shaped(rotation, false, device)));
    sources.push_back(rotation_backward_source(shaped(rotation, true, device)));
  }
  expect_all_clean(sources, device);
}

constexpr RecordFormat kForeignSymmetric{
    .zero_point = 8, .scales = ScaleKind::kF16, .tables_apart = true};
constexpr RecordFormat kForeignShifted{
    .unit = 32, .scales = ScaleKind::kF16, .has_zero_points = true, .tables_apart = true};
constexpr RecordFormat kForeignOffset{
    .scales = ScaleKind::kF16, .has_offsets = true, .tables_apart = true};

TEST_P(ForArch, ForeignMatrices) {
  Problem problem = testing::problem_like(testing::random_weight({}), 4096, 4096, GetParam());
  const ForeignFormat trellis{CodeOrder::kTrellis, {Element::kTrellisMul1, 3}};
  std::vector sources{job_source(TrellisSearch::kName, trellis)};
  for (const ForeignFormat& format : {trellis, ForeignFormat{CodeOrder::kAwq, kForeignShifted}}) {
    for (const char* job : {ArrangeCodes::kName, ArrangeTables::kName, Expand::kName}) {
      sources.push_back(job_source(job, format));
    }
  }
  for (const CodeOrder order :
       {CodeOrder::kAlongColumns, CodeOrder::kAwqFast, CodeOrder::kQqq, CodeOrder::kQqqSigned}) {
    if (problem.device.has_wgmma()) sources.push_back(job_source(ArrangeCodes::kName, {order}));
  }
  own_threads().for_each(std::ssize(sources),
                         [&](int64_t i) { expect_clean(sources[i], problem.device); });
  for (const RecordFormat& format : {kForeignOffset, kForeignSymmetric, kForeignShifted}) {
    problem.format.segments = {format};
    expect_kernels_clean(problem, problem.device.has_wgmma());
    if (!problem.device.has_wgmma()) break;
  }
}

using ForLayer = Compiles;
INSTANTIATE_TEST_SUITE_P(Kernels, ForLayer,
                         ::testing::Values("4096 4096", "4096 6144", "4096 28672", "14336 4096",
                                           "8192 10240", "2048 576"));

TEST_P(ForLayer, WithoutSpills) {
  int in_features = 0;
  int out_features = 0;
  std::istringstream(GetParam()) >> in_features >> out_features;
  expect_kernels_clean(
      testing::problem_like(testing::random_weight({}), in_features, out_features, "sm_90a"), true);
}

using ForFormat = Compiles;
INSTANTIATE_TEST_SUITE_P(Kernels, ForFormat,
                         ::testing::Values("awq/gemm_g128", "gptq/v2_b8_g32", "gptq/planar_b5_g32",
                                           "exl2/b3_2_mixed_groups", "qqq/g128", "exl3-cpu/b3_mcg",
                                           "paroquant/g128_krot8", "fp4/nvfp4_modelopt",
                                           "fp8/block128_multiply_partial", "gguf/q4_k",
                                           "gguf/q6_k", "gguf/q1_0", "gguf/iq4_xs", "gguf/iq2_s",
                                           "mlx/affine_b4_g64", "bitsandbytes/nf4_k256"));

TEST_P(ForFormat, WithoutSpills) {
  const Weight weight = testing::load_layer_vector(GetParam()).weight;
  const Problem problem = testing::problem_like(weight, 4096, 6144, "sm_90a");
  expect_kernels_clean(problem, true);
  expect_clean(InputSteps(blueprint_of(weight, kSlotMultiple), problem).source(), problem.device);
}

}  // namespace
}  // namespace bitkiln::cuda
