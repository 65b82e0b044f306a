#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "formats/shuffle.hpp"
#include "support/random_weight.hpp"
#include "support/vectors.hpp"
#include "weight/archive.hpp"
#include "weight/hadamard_matrices.hpp"
#include "weight/lowering/lowering.hpp"
#include "weight/reference.hpp"

namespace bitkiln::testing {
namespace {

class Golden : public ::testing::TestWithParam<std::string> {
 protected:
  const LayerVector vector_ = load_layer_vector(GetParam());
  const Weight& weight_ = vector_.weight;
};

TEST_P(Golden, WeightIsTheProducers) {
  const TensorMap all = vector_tensors(GetParam());
  const Shape shape{weight_.out_features, weight_.in_features};
  int comparisons = 0;
  if (const Tensor& expected = vector_.expected_weight) {
    const bool exact = vector_.weight_tolerance == 0;
    Tensor dense = Tensor::zeros(exact ? expected.dtype() : DType::kF32, shape);
    dequantize(weight_, dense.dtype(), dense.mutable_data(), own_threads());
    ASSERT_EQ(dense.shape(), expected.shape());
    EXPECT_LE(relative_error(dense, expected), vector_.weight_tolerance);
    ++comparisons;
  }
  Tensor inner = Tensor::zeros(DType::kF32, shape);
  decode_channels(weight_, 0, shape[0], inner.mutable_data<float>());
  inner = transposed(inner, one_thread());
  for (const char* name : {"expected.inner", "reconstruct", "w_int8"}) {
    if (!all.contains(name)) continue;
    Tensor expected = all.at(name).to_float();
    for (int64_t i = 0; all.contains("w_scale") && i < expected.size(); ++i) {
      expected.mutable_data<float>()[i] *= all.at("w_scale").float_at(i % shape[0]);
    }
    EXPECT_EQ(relative_error(inner, expected), 0) << name;
    ++comparisons;
  }
  EXPECT_GT(comparisons, 0);
}

TEST_P(Golden, OutputIsTheProducers) {
  const Tensor y = reference_multiply(weight_, vector_.x, own_threads());
  ASSERT_EQ(y.shape(), vector_.expected_y.shape());
  const bool exact_weight = vector_.expected_weight.dtype() == DType::kF32;
  EXPECT_LE(relative_error(y, vector_.expected_y), exact_weight ? 5e-6 : 2e-3);
}

TEST_P(Golden, SurvivesLowering) {
  for (const int slot_multiple : {32, 128}) {
    const Lowered lowered = lower(weight_, slot_multiple, own_threads());
    Weight raised =
        raise(lowered.blueprint, lowered.side_tables.data(), lowered.matrix, own_threads());
    raised.bias = weight_.bias;
    EXPECT_TRUE(raised == weight_) << slot_multiple;
  }
}

TEST_P(Golden, SurvivesArchiving) {
  const Tensor bytes = archive(weight_);
  EXPECT_TRUE(unarchive({bytes.data(), static_cast<size_t>(bytes.size())}) == weight_);
}

TEST_P(Golden, HasTheSameBlueprintWithoutItsCodes) {
  const Weight outline = read_weight(vector_.tensors, Config::parse(vector_.config), "layer",
                                     own_threads(), {.without_codes = true});
  EXPECT_EQ(outline.codes.words.data(), nullptr);
  EXPECT_EQ(blueprint_of(outline, 64).key(), blueprint_of(weight_, 64).key());
}

TEST_P(Golden, ATensorOfAnyTypeIsReadOrRefusedAsBadData) {
  const Config config = Config::parse(vector_.config);
  TensorMap shapes = vector_.tensors;
  for (const char* optional : {"bias", "g_idx", "weight_g_idx", "weight_zero_point", "q_perm"})
    shapes.emplace(optional, Tensor::zeros(DType::kU8, {weight_.out_features}));
  int refusals = 0;
  for (const auto& [name, original] : shapes) {
    for (int type = 0; type <= static_cast<int>(DType::kE2M1Pair); ++type) {
      TensorMap tensors = vector_.tensors;
      tensors[name] = Tensor::zeros(static_cast<DType>(type), original.shape());
      try {
        validate(read_weight(tensors, config, "layer", one_thread()));
      } catch (const FormatError&) {
        ++refusals;
      }
    }
  }
  EXPECT_GT(refusals, 0);
}

INSTANTIATE_TEST_SUITE_P(Layers, Golden, ::testing::ValuesIn(layer_vectors()),
                         [](const auto& vector) { return test_name_of(vector.param); });

TEST(HadamardMatrices, AreThePublishedOnes) {
  const TensorMap matrices = vector_tensors("hadamard/matrices");
  ASSERT_EQ(matrices.size(), 15);
  for (const auto& [name, expected] : matrices) {
    const auto family =
        name.starts_with("fast") ? HadamardFamily::kFast : HadamardFamily::kRotation;
    const std::span signs(expected.data<int8_t>(), expected.size());
    EXPECT_TRUE(std::ranges::equal(hadamard_matrix(family, expected.dim(0)), signs)) << name;
  }
}

}  // namespace
}  // namespace bitkiln::testing
