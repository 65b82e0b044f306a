#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "base/arithmetic.hpp"
#include "formats/shuffle.hpp"
#include "formats/writers/gptq.hpp"
#include "quantize/round_to_nearest.hpp"
#include "support/assertions.hpp"
#include "support/random_weight.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln::testing {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The squared error of `dense` on grids that just span each group, over that on the searched ones.
double gain_of_search(const Tensor& dense, const RoundingScheme& scheme) {
  const Weight weight = round_to_nearest(dense, {}, scheme, own_threads());
  validate(weight);
  const Tensor rounded = dense_of(weight);
  const int64_t columns = dense.dim(1);
  const int64_t group_size = group_size_of(scheme, columns);
  double plain = 0;
  double searched = 0;
  for (int64_t row = 0; row < dense.size(); row += columns) {
    for (int64_t first = row; first < row + columns; first += group_size) {
      const int64_t end = std::min(row + columns, first + group_size);
      double least = 0;
      double most = 0;
      for (int64_t i = first; i < end; ++i) {
        least = std::min<double>(least, dense.float_at(i));
        most = std::max<double>(most, dense.float_at(i));
      }
      const double span = scheme.symmetric ? 2 * std::max(most, -least) : most - least;
      const double step = span / ((1 << scheme.bits) - 1);
      for (int64_t i = first; i < end; ++i) {
        const double miss = static_cast<double>(dense.float_at(i)) - rounded.float_at(i);
        // A group's extremes may lie a little beyond its grid.
        EXPECT_LE(std::fabs(miss), 2 * step) << i << " at " << scheme.bits << " bits";
        plain += std::pow(std::remainder(dense.float_at(i), step), 2);
        searched += miss * miss;
      }
    }
  }
  return plain / searched;
}

TEST(RoundToNearest, BeatsGridsThatSpanTheGroups) {
  std::mt19937_64 random(3);
  const auto from_one_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int trial = 0; trial < 126; ++trial) {
    const DType dtype = std::array{DType::kF32, DType::kF16, DType::kBF16}[trial % 3];
    const Tensor dense = random_normal(dtype, {30 + from_one_to(30), 40 + from_one_to(300)}, trial);
    const int64_t group_size = trial % 5 == 0 ? -1 : 8 + from_one_to(150);
    EXPECT_GT(gain_of_search(dense, {2 + trial % 7, group_size, trial % 2 == 0}), 1) << trial;
  }
  EXPECT_GT(gain_of_search(random_normal(DType::kF32, {64, 256}), {4, 32, true}), 1.2);
}

TEST(RoundToNearest, CopesWithAnyMagnitude) {
  for (const float magnitude : {1e-20F, 1e-7F, 1e6F, 1e30F}) {
    Tensor dense = random_normal(DType::kF32, {16, 64});
    for (int64_t i = 0; i < dense.size(); ++i) dense.mutable_data<float>()[i] *= magnitude;
    EXPECT_GT(gain_of_search(dense, {4, 32, true}), 1) << magnitude;
    EXPECT_GT(gain_of_search(dense, {4, 32, false}), 1) << magnitude;
  }
}

TEST(RoundToNearest, KeepsZerosAndWeightsThatAreOnAGrid) {
  Tensor dense = Tensor::zeros(DType::kF32, {3, 16});
  for (int code = 0; code < 16; ++code) {
    dense.mutable_data<float>()[code] = 0.25F * static_cast<float>(code - 8);
    dense.mutable_data<float>()[16 + code] = -3.0F * static_cast<float>(code - 8);
  }
  for (const bool symmetric : {true, false}) {
    const Weight weight = round_to_nearest(dense, {}, {4, 16, symmetric}, one_thread());
    EXPECT_EQ(relative_error(dense_of(weight), dense), 0);
    EXPECT_EQ(weight.scale.values.float_at(2), 1);
  }
}

TEST(ChooseGrids, FitsTheImportantColumn) {
  const Tensor dense = random_normal(DType::kF32, {8, 32});
  std::vector<float> importance(32, 1e-6F);
  importance[5] = 1;
  const Grids grids = choose_grids(dense, importance, {8, 32}, one_thread());
  for (int64_t row = 0; row < 8; ++row) {
    const float code = dense.float_at(32 * row + 5) / grids.scales.float_at(row);
    EXPECT_NEAR(code, std::nearbyint(code), 0.1) << row;
  }
}

TEST(RoundToNearest, RefusesBadArguments) {
  Tensor dense = random_normal(DType::kF32, {4, 64});
  const auto refused = [&](const Tensor& bias, const RoundingScheme& scheme,
                           std::string_view words) {
    return refuses<Error>([&] { round_to_nearest(dense, bias, scheme, own_threads()); }, {words});
  };
  EXPECT_TRUE(refused({}, {.bits = 1}, "bits is 1"));
  EXPECT_TRUE(refused({}, {.group_size = 0}, "group_size is 0"));
  EXPECT_TRUE(refused(dense, {}, "bias is float32 [4, 64]"));
  for (const float value : {std::nanf(""), -std::nanf(""), kInfinity, -kInfinity}) {
    dense.mutable_data<float>()[2 * 64 + 37] = value;
    EXPECT_TRUE(refused({}, {.group_size = 32}, "[2, 37]"));
  }
}

