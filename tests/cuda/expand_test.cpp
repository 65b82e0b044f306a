// Runs the kernel that makes a packed weight dense on the host, lane by lane, and compiles it.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "cuda/compiling.hpp"
#include "cuda/host_pairs.hpp"
#include "cuda/linear/backend.hpp"
#include "cuda/linear/expansion.hpp"
#include "cuda/quantize/column_solver.hpp"
#include "support/random_weight.hpp"
#include "support/vectors.hpp"
#include "weight/reference.hpp"

// After the arithmetic that it needs.
#include "cuda/kernels/linear/expand_record.cuh"

namespace bitkiln::cuda {
namespace {

using testing::random_weight;

template <RecordFormat kFormat, Real kOutput>
void run_on_host(const ExpandArguments& call, int weights) {
  for (int weight = 0; weight < weights; ++weight) {
    for (int record = 0; record < call.strips * call.blocks; ++record) {
      const RecordExpansion<kFormat, kOutput> expansion(call, weight, record);
      ExpandedTile tile;
      for (int lane = 0; lane < kLanes; ++lane) expansion.decode(lane, tile);
      for (int lane = 0; lane < kLanes; ++lane) expansion.store(lane, tile);
    }
  }
}

enum class Expandable : uint8_t { kClosely, kExactly };

// What expansion leaves of a weight.
Weight without_transforms(Weight weight) {
  weight.before.scales = {};
  weight.before.hadamard = {};
  weight.after = {};
  return weight;
}

// The weight is the second of a stack, after one of zeros. Its segments have these formats.
template <Real kOutput, RecordFormat... kFormats>
void expect_expands(const Weight& weight, Expandable expected, bool pairs_gates = false) {
  const Lowered lowered = lower(weight, kSlotMultiple, one_thread(), kRaggedGrain);
  const PackedMatrix matrix(lowered.matrix.format, pairs_gates);
  SCOPED_TRACE(lowered.matrix.format.describe());
  ASSERT_EQ(expands_exactly(lowered.blueprint, matrix), expected == Expandable::kExactly);
  const int64_t stride = round_up(lowered.blueprint.matrix_offset + matrix.bytes(), 256);
  std::vector<std::byte> stack(2 * stride);
  std::copy_n(lowered.side_tables.data(), lowered.side_tables.bytes(), &stack[stride]);
  matrix.pack(lowered.matrix, &stack[stride + lowered.blueprint.matrix_offset], one_thread());

  const DType dtype = kOutput == Real::kF32 ? DType::kF32 : DType::kBF16;
  const auto [outputs, inputs] = expanded_shape(lowered.blueprint);
  const Shape shape{outputs, inputs};
  Tensor both = Tensor::zeros(dtype, {2, shape[0], shape[1]});
  const std::vector<ExpandArguments> segments = expansion_arguments(
      lowered.blueprint, matrix, {stack.data(), 2, stride, dtype, both.mutable_data()});
  std::vector<std::string> formats(segments.size());
  std::ranges::transform(matrix.records(), formats.begin(), initializer_of);
  ASSERT_EQ(formats, std::vector{initializer_of(kFormats)...});
  size_t segment = 0;
  (run_on_host<kFormats, kOutput>(segments[segment++], 2), ...);

  Tensor exact = Tensor::zeros(dtype, shape);
  dequantize(without_transforms(weight), dtype, exact.mutable_data(), one_thread());
  const Tensor dense = Tensor::view(dtype, shape, both.data() + exact.bytes());
  EXPECT_LE(testing::relative_error(dense, exact), expected == Expandable::kExactly ? 0 : 0x1p-10);
}

TEST(Expansion, IntegersOfAnySizeAndOrder) {
  constexpr RecordFormat kSymmetric{Element::kInteger, 4, 128, 8, ScaleKind::kF16};
  constexpr auto kExactly = Expandable::kExactly;
  expect_expands<Real::kF32, kSymmetric>(random_weight({}), kExactly);
  expect_expands<Real::kBF16, kSymmetric>(random_weight({}), kExactly, true);
  expect_expands<Real::kBF16, kSymmetric>(random_weight({250, 21}), kExactly);
  expect_expands<Real::kF32, kSymmetric>(random_weight({244, 35}), kExactly);
  expect_expands<Real::kBF16, RecordFormat{Element::kInteger, 3, 32, 0, ScaleKind::kF32, true}>(
      random_weight({256, 40, 3, 32, false, true, DType::kF32}), kExactly);
}

TEST(Expansion, RaggedRecords) {
  Weight weight = random_weight({125, 24, 4, 51});
  weight.thinned = true;
  expect_expands<Real::kF32, RecordFormat{Element::kInteger, 4, 128, 8, ScaleKind::kF16, false,
                                          false, 3}>(weight, Expandable::kClosely);
}

TEST(Expansion, SeveralSegments) {
  expect_expands<Real::kF32, RecordFormat{Element::kInteger, 5, 32, 16, ScaleKind::kSquared},
                 RecordFormat{Element::kInteger, 2, 32, 2, ScaleKind::kSquared}>(
      testing::random_mixed_weight({{256, 5, 16}, {128, 2, 2}}, 32), Expandable::kClosely);
}

TEST(Expansion, MinifloatsWithAnOuterScale) {
  expect_expands<Real::kF32, RecordFormat{Element::kE2M1, 4, 16, 0, ScaleKind::kE4M3}>(
      testing::load_layer_vector("fp4/nvfp4_modelopt").weight, Expandable::kClosely);
}

TEST(Expansion, OffsetsAndScalesOfTwoLevels) {
  const auto stored = [](const char* name) { return testing::load_layer_vector(name).weight; };
  expect_expands<Real::kF32,
                 RecordFormat{Element::kInteger, 4, 32, 0, ScaleKind::kF16, false, false, 0, true}>(
      stored("gguf/q4_1"), Expandable::kClosely);
  expect_expands<Real::kF32, RecordFormat{Element::kInteger, 4, 32, 0, ScaleKind::kBlockInt8, false,
                                          false, 0, true}>(stored("gguf/q4_k"),
                                                           Expandable::kClosely);
}

TEST(Expansion, WeightsThatRoundToInt8) {
  expect_expands<Real::kF32,
                 RecordFormat{Element::kInteger, 4, 128, 8, ScaleKind::kF16, false, true}>(
      testing::load_layer_vector("qqq/g128").weight, Expandable::kClosely);
}

TEST(Expansion, TheMatrixBetweenTransforms) {
  const auto stored = [](const char* name) { return testing::load_layer_vector(name).weight; };
  expect_expands<Real::kF32, RecordFormat{Element::kTrellisMcg, 3}>(stored("exl3-cpu/b3_mcg"),
                                                                    Expandable::kClosely);
  expect_expands<Real::kF32, RecordFormat{Element::kTrellisMul1Half, 1}>(stored("exl3-half/b1_5"),
                                                                         Expandable::kClosely);
}

// Two sequences of three slots, of which the second has run past its end by one.
template <RecordFormat kFormat>
void expect_looks_up(const char* name) {
  SCOPED_TRACE(name);
  const Weight weight = testing::load_layer_vector(name).weight;
  const Lowered lowered = lower(weight, kSlotMultiple, one_thread(), kRaggedGrain);
  const PackedMatrix matrix(lowered.matrix.format);
  ASSERT_EQ(initializer_of(matrix.records().front()), initializer_of(kFormat));
  std::vector<std::byte> packed(lowered.blueprint.matrix_offset + matrix.bytes());
  std::copy_n(lowered.side_tables.data(), lowered.side_tables.bytes(), packed.data());
  matrix.pack(lowered.matrix, &packed[lowered.blueprint.matrix_offset], one_thread());

  const std::array<int64_t, 6> tokens{17, 9, weight.out_features, 0, 16, 3};
  const std::array lengths{0, 1};
  const std::array<int64_t, 6> channels{17, 9, -1, 16, 3, -1};
  std::vector<float> rows(channels.size() * weight.in_features);
  LookupArguments call = lookup_arguments(
      lowered.blueprint, matrix, {packed.data(), tokens.data(), 6, DType::kF32, rows.data()});
  call.lengths = lengths.data();
  call.slots = call.step_tokens = 3;
  for (int row = 0; row < std::ssize(channels); ++row) {
    for (int block = 0; block < call.weight.blocks; ++block) {
      const RowLookup<kFormat, Real::kF32> lookup(call, row, block);
      ExpandedTile tile;
      for (int lane = 0; lane < kLanes; ++lane) lookup.decode(lane, tile);
      for (int lane = 0; lane < kLanes; ++lane) lookup.store(lane, tile);
    }
    const std::span found(&rows[row * weight.in_features], weight.in_features);
    if (channels[row] < 0) {
      EXPECT_TRUE(std::ranges::all_of(found, [](float value) { return std::isnan(value); }));
      continue;
    }
    std::vector<float> exact(weight.in_features);
    decode_channels(weight, channels[row], 1, exact.data());
    EXPECT_TRUE(std::ranges::equal(found, exact)) << row;
  }
}

constexpr RecordFormat integers_with_offsets(int bits, int unit, ScaleKind scales) {
  return {.bits = bits, .unit = unit, .scales = scales, .has_offsets = true};
}

TEST(Lookup, GivesTheBitsOfTheReference) {
  expect_looks_up<RecordFormat{Element::kInteger, 8, 32, 128, ScaleKind::kF16}>("gguf/q8_0");
  expect_looks_up<RecordFormat{Element::kBinary, 2, 128, 1, ScaleKind::kF16}>("gguf/q1_0");
  expect_looks_up<RecordFormat{Element::kTernary, 2, 128, 1, ScaleKind::kF16}>("gguf/tq1_0");
  expect_looks_up<RecordFormat{Element::kInteger, 6, 16, 32, ScaleKind::kBlockInt8}>("gguf/q6_k");
  expect_looks_up<integers_with_offsets(4, 32, ScaleKind::kBlockInt8)>("gguf/q4_k");
  expect_looks_up<integers_with_offsets(2, 32, ScaleKind::kBlockInt8)>("gguf/iq1_s");
  expect_looks_up<integers_with_offsets(5, 32, ScaleKind::kF32)>("mlx/affine_b5_g32");
}

using TrainingKernels = testing::Compiles;
INSTANTIATE_TEST_SUITE_P(Kernels, TrainingKernels, ::testing::Values("sm_80", "sm_90a"));

TEST_P(TrainingKernels, Compile) {
  const RecordFormat ragged{Element::kInteger, 3, 128, 0, ScaleKind::kF16, true, false, 32};
  std::vector sources{expansion_source(ragged, Real::kF32), column_solver_source()};
  for (const char* name : {"gptq/v1_b4_g128_sym", "bitsandbytes/nf4_nested_k256", "gguf/iq4_xs",
                           "gguf/q2_k", "mlx/affine_b3_g64", "qqq/g128", "exl3-half/b2_5"}) {
    const PackedMatrix matrix(
        blueprint_of(testing::load_layer_vector(name).weight, kSlotMultiple).matrix);
    sources.push_back(expansion_source(matrix.records().front(), Real::kBF16));
  }
  for (const char* name : {"gguf/q6_k", "gguf/iq3_s"}) {
    const PackedMatrix matrix(
        blueprint_of(testing::load_layer_vector(name).weight, kSlotMultiple).matrix);
    sources.push_back(lookup_source(matrix.records().front(), Real::kBF16));
  }
  expect_all_clean(sources, usual_devices(GetParam()).front());
}

}  // namespace
}  // namespace bitkiln::cuda
