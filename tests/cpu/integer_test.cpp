#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "cpu/cpu_layer.hpp"
#include "support/random_weight.hpp"
#include "weight/reference.hpp"

namespace bitkiln::testing {
namespace {

BITKILN_ON_EACH_ISA(Integers);

TEST_P(Integers, EveryWidthAndUnitMatches) {
  for (int bits = 1; bits <= 8; ++bits) {
    for (const int group_size : {16, 32, 64, 128}) {
      for (const bool symmetric : {true, false}) {
        expect_matches(random_weight({288, 70, bits, group_size, symmetric}), {1, 2, 3, 4, 5, 13});
      }
    }
  }
}

TEST_P(Integers, EveryNumberOfRowsMatches) {
  const Weight weight = random_weight({.symmetric = false, .bias = true});
  expect_matches(weight, {1,  2,  3,  4,  5,  6,  7,  8,  9,   10,  11,  12,
                          13, 16, 17, 24, 25, 32, 33, 49, 257, 513, 1100});
}

TEST_P(Integers, RandomShapesMatch) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const auto up_to = [&](int most) { return static_cast<int>(1 + random() % most); };
    constexpr DType kTypes[] = {DType::kF16, DType::kBF16, DType::kF32};
    const IntegerWeightSpec spec{up_to(700),    up_to(200),    up_to(8),         up_to(300),
                                 up_to(2) == 1, up_to(2) == 1, kTypes[seed % 3], up_to(2) == 1};
    expect_matches(random_weight(spec, seed), {1, up_to(4), up_to(40)});
  }
}

TEST_P(Integers, AUniformZeroPointNeedNotBeTheMiddleCode) {
  for (const int zero_point : {0, 7, 15}) {
    Weight weight = random_weight({});
    weight.codes.runs[0].zero_point = zero_point;
    expect_matches(weight, {1, 9});
  }
}

TEST_P(Integers, InputsNeedNotFillTheLastGroup) {
  for (const int group_size : {64, 128}) {
    expect_matches(random_weight({10944, 128, 4, group_size, false}), {1, 33});
  }
}

TEST_P(Integers, NarrowOutputsWriteNothingBeyondThem) {
  for (const int channels : {1, 48, 96}) expect_matches(random_weight({5120, channels}), {1, 7});
}

TEST_P(Integers, StridedRowsGiveTheSameBits) {
  const CpuLayer layer = pack(random_weight({512, 64}));
  const Tensor wide = random_normal(DType::kF16, {7, 576});
  Tensor copy = Tensor::zeros(DType::kF16, {7, 512});
  for (int64_t i = 0; i < copy.size(); ++i) {
    copy.mutable_data<uint16_t>()[i] = wide.data<uint16_t>()[i / 512 * 576 + i % 512];
  }
  EXPECT_TRUE(layer(wide) == layer(copy));
}

TEST_P(Integers, ALargeMeanDoesNotSpoilTheZeroPoints) {
  for (const int bits : {4, 8}) {
    const Weight weight = random_weight({2048, 64, bits, 128, false});
    Tensor x = random_normal(DType::kF32, {5, 2048});
    for (int64_t i = 0; i < x.size(); ++i) x.mutable_data<float>()[i] += 1000;
    const Tensor expected = reference_multiply(weight, x, own_threads());
    EXPECT_LE(relative_error(pack(weight)(x), expected), 1e-5);
  }
}

TEST_P(Integers, BfloatKeepsItsRange) {
  Weight weight = random_weight({128, 1});
  weight.codes.words.mutable_data<uint32_t>()[0] = 9;
  weight.scale.values = filled(DType::kF16, {1, 1}, 0.5F);
  for (const float entry : {131072.0F, 0x1p127F, 0x1p-125F, 0x1p-130F}) {
    Tensor x = Tensor::zeros(DType::kBF16, {1, 128});
    store_float(DType::kBF16, x.mutable_data(), 0, entry);
    EXPECT_EQ(pack(weight)(x).float_at(0), entry / 2);
  }
}

