#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "cpu/cpu_layer.hpp"
#include "support/random_weight.hpp"
#include "weight/reference.hpp"

namespace bitkiln::testing {
namespace {

constexpr Element kByteFloats[] = {Element::kE4M3, Element::kE5M2, Element::kE4M3Fnuz,
                                   Element::kE5M2Fnuz};

// Two codes of each byte are `code`.
Weight uniform_fp4(int64_t columns, int64_t channels, uint8_t code) {
  Weight weight = random_weight_of(Element::kE2M1, {columns, channels, 4, 16});
  std::fill_n(weight.codes.words.mutable_data<uint8_t>(), columns * channels / 2, code * 0x11);
  weight.scale.values = random_bytes(DType::kE4M3, {channels, weight.groups}, 0x7E, 0x7E);
  return weight;
}

BITKILN_ON_EACH_ISA(Formats);

TEST_P(Formats, MinifloatsMatch) {
  for (const int group_size : {16, 32, 128, 300}) {
    for (const Element element : kByteFloats) {
      expect_matches(random_weight_of(element, {300, 70, 8, group_size}), {1, 2, 5, 13});
    }
    expect_matches(random_weight_of(Element::kE2M1, {300, 70, 4, group_size}), {1, 2, 3, 4, 5, 13});
  }
}

// These sizes end in spans of every length, and one row takes several calls of its kernel.
TEST_P(Formats, BinaryAndTernaryCodesMatch) {
  for (const Element element : {Element::kBinary, Element::kTernary}) {
    for (const auto& [columns, group_size] :
         {std::pair{1280, 256}, {150, 16}, {320, 64}, {90, 32}}) {
      const Weight weight = random_weight_of(element, {columns, 70, 2, group_size});
      expect_matches(weight, {1, 2, 5, 40});
      EXPECT_TRUE(pack(weight).unpack() == pack(weight).lowered().matrix);

      Weight plain = weight;
      plain.codes.element = Element::kInteger;
      const Tensor x = random_normal(DType::kBF16, {3, columns});
      for (const Tensor& rows : {x, rows_of(x, 0, 1)}) {
        EXPECT_TRUE(pack(weight, {Activations::kInt8})(rows) ==
                    pack(plain, {Activations::kInt8})(rows));
      }
    }
  }
}

TEST_P(Formats, BinaryAndTernaryCodesTakeTheirOwnWidth) {
  const Weight binary = random_weight_of(Element::kBinary, {4096, 256, 2, 128});
  const Weight ternary = random_weight_of(Element::kTernary, {4096, 256, 2, 256});
  EXPECT_LE(pack(binary).packed().bytes(), 256 * 32 * 18 * 105 / 100);   // Q1_0's blocks
  EXPECT_LE(pack(ternary).packed().bytes(), 256 * 16 * 54 * 108 / 100);  // TQ1_0's
}

// Channel n has the code n in its first column, which alone meets an entry that is not zero.
TEST_P(Formats, EveryByteFloatCodeIsExact) {
  for (const Element element : kByteFloats) {
    Weight weight = random_weight_of(element, {32, 256, 8});
    weight.scale = {};
    for (uint32_t n = 0; n < 256; ++n) weight.codes.words.mutable_data<uint32_t>()[n * 8] = n;
    for (const int64_t rows : {1, 6}) {
      Tensor x = Tensor::zeros(DType::kBF16, {rows, 32});
      store_float(DType::kBF16, x.mutable_data(), 0, 1);
      const Tensor y = pack(weight)(x);
      for (int n = 0; n < 256; ++n) {
        EXPECT_THAT(y.float_at(n),
                    ::testing::NanSensitiveFloatEq(minifloat_to_float(minifloat_type(element), n)))
            << name_of(element) << " code " << n;
      }
    }
  }
}

TEST_P(Formats, EveryByteScaleIsExact) {
  for (const DType dtype : {DType::kE4M3, DType::kE8M0}) {
    Weight weight = uniform_fp4(32, 256, 2);
    weight.scale.values = Tensor::zeros(dtype, {256, 2});
    for (int i = 0; i < 512; ++i) weight.scale.values.mutable_data<uint8_t>()[i] = i / 2;
    Tensor x = Tensor::zeros(DType::kF32, {1, 32});
    x.mutable_data<float>()[17] = 1;
    const Tensor y = pack(weight)(x);
    for (int n = 0; n < 256; ++n) {
      EXPECT_THAT(y.float_at(n), ::testing::NanSensitiveFloatEq(minifloat_to_float(dtype, n)))
          << name_of(dtype) << " code " << n;
    }
  }
}

TEST_P(Formats, ASumMayExceedHalfBeforeItsLastScale) {
  Weight weight = uniform_fp4(256, 16, 7);
  weight.outer_scale = {filled(DType::kF32, {1, 1}, 0x1p-12F), 16};
  EXPECT_TRUE(pack(weight)(filled(DType::kF16, {1, 256}, 1)) == filled(DType::kF16, {1, 16}, 168));
}

TEST_P(Formats, TinyAndLargeScalesShareALayer) {
  Weight weight = uniform_fp4(64, 2, 2);
  std::fill_n(weight.codes.words.mutable_data<uint8_t>(), 32, 0x66);
  std::fill_n(weight.scale.values.mutable_data<uint8_t>(), 4, 1);
  const Tensor y = pack(weight)(filled(DType::kBF16, {1, 64}, 1));
  EXPECT_EQ(y.float_at(0), 0.5F);
  EXPECT_EQ(y.float_at(1), 28672.0F);
}

TEST_P(Formats, EveryTrellisMatches) {
  for (const Element codebook :
       {Element::kTrellis3Inst, Element::kTrellisMcg, Element::kTrellisMul1}) {
    for (int bits = 1; bits <= 8; ++bits) {
      expect_matches(random_weight_of(codebook, {256, 80, bits, 256}), {1, 13});
    }
  }
  for (int bits = 1; bits <= 3; ++bits) {
    expect_matches(random_weight_of(Element::kTrellisMul1Half, {384, 80, bits, 384}), {1, 13});
  }
}

TEST_P(Formats, ARowOfTrellisCodesHasTheSameBitsAlone) {
  const CpuLayer layer = pack(random_weight_of(Element::kTrellisMcg, {256, 80, 3, 256}));
  const Tensor x = random_normal(DType::kF32, {7, 256});
  EXPECT_TRUE(layer(rows_of(x, 3, 1)) == rows_of(layer(x), 3, 1));
}

// Products of bytes are summed in 16 bits on some sets, and these are the largest there can be.
TEST_P(Formats, TheLargestFp4CodesMeetTheLargestLimbs) {
  for (const uint8_t code : {7, 15}) {
    Weight weight = random_weight_of(Element::kE2M1, {256, 16, 4, 128});
    std::fill_n(weight.codes.words.mutable_data<uint8_t>(), 256 * 16 / 2, code * 0x11);
    for (const float entry : {-1.96875F, 1.96875F, 1 + 0x1p-7F}) {
      const Tensor x = filled(DType::kBF16, {1, 256}, entry);
      EXPECT_LE(relative_error(pack(weight)(x), reference_multiply(weight, x, own_threads())),
                tolerance(DType::kBF16));
    }
  }
}

TEST_P(Formats, RoundedCodesMatch) {
  for (const int bits : {3, 4, 8}) {
    for (const int group_size : {16, 32, 128, 256}) {
      for (const bool rounds_rows : {true, false}) {
        Weight weight = random_weight({256, 70, bits, group_size, group_size != 16});
        weight.final_scale.values = random_normal(DType::kF32, {70, 1});
        weight.scale.values = random_normal(DType::kF16, {70, weight.groups});
        for (int64_t i = 0; i < weight.scale.values.size(); ++i) {
          store_float(DType::kF16, weight.scale.values.mutable_data(), i,
                      std::ldexp(weight.scale.values.float_at(i), 7 - bits));
        }
        weight.rounding = Rounding::kInt8;
        weight.before.rounds_to_int8 = rounds_rows;
        expect_matches(weight, {1, 2, 4, 13});
      }
    }
  }
}

// Row k picks out each channel's weight k. Sixteenths make ties, and the largest scales saturate.
TEST_P(Formats, EveryRoundedWeightIsExact) {
  constexpr int64_t kChannels = 700;
  Weight weight = random_weight({128, kChannels, 4, 128, false});
  weight.rounding = Rounding::kInt8;
  weight.before.rounds_to_int8 = true;
  for (int n = 0; n < kChannels; ++n) {
    const float sixteenths = static_cast<float>(n - 350) / 16;
    store_float(DType::kF16, weight.scale.values.mutable_data(), n,
                n < 2 ? 60000 - 120000.0F * n : sixteenths);
  }
  Tensor x = Tensor::zeros(DType::kF32, {128, 128});
  for (int64_t k = 0; k < 128; ++k) x.mutable_data<float>()[k * 129] = 127;
  const Tensor expected = reference_multiply(weight, x, own_threads());
  for (const int64_t rows : {1, 2, 3, 128}) {
    EXPECT_EQ(relative_error(pack(weight)(rows_of(x, 0, rows)), rows_of(expected, 0, rows)), 0);
  }

  store_float(DType::kF16, weight.scale.values.mutable_data(), 5, std::nanf(""));
  for (const int64_t rows : {1, 9}) {
    const Tensor y = pack(weight)(rows_of(x, 0, rows));
    EXPECT_TRUE(std::isnan(y.float_at(5)));
    EXPECT_EQ(y.float_at(6), expected.float_at(6));
  }
}

TEST_P(Formats, RoundedRowsKeepZerosAndNans) {
  Weight weight = random_weight({});
  weight.before.rounds_to_int8 = true;
  Tensor x = Tensor::zeros(DType::kF32, {2, 256});
  x.mutable_data<float>()[300] = std::nanf("");
  const Tensor y = pack(weight)(x);
  EXPECT_EQ(y.float_at(0), 0);
  EXPECT_TRUE(std::isnan(y.float_at(64)));
}

TEST_P(Formats, HadamardTransformsMatch) {
  for (const Hadamard hadamard : {Hadamard{2}, Hadamard{16}, Hadamard{128}, Hadamard{1024},
                                  Hadamard{12, 12}, Hadamard{160, 20}, Hadamard{1792, 28}}) {
    const int64_t size = hadamard.block * (hadamard.block < 1000 ? 3 : 1);
    Weight before = random_weight({size, 70});
    before.in_features -= 1;
    before.before.scales = random_normal(DType::kF16, {size});
    before.before.hadamard = hadamard;
    expect_matches(before, {1, 7});

    Weight after = random_weight({64, size});
    after.out_features -= 1;
    after.bias = random_normal(DType::kBF16, {size - 1});
    after.after.scales = random_normal(DType::kF16, {size});
    expect_matches(after, {1, 7});
    after.after.hadamard = hadamard;
    expect_matches(after, {1, 7});
  }
}

TEST_P(Formats, PairRotationsMatch) {
  for (const int64_t group : {2, 6, 16, 64, 128, 384}) {
    Weight weight = random_weight({384, 70, 4, 128, false});
    weight.before.rotations = random_rotations(384, group, 3);
    expect_matches(weight, {1, 7, 40});
  }
}

TEST_P(Formats, Int8ActivationsNeedIntegerWeights) {
  EXPECT_THAT([] { pack(random_weight_of(Element::kE2M1, {}), {Activations::kInt8}); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("\"int8\" needs integer")));
}

}  // namespace
}  // namespace bitkiln::testing