TEST(FloatRows, ConvertAsSingleElementsDo) {
  const auto is_same = [](float left, float right) {
    return std::isnan(left) ? std::isnan(right)
                            : std::bit_cast<int>(left) == std::bit_cast<int>(right);
  };
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    Tensor every = Tensor::zeros(dtype, {65536});
    std::iota(every.mutable_data<uint16_t>(), every.mutable_data<uint16_t>() + 65536, 0);
    std::vector<float> wide(65535);
    load_floats(every, 1, wide);
    for (int i = 0; i < 65535; ++i) ASSERT_TRUE(is_same(wide[i], every.float_at(i + 1))) << i;

    // Ties, and their neighbours on either side.
    const int tie = dtype == DType::kF16 ? 0x1000 : 0x8000;
    for (const int offset : {0, tie - 1, tie, tie + 1}) {
      std::vector<float> values;
      for (const float value : wide)
        values.push_back(std::bit_cast<float>(std::bit_cast<uint32_t>(value) + offset));
      store_floats(values, dtype, every.mutable_data());
      for (int i = 0; i < 65535; ++i) {
        uint16_t expected = 0;
        store_float(dtype, &expected, 0, values[i]);
        ASSERT_TRUE(is_same(every.float_at(i), load_float(dtype, &expected, 0))) << values[i];
      }
    }
  }
}

TensorMap packed(const PackGptqInputs& inputs) {
  TensorMap tensors = pack_gptq_outlines(inputs);
  for (auto& [name, tensor] : tensors) tensor = Tensor::zeros(tensor.dtype(), tensor.shape());
  pack_gptq(inputs, tensors["qweight"].mutable_data<uint32_t>(),
            tensors["qzeros"].mutable_data<uint32_t>(), own_threads());
  return tensors;
}

PackGptqInputs inputs_of(std::string_view name) {
  const TensorMap vector = vector_tensors(name);
  const Settings settings =
      Config::parse(vector_metadata(name, "quantization_config")).settings("");
  return {vector.at("weight").clone(), vector.at("scales"), vector.at("zeros").clone(),
          vector.at("g_idx").clone(),  settings.bits,       settings.format == "gptq_p"};
}

TEST(PackGptq, WritesTheProducersBits) {
  for (const std::string& name : vectors_in("pack-block")) {
    const TensorMap tensors = packed(inputs_of(name));
    EXPECT_TRUE(tensors.at("qweight") == vector_tensors(name).at("expected.qweight")) << name;
    EXPECT_TRUE(tensors.at("qzeros") == vector_tensors(name).at("expected.qzeros")) << name;
  }
}

TEST(PackGptq, UndoesDequantizingAtAnySize) {
  for (int trial = 0; trial < 56; ++trial) {
    const int bits = 2 + trial % 7;
    const int64_t run = fills_gptq_words(16, 16, bits) ? 1 : 32;
    const Weight weight = random_weight({round_up(3 + 7 * trial, run), round_up(1 + 3 * trial, run),
                                         bits, 48, false, trial % 2 == 0},
                                        trial);
    if (!weight.zero_points) continue;
    const TensorMap expected = gptq_tensors(weight, "gptq_p", one_thread());
    const TensorMap tensors =
        packed({dense_of(weight), expected.at("scales"),
                transposed(weight.zero_points, one_thread()), weight.group_of, bits, true});
    EXPECT_TRUE(tensors.at("qweight") == expected.at("qweight")) << trial;
    EXPECT_TRUE(tensors.at("qzeros") == expected.at("qzeros")) << trial;
  }
}

TEST(PackGptq, RefusesWhatWouldSpoilACheckpoint) {
  const auto refused = [](const auto& spoil, std::string_view words) {
    PackGptqInputs inputs = inputs_of("pack-block/b4_fp32");
    spoil(inputs);
    return refuses<Error>([&] { packed(inputs); }, {words});
  };
  EXPECT_TRUE(
      refused([](PackGptqInputs& in) { in.weight.mutable_data<float>()[5] = std::nanf(""); },
              "weight[0, 5]"));
  EXPECT_TRUE(refused([](PackGptqInputs& in) { in.zeros.mutable_data<int32_t>()[3] = 16; },
                      "zeros[0, 3] is 16"));
  EXPECT_TRUE(refused([](PackGptqInputs& in) { in.g_idx.mutable_data<int32_t>()[1] = 99; },
                      "g_idx[1] is 99"));
  EXPECT_TRUE(refused([](PackGptqInputs& in) { in.bits = 5; }, "planar"));
}

}  // namespace
}  // namespace bitkiln::testing