TEST_P(Integers, ExtremeRowsMeetExtremeScales) {
  for (const int bits : {4, 8}) {
    for (const float size : {0x1p122F, 0x1p60F, 0x1p-60F, 0x1p-118F}) {
      Weight weight = random_weight({256, 64, bits, 128, false, false, DType::kF32});
      for (int64_t i = 0; i < weight.scale.values.size(); ++i) {
        weight.scale.values.mutable_data<float>()[i] /= std::sqrt(size);
      }
      Tensor x = random_normal(DType::kBF16, {6, 256});
      for (int64_t i = 0; i < x.size(); ++i) {
        store_float(DType::kBF16, x.mutable_data(), i, x.float_at(i) * size);
      }
      const Tensor expected = reference_multiply(weight, x, own_threads());
      for (const int64_t rows : {1, 6}) {
        EXPECT_LE(relative_error(pack(weight)(rows_of(x, 0, rows)), rows_of(expected, 0, rows)),
                  tolerance(DType::kBF16));
      }
    }
  }
}

// Gives every channel a weight of zero for this input.
void silence_input(Weight& weight, int64_t column) {
  const CodeRun& run = weight.codes.runs.front();
  const int64_t group = weight.group_of.integer_at(column);
  for (int64_t n = 0; n < weight.out_features; ++n) {
    const int64_t zero_point = weight.zero_points
                                   ? weight.zero_points.integer_at(n * weight.groups + group)
                                   : run.zero_point;
    uint32_t* words = weight.codes.words.mutable_data<uint32_t>() + n * weight.codes.words.dim(1);
    for (int bit = 0; bit < run.bits; ++bit) {
      const int64_t place = column * run.bits + bit;
      words[place / 32] &= ~(1U << place % 32);
      words[place / 32] |= static_cast<uint32_t>(zero_point >> bit & 1) << place % 32;
    }
  }
}

// The output depends on the small entries alone, so any rounding of them would show. Rows whose
// entries are all multiples of 2^-9 fit the limbs beside an outlier, and others do not.
void expect_outliers_vanish(Weight weight, cpu::Isa isa, const LayerOptions& options = {}) {
  const int64_t columns = weight.in_features;
  const int64_t outliers[] = {7, 8, columns - 3};
  for (const int64_t column : outliers) silence_input(weight, column);
  const CpuLayer layer(weight, isa, options);
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    for (const bool fits_limbs : {false, true}) {
      Tensor x = random_normal(dtype, {19, columns});
      for (int64_t i = 0; i < x.size(); ++i) {
        const float small = fits_limbs ? std::round(x.float_at(i)) / 512 : x.float_at(i) / 1000;
        const bool is_outlier = std::ranges::count(outliers, i % columns) > 0;
        store_float(dtype, x.mutable_data(), i, is_outlier ? 10001 : small);
      }
      const Tensor expected = reference_multiply(weight, x, own_threads());
      for (const int64_t rows : {1, 2, 3, 4, 5, 19}) {
        ASSERT_LE(relative_error(layer(rows_of(x, 0, rows)), rows_of(expected, 0, rows)),
                  tolerance(dtype))
            << name_of(dtype) << ", " << layer.lowered().matrix.format.describe() << ", "
            << layer.backend().explain(rows, dtype, 0);
      }
    }
  }
}

TEST_P(Integers, AnOutlierDoesNotDrownItsNeighbours) {
  for (int bits = 1; bits <= 8; ++bits) {
    for (const int group_size : {16, 128}) {
      expect_outliers_vanish(random_weight({288, 70, bits, group_size, false}), GetParam());
    }
    for (const int zero_point : {0, 1 << (bits - 1), (1 << bits) - 1}) {
      Weight weight = random_weight({128, 16, bits});
      weight.codes.runs[0].zero_point = zero_point;
      expect_outliers_vanish(weight, GetParam());
    }
  }
}

