#include <cmath>
#include <random>

#include "cuda/gpu_layer.hpp"
#include "support/random_weight.hpp"
#include "support/thinned_weights.hpp"
#include "support/vectors.hpp"
#include "weight/reference.hpp"

namespace bitkiln::testing {
namespace {

INSTANTIATE_TEST_SUITE_P(Cuda, OnGpu, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "Portable" : "Native"; });

Tensor row_of(const Tensor& matrix, int64_t row) {
  const int64_t row_bytes = matrix.bytes() / matrix.dim(0);
  return Tensor::view(matrix.dtype(), {1, matrix.dim(1)}, matrix.data() + row * row_bytes).clone();
}

// The backend compiles kernels one at a time, so the golden layers are dealt out to several tests.
void expect_golden_layers_match(size_t part) {
  constexpr size_t kParts = 8;
  const std::vector<std::string> names = layer_vectors();
  for (size_t i = part; i < names.size(); i += kParts) {
    SCOPED_TRACE(names[i]);
    const LayerVector vector = load_layer_vector(names[i]);
    EXPECT_LE(relative_error(GpuLayer(vector.weight)(vector.x), vector.expected_y),
              tolerance(DType::kF16));
    expect_matches_on_gpu(vector.weight, {3, 150});
  }
}

TEST_P(OnGpu, GoldenLayers0) { expect_golden_layers_match(0); }
TEST_P(OnGpu, GoldenLayers1) { expect_golden_layers_match(1); }
TEST_P(OnGpu, GoldenLayers2) { expect_golden_layers_match(2); }
TEST_P(OnGpu, GoldenLayers3) { expect_golden_layers_match(3); }
TEST_P(OnGpu, GoldenLayers4) { expect_golden_layers_match(4); }
TEST_P(OnGpu, GoldenLayers5) { expect_golden_layers_match(5); }
TEST_P(OnGpu, GoldenLayers6) { expect_golden_layers_match(6); }
TEST_P(OnGpu, GoldenLayers7) { expect_golden_layers_match(7); }

TEST_P(OnGpu, OneSmallLayer) {
  expect_matches_on_gpu(random_weight({1024, 256}), {1, 16, 64, 300});
}

TEST_P(OnGpu, EveryNumberOfRows) {
  expect_matches_on_gpu(
      random_weight({1152, 4112, 4, 128, false, false, DType::kF16, true}),
      {1, 2, 8, 9, 16, 17, 32, 33, 50, 64, 65, 100, 128, 129, 250, 300, 513, 1025, 2500});
}

TEST_P(OnGpu, WideAndDeepLayers) {
  expect_matches_on_gpu(random_weight({512, 40000}), {1, 16, 40, 128, 700});
  expect_matches_on_gpu(random_weight({10944, 2048, 4, 128, false}), {1, 33});
  expect_matches_on_gpu(random_weight({10944, 2048, 4, 64, false}), {1, 33});
}

// The last row tile is short, and odd numbers of tiles leave some without a partner.
TEST_P(OnGpu, PairsOfThreadBlocksShareRows) {
  int multicasts = 0;
  for (const int channels : {2304, 4096, 5904}) {
    const Weight weight = random_weight({1024, channels});
    const Tensor x = random_normal(DType::kF16, {4000, 1024});
    const GpuLayer layer(weight);
    EXPECT_LE(relative_error(layer(x), reference_multiply(weight, x, own_threads())),
              tolerance(DType::kF16));
    multicasts += layer.explain(x).find("multicast") != std::string::npos ? 1 : 0;
  }
  EXPECT_EQ(multicasts > 0, !GetParam() && cuda::device(0).has_wgmma());
}

// K slices take turns across runs whose numbers of blocks they do not divide.
TEST_P(OnGpu, RunsOfSeveralWidths) {
  expect_matches_on_gpu(random_mixed_weight({{96, 8, 128}, {640, 6, 32}, {3328, 3, 4}}, 4096),
                        {1, 8, 16, 32, 64, 300});
  expect_matches_on_gpu(random_mixed_weight({{1408, 5, 16}, {5760, 4, 8}, {128, 2, 2}}, 1024),
                        {1, 16, 48, 128});
}

TEST_P(OnGpu, BinaryAndTernaryCodes) {
  for (const Element element : {Element::kBinary, Element::kTernary}) {
    for (const int group_size : {16, 256})
      expect_matches_on_gpu(random_weight_of(element, {1100, 1000, 2, group_size}),
                            {1, 16, 70, 600});
  }
}

TEST_P(OnGpu, TrellisesInTallTiles) {
  Weight weight = random_weight_of(Element::kTrellisMcg, {512, 4096, 3, 512});
  weight.scale = {};
  expect_matches_on_gpu(weight, {1000, 2049});
}

TEST_P(OnGpu, NarrowLayers) {
  for (const int channels : {1, 48, 96})
    expect_matches_on_gpu(random_weight({5120, channels}), {1, 7, 70});
}

TEST_P(OnGpu, RandomLayers) {
  std::mt19937 random(11);
  const auto up_to = [&](int most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int seed = 0; seed < 12; ++seed) {
    expect_matches_on_gpu(
        random_weight({up_to(3000), up_to(3000), 1 + seed % 8,
                       seed % 2 == 0 ? up_to(300) : 8 << up_to(5), up_to(2) == 1, up_to(2) == 1,
                       seed % 3 == 0 ? DType::kF32 : DType::kBF16, up_to(2) == 1},
                      seed),
        {up_to(16), up_to(400)});
  }
}

TEST_P(OnGpu, RaggedLayers) {
  for (const Weight& weight : thinned_weights()) expect_matches_on_gpu(weight, {1, 12, 300});
}

TEST_P(OnGpu, RandomMinifloatLayers) {
  std::mt19937 random(12);
  const auto up_to = [&](int most) { return 1 + static_cast<int64_t>(random() % most); };
  for (const Element element : {Element::kE2M1, Element::kE4M3, Element::kE4M3Fnuz}) {
    expect_matches_on_gpu(
        random_weight_of(
            element, {up_to(1500), up_to(1500), element == Element::kE2M1 ? 4 : 8, 8 << up_to(5)}),
        {up_to(100)});
  }
}

TEST_P(OnGpu, MoreRowsThanOneLaunchTakes) {
  expect_matches_on_gpu(random_weight({128, 18, 4, 32, true, true}), {70000});
}

TEST_P(OnGpu, StridedAndUnalignedRowsGiveTheSameBits) {
  for (const bool act_order : {false, true}) {
    const GpuLayer layer(random_weight({512, 64, 4, 128, true, act_order, DType::kF16, true}));
    for (const int64_t rows : {1, 7, 70}) {
      const Tensor x = random_normal(DType::kF16, {rows, 512});
      for (const Placement placement :
           {Placement{0, 64, 0}, Placement{1, 0, 0}, Placement{0, 3, 1}}) {
        EXPECT_TRUE(layer(x, placement) == layer(x)) << layer.explain(x);
      }
    }
  }
}

TEST_P(OnGpu, AnyFiniteScale) {
  for (const int bits : {4, 8}) {
    for (const bool symmetric : {true, false}) {
      Weight weight = random_weight({256, 64, bits, 128, symmetric});
      for (const float scale : {0x1p-24F, -0x3p-20F, 1e-4F, 0.02F, -1.0F, 1000.0F}) {
        for (int i = 0; i < 128; ++i)
          store_float(DType::kF16, weight.scale.values.mutable_data(), i, scale);
        const GpuLayer layer(weight);
        for (const int64_t rows : {1, 40}) {
          // Sized so that y stays within fp16's normal range.
          Tensor x = random_normal(DType::kF16, {rows, 256});
          const float size = std::clamp(1 / std::fabs(scale) / 256, 0x1p-8F, 256.0F);
          for (int64_t i = 0; i < x.size(); ++i)
            store_float(DType::kF16, x.mutable_data(), i, x.float_at(i) * size);
          EXPECT_LE(relative_error(layer(x), reference_multiply(weight, x, own_threads())),
                    tolerance(DType::kF16))
              << "scale " << scale << ": " << layer.explain(x);
        }
      }
    }
  }
}

TEST_P(OnGpu, TinyScalesKeepTheirBitsBesideHugeOnes) {
  Weight weight = random_weight({256, 64});
  for (int i = 0; i < 128; ++i) {
    store_float(DType::kF16, weight.scale.values.mutable_data(), i, i % 2 == 0 ? 1.7e-3F : 300.0F);
  }
  const GpuLayer layer(weight);
  for (const int64_t rows : {1, 40, 300}) {
    Tensor x = random_normal(DType::kF16, {rows, 256});
    for (int64_t row = 0; row < rows; ++row)
      std::fill_n(x.mutable_data<uint16_t>() + row * 256 + 128, 128, 0);
    EXPECT_LE(relative_error(layer(x), reference_multiply(weight, x, own_threads())),
              tolerance(DType::kF16));
  }
}

TEST_P(OnGpu, WeightsRoundedToInt8WithAndWithoutAClamp) {
  for (const float step : {0.01F, 0.25F, 0.75F}) {
    Weight weight = random_weight({1024, 200});
    for (int i = 0; i < 1600; ++i)
      store_float(DType::kF16, weight.scale.values.mutable_data(), i, step * (i % 101 - 50));
    weight.rounding = Rounding::kInt8;
    expect_matches_on_gpu(weight, {16});
    weight.before.rounds_to_int8 = true;
    expect_matches_on_gpu(weight, {1, 16, 64, 300});
  }
}

TEST_P(OnGpu, NanAndInfinityStayInTheirRow) {
  const GpuLayer layer(random_weight({448, 64, 4, 128, false}));
  for (const int64_t rows : {3, 40}) {
    Tensor x = random_normal(DType::kF16, {rows, 448});
    const Tensor clean = layer(x);
    store_float(DType::kF16, x.mutable_data(), 447, NAN);
    store_float(DType::kF16, x.mutable_data(), 2 * 448, INFINITY);
    const Tensor y = layer(x);
    EXPECT_TRUE(std::isnan(y.float_at(0)));
    EXPECT_TRUE(row_of(y, 1) == row_of(clean, 1));
  }
}

TEST_P(OnGpu, BatchInvariantRowsKeepTheirBits) {
  for (const int channels : {4096, 12288}) {
    const GpuLayer layer(random_weight({4096, channels}), {.batch_invariant = true});
    const Tensor row = random_normal(DType::kF16, {1, 4096}, 99);
    const Tensor alone = layer(row);
    for (const int64_t rows : {2, 17, 64, 300, 2000}) {
      Tensor x = random_normal(DType::kF16, {rows, 4096});
      std::copy_n(row.data(), row.bytes(), x.mutable_data() + rows * 2 / 3 * row.bytes());
      EXPECT_TRUE(row_of(layer(x), rows * 2 / 3) == alone) << layer.explain(x);
    }
  }
}

// These rows reach each height of tile, with the turns in registers and in shared memory.
TEST_P(OnGpu, RotationsInAnyGroups) {
  for (const auto& [group, rounds] : {std::pair{6, 3}, {66, 8}, {128, 9}, {384, 2}}) {
    Weight weight = random_weight({4224, 16});
    weight.before.rotations = random_rotations(4224, group, rounds);
    expect_matches_on_gpu(weight, {1, 5, 30, 130, 700});
  }
}

TEST_P(OnGpu, RotationsOfManyRows) {
  expect_matches_on_gpu(load_layer_vector("paroquant/g128_krot8").weight, {300, 30001});
}

TEST_P(OnGpu, HadamardTransforms) {
  for (const Hadamard hadamard : {Hadamard{16}, Hadamard{4096}, Hadamard{160, 20},
                                  Hadamard{1376, 172}, Hadamard{14336, 28}}) {
    Weight weight = random_weight(
        {hadamard.block * (hadamard.block < 1000 ? 3 : 1), 70, 4, 128, true, hadamard.outer == 28});
    weight.before.hadamard = hadamard;
    expect_matches_on_gpu(weight, {3});
  }
}

}  // namespace
}  // namespace bitkiln::testing
