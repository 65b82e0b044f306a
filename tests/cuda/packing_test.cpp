#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "base/error.hpp"
#include "cuda/gpu_layer.hpp"
#include "cuda/linear/packing.hpp"
#include "support/random_weight.hpp"
#include "support/thinned_weights.hpp"
#include "support/vectors.hpp"

namespace bitkiln::testing {
namespace {

void expect_round_trip(Weight weight) {
  const GpuPacking packing(weight);
  const std::byte* bytes = packing.bytes.data();
  const Matrix matrix =
      packing.backend->unpack(bytes + packing.blueprint.matrix_offset, own_threads());
  weight.bias = {};
  EXPECT_TRUE(raise(packing.blueprint, bytes, matrix, own_threads()) == weight)
      << packing.blueprint.key();
}

void expect_refused(const Weight& weight, const char* message) {
  EXPECT_THAT([&] { return GpuPacking(weight).bytes.size(); },
              ::testing::ThrowsMessage<FormatError>(::testing::HasSubstr(message)));
}

TEST(GpuPacking, EveryGoldenLayerUnpacksExactly) {
  for (const std::string& name : layer_vectors()) expect_round_trip(load_layer_vector(name).weight);
}

TEST(GpuPacking, EveryWidthAndGroupUnpacksExactly) {
  for (int bits = 1; bits <= 8; ++bits) {
    for (const int group_size : {7, 16, 32, 64, 128, 1000}) {
      expect_round_trip(random_weight({333, 70, bits, group_size, bits % 2 == 0, bits % 3 == 0}));
    }
  }
}

TEST(GpuPacking, RaggedLayersUnpackExactly) {
  for (const Weight& weight : thinned_weights()) {
    const Matrix matrix =
        lower(weight, cuda::kSlotMultiple, own_threads(), cuda::kRaggedGrain).matrix;
    ASSERT_TRUE(matrix.format.is_ragged());
    const GpuPacking packing(weight);
    const std::byte* bytes = packing.bytes.data() + packing.blueprint.matrix_offset;
    EXPECT_TRUE(packing.backend->unpack(bytes, own_threads()) == matrix);
  }
}

TEST(GpuPacking, RefusesExactlyTheNanCodesThatItWouldMisread) {
  for (const Element element : {Element::kE4M3, Element::kE4M3Fnuz, Element::kE5M2Fnuz}) {
    Weight weight = random_weight_of(element, {200, 20, 8});
    for (int code = 0; code < 256; ++code) {
      weight.codes.words.mutable_data<uint8_t>()[17 * 200 + 199] = code;
      if (std::isnan(minifloat_to_float(minifloat_type(element), code))) {
        expect_refused(weight, "weights of output 17");
      } else {
        expect_round_trip(weight);
      }
    }
  }
}

TEST(GpuPacking, RefusesANanAmongByteScales) {
  Weight weight = random_weight_of(Element::kE2M1, {128, 16, 4, 32});
  for (const DType dtype : {DType::kE4M3, DType::kE8M0}) {
    weight.scale.values = random_bytes(dtype, {16, 4}, 0, 0x7E);
    weight.scale.values.mutable_data<uint8_t>()[5 * 4 + 3] = 0xFF;
    expect_refused(weight, "scales of output 5");
  }
}

TEST(GpuPacking, AsksForTheClampExactlyIfAWeightLeavesInt8) {
  const auto clamps = [](uint32_t code, float scale) {
    Weight weight = random_weight({256, 20});
    weight.rounding = Rounding::kInt8;
    std::fill_n(weight.codes.words.mutable_data<uint32_t>(), 20 * 32, 0x88888888);
    weight.codes.words.mutable_data<uint32_t>()[18 * 32 + 29] = 0x88888808 | code << 4;
    store_float(DType::kF16, weight.scale.values.mutable_data(), 18 * 2 + 1, scale);
    const GpuPacking packing(weight);
    const cuda::PackedMatrix matrix(packing.blueprint.matrix);
    return load_float(
               DType::kF32,
               packing.bytes.data() + packing.blueprint.matrix_offset + matrix.normalizers_offset(),
               0) < 0;
  };
  EXPECT_FALSE(clamps(8, 60000));
  EXPECT_FALSE(clamps(9, 127.4375F));
  EXPECT_TRUE(clamps(9, 127.5F));
  EXPECT_FALSE(clamps(7, 128.5F));
  EXPECT_TRUE(clamps(7, 128.625F));
  EXPECT_FALSE(clamps(0, 16));
  EXPECT_TRUE(clamps(0, -16));
}

TEST(GpuPacking, TakesLittleMoreThanTheCheckpoint) {
  constexpr int64_t kIn = 4096;
  constexpr int64_t kOut = 256;
  for (const int bits : {2, 3, 4, 8}) {
    for (const int group_size : {32, 128}) {
      const int64_t checkpoint = kOut * (kIn * bits + kIn / group_size * (16 + bits)) / 8;
      EXPECT_LE(GpuPacking(random_weight({kIn, kOut, bits, group_size, false})).bytes.size(),
                checkpoint * 105 / 100)
          << bits << " bits, groups of " << group_size;
    }
  }
}

TEST(GpuPacking, BinaryAndTernaryCodesTakeTheirOwnWidth) {
  const Weight binary = random_weight_of(Element::kBinary, {4096, 256, 2, 128});
  const Weight ternary = random_weight_of(Element::kTernary, {4096, 256, 2, 256});
  EXPECT_LE(GpuPacking(binary).bytes.size(), 256 * 32 * 18 * 105 / 100);   // Q1_0's blocks
  EXPECT_LE(GpuPacking(ternary).bytes.size(), 256 * 16 * 54 * 105 / 100);  // TQ1_0's
  expect_round_trip(binary);
  expect_round_trip(ternary);
}

}  // namespace
}  // namespace bitkiln::testing