TEST_P(Integers, NorDoesItInPermutedRaggedOrInvariantLayers) {
  Weight weight = random_weight({288, 70, 4, 32, false, true});
  expect_outliers_vanish(weight, GetParam());
  expect_outliers_vanish(weight, GetParam(), {.batch_invariant = true});
  weight = random_weight({288, 70, 4, 5, false, true});
  weight.thinned = true;
  ASSERT_TRUE(pack(weight).lowered().matrix.format.is_ragged());
  expect_outliers_vanish(weight, GetParam());
}

// Channel n picks out entry n, whatever its size beside the others.
TEST_P(Integers, EveryEntryOfARowSurvivesExactly) {
  Weight weight = random_weight({256, 256});
  weight.scale = {};
  auto* words = weight.codes.words.mutable_data<uint32_t>();
  std::fill_n(words, weight.codes.words.size(), 0x88888888);
  for (int n = 0; n < 256; ++n) words[n * 32 + n / 8] += 1U << n % 8 * 4;
  const CpuLayer layer = pack(weight);
  std::mt19937 random(2);
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    for (int spread = 1; spread < 200; ++spread) {
      Tensor x = random_normal(dtype, {1 + spread % 5, 256}, spread);
      for (int64_t i = 0; i < x.size(); ++i) {
        // Entries just short of a power of two have the most bits, and round up the furthest.
        const float entry = i % 128 == 0 ? 3.999F - 0.001F * (spread % 40) : x.float_at(i);
        const int exponent = i % 128 == 0 ? 0 : -static_cast<int>(random() % (1 + spread / 8));
        store_float(dtype, x.mutable_data(), i, std::ldexp(entry, exponent));
      }
      ASSERT_EQ(relative_error(layer(x), x), 0) << name_of(dtype) << ", spread " << spread;
    }
  }
}

// Weights of zero, but that each channel picks out one entry of a row: n · stride for channel n.
Weight picking_weight(const IntegerWeightSpec& spec, int64_t stride) {
  Weight weight = random_weight(spec);
  auto* words = weight.codes.words.mutable_data<uint32_t>();
  std::fill_n(words, weight.codes.words.size(), 0);
  for (int64_t n = 0; n < spec.out_features; ++n, words += weight.codes.row_words()) {
    for (int64_t k = 0; k < spec.in_features; ++k) {
      const int64_t top = (k + 1) * spec.bits - 1;
      words[top / 32] |= 1U << top % 32;
    }
    const int64_t lowest = n * stride * spec.bits;
    words[lowest / 32] |= 1U << lowest % 32;
  }
  return weight;
}

// One row's lowest limb is left out where it is zero, unless that is seldom so.
TEST_P(Integers, TheSmallestEntriesOfOneRowCountWhetherFewOrMany) {
  constexpr int64_t kColumns = 2432;
  constexpr int64_t kStride = 25;
  for (int bits = 2; bits <= 6; ++bits) {
    for (const int group_size : {16, 32, 64, 128}) {
      const Weight weight =
          picking_weight({kColumns, kColumns / kStride, bits, group_size}, kStride);
      const CpuLayer layer = pack(weight);
      for (const int64_t period : {kStride, int64_t{5}}) {
        Tensor x = filled(DType::kBF16, {1, kColumns}, 1.5F);
        for (int64_t i = 0; i < kColumns; i += period) {
          store_float(x.dtype(), x.mutable_data(), i, static_cast<float>(i % 199 - 99) * 0x1p-20F);
        }
        store_float(x.dtype(), x.mutable_data(), 641, 1e-20F);  // which no limb of its span holds
        EXPECT_LE(relative_error(layer(x), reference_multiply(weight, x, own_threads())),
                  tolerance(x.dtype()))
            << bits << " bits in groups of " << group_size << ", every " << period;
      }
    }
  }
}

TEST_P(Integers, TheLargestCodesMeetTheLargestLimbs) {
  for (int bits = 2; bits <= 8; ++bits) {
    Weight weight = random_weight({256, 16, bits, 128});
    std::fill_n(weight.codes.words.mutable_data<uint32_t>(), weight.codes.words.size(), ~0U);
    for (const float entry : {-1.96875F, 1.96875F, 1 + 0x1p-7F}) {
      const Tensor x = filled(DType::kBF16, {1, 256}, entry);
      EXPECT_LE(relative_error(pack(weight)(x), reference_multiply(weight, x, own_threads())),
                tolerance(DType::kBF16));
    }
  }
}

TEST_P(Integers, NanAndInfinityStayInTheirRow) {
  const Weight weight = random_weight({200, 70, 4, 64, false, true});
  using Limits = std::numeric_limits<float>;
  for (const Activations activations : {Activations::kExact, Activations::kInt8}) {
    const CpuLayer layer = pack(weight, {activations});
    for (const float bad : {Limits::quiet_NaN(), Limits::infinity()}) {
      for (const int64_t rows : {1, 3, 14}) {
        Tensor x = random_normal(DType::kBF16, {rows, 200});
        const Tensor clean = layer(x);
        store_float(DType::kBF16, x.mutable_data(), rows / 2 * 200 + 199, bad);
        const Tensor y = layer(x);
        for (int64_t i = 0; i < y.size(); ++i) {
          ASSERT_TRUE(i / 70 == rows / 2 ? !std::isfinite(y.float_at(i))
                                         : y.float_at(i) == clean.float_at(i));
        }
      }
    }
  }
}

double relative_l2_error(const Tensor& actual, const Tensor& expected) {
  double error = 0;
  double norm = 0;
  for (int64_t i = 0; i < actual.size(); ++i) {
    error += std::pow(actual.float_at(i) - expected.float_at(i), 2);
    norm += std::pow(expected.float_at(i), 2);
  }
  return std::sqrt(error / norm);
}

TEST_P(Integers, Int8ActivationsErrByUnderTwoPercent) {
  for (int bits = 1; bits <= 8; ++bits) {
    for (const int group_size : {16, 32, 128, 416}) {
      const Weight weight = random_weight({416, 130, bits, group_size, bits % 2 == 0});
      const CpuLayer layer = pack(weight, {Activations::kInt8});
      const Tensor x = random_normal(DType::kF32, {37, 416});
      const Tensor expected = reference_multiply(weight, x, own_threads());
      for (const int64_t rows : {1, 2, 3, 4, 5, 8, 19, 37}) {
        const double error = relative_l2_error(layer(rows_of(x, 0, rows)), expected);
        EXPECT_LT(error, 0.02) << layer.backend().explain(rows, DType::kF32, 0);
        EXPECT_GT(error, 0.001) << "the rows were not rounded";
      }
    }
  }
}

// The largest codes meet the largest entries, which would saturate 16-bit sums that are too long.
TEST_P(Integers, Int8ActivationsDoNotSaturate) {
  for (int bits = 1; bits <= 8; ++bits) {
    Weight weight = random_weight({128, 16, bits});
    std::fill_n(weight.codes.words.mutable_data<uint32_t>(), weight.codes.words.size(), ~0U);
    weight.codes.runs[0].zero_point = 0;
    for (const int64_t rows : {1, 9}) {
      const Tensor x = filled(DType::kF32, {rows, 128}, -3);
      EXPECT_LE(relative_error(pack(weight, {Activations::kInt8})(x),
                               reference_multiply(weight, x, own_threads())),
                1e-6);
    }
  }
}

TEST_P(Integers, AZeroRowGivesTheBias) {
  const Weight weight = random_weight({.symmetric = false, .bias = true});
  for (const Activations activations : {Activations::kExact, Activations::kInt8}) {
    const Tensor y = pack(weight, {activations})(Tensor::zeros(DType::kF16, {1, 256}));
    EXPECT_EQ(relative_error(y, weight.bias), 0);
  }
}

}  // namespace
}  // namespace bitkiln::testing
