// Stages foreign matrices on the host, and compares every byte with the usual packing.

#include "gptqmodel/foreign.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "cuda/linear/launch_sequence.hpp"
#include "support/random_weight.hpp"
#include "support/vectors.hpp"

namespace bitkiln::cuda {
namespace {

struct Staged {
  ForeignStage stage;
  std::vector<std::byte> memory;
  Call call;

  explicit Staged(const ForeignProduct& product)
      : stage(product), memory(stage.bytes(), std::byte{0xA5}) {
    stage.fill(product, memory.data(), {}, false, call);
  }
};

// `product` has its tensors. Its format and sizes come from `weight`.
void expect_staged_as_packed(const Weight& weight, ForeignProduct product) {
  const Lowered lowered = lower(weight, kBlockSlots, one_thread());
  const PackedMatrix usual(lowered.matrix.format);
  std::vector<std::byte> packed(usual.bytes());
  usual.pack(lowered.matrix, packed.data(), one_thread());
  RecordFormat& record = product.format.record;
  record = usual.records().front();
  record.tables_apart = true;
  product.matrix.columns = static_cast<int>(weight.codes.columns());
  product.matrix.channels = static_cast<int>(weight.codes.channels);

  const Staged staged(product);
  const std::byte* tails = staged.call.packed + staged.stage.blueprint().matrix_offset;
  const int table_bytes = record.table_bytes(record.scale_bits() + record.zero_bits());
  for (int i = 0; i < usual.strips() * usual.blocks(0); ++i) {
    const std::byte* expected = &packed[i * record.bytes()];
    ASSERT_EQ(std::memcmp(staged.call.codes + i * record.pitch(), expected, record.code_bytes()), 0)
        << "the codes of record " << i << " of " << lowered.matrix.format.describe();
    ASSERT_EQ(
        std::memcmp(tails + i * record.tail_bytes(), expected + record.code_bytes(), table_bytes),
        0)
        << "the tables of record " << i << " of " << lowered.matrix.format.describe();
  }
  for (int n = 0; record.scales != ScaleKind::kNone && n < product.matrix.channels; ++n) {
    ASSERT_EQ(load_float(DType::kF32, tails + staged.stage.matrix().normalizers_offset(), n),
              -std::fabs(load_float(DType::kF32, &packed[usual.normalizers_offset()], n)));
  }
}

// A Weight has a row for each channel in all its tensors.
void expect_random_staged(const testing::IntegerWeightSpec& spec) {
  const Weight weight = testing::random_weight(spec);
  std::vector<uint32_t> zero_points(weight.zero_points.size());
  for (int64_t i = 0; i < weight.zero_points.size(); ++i) {
    put_field(zero_points.data(), spec.bits, i, weight.zero_points.data<uint8_t>()[i]);
  }
  const Real type = spec.scale_dtype == DType::kF16 ? Real::kF16 : Real::kBF16;
  ForeignProduct product;
  product.format.order = CodeOrder::kAlongColumns;
  product.matrix = {.words = weight.codes.words.data<u32>(),
                    .group_size = static_cast<int>(spec.group_size),
                    .word_stride = 1,
                    .channel_stride = weight.codes.row_words(),
                    .scales = {weight.scale.values.data(), 1, weight.groups, type},
                    .zeros = {zero_points.data(), 1, weight.groups}};
  expect_staged_as_packed(weight, product);
}

TEST(Foreign, IntegersAreStagedAsTheyArePacked) {
  for (const int bits : {4, 8}) {
    for (const int group_size : {16, 32, 64, 128, 256}) {
      expect_random_staged({512, 48, bits, group_size, true});
      expect_random_staged({512, 37, bits, group_size, false, false, DType::kBF16});
    }
    expect_random_staged({160, 24, bits, 32, false});
  }
}

TEST(Foreign, TrellisesAreStagedAsTheyArePacked) {
  for (const std::string& name : testing::vectors_in("exl3")) {
    const testing::LayerVector vector = testing::load_layer_vector(name);
    ForeignProduct product;
    product.format.order = CodeOrder::kTrellis;
    product.matrix.words = vector.tensors.at("trellis").data<u32>();
    expect_staged_as_packed(vector.weight, product);
  }
}

TEST(Foreign, VectorsAreWidenedIntoTheirSideTables) {
  constexpr int kColumns = 192;
  constexpr int kChannels = 64;
  const std::vector<u32> words(256 * kChannels / 8);
  const Tensor values = testing::random_normal(DType::kBF16, {kColumns});
  std::vector<int> sources(kColumns);
  std::iota(sources.rbegin(), sources.rend(), 0);
  const ForeignTable plain{.data = values.data(), .type = Real::kBF16};
  const ForeignTable shuffled{values.data(), 0, 1, Real::kBF16, ChannelOrder::kOf32};
  const Staged staged({.format = {},
                       .matrix = {words.data(), kColumns, kChannels, kColumns, 0, 0, {}, {}},
                       .sources = sources.data(),
                       .channel_factors = plain,
                       .channel_gain = 16,
                       .bias = shuffled,
                       .input_scales = plain,
                       .output_scales = plain});
  const Blueprint& blueprint = staged.stage.blueprint();
  const std::byte* packed = staged.call.packed;
  EXPECT_FALSE(staged.call.weights_settled);
  EXPECT_EQ(static_cast<const void*>(staged.call.codes), words.data());
  for (int slot = 0; slot < 256; ++slot) {
    ASSERT_EQ(blueprint.source_of_slot.in(packed)[slot], std::max(kColumns - 1 - slot, -1));
    if (slot >= kColumns) continue;
    ASSERT_EQ(blueprint.input_scales.in(packed)[slot], values.float_at(slot));
  }
  for (int n = 0; n < kChannels; ++n) {
    ASSERT_EQ(blueprint.channel_factors.in(packed)[n], 16 * values.float_at(n));
    ASSERT_EQ(blueprint.output_scales.in(packed)[n], values.float_at(n));
    const int channel = n / 32 * 32 + n % 32 / 8 * 2 + n % 8 / 2 * 8 + n % 2;
    ASSERT_EQ(static_cast<const float*>(staged.call.bias)[channel], values.float_at(n));
  }
}

TEST(Foreign, TheLargestTablesAndTheTransformsHavePlans) {
  constexpr uint16_t kEntry = 0;
  ForeignProduct offsets;
  offsets.format.record = {
      .bits = 8, .unit = 16, .scales = ScaleKind::kF16, .has_offsets = true, .tables_apart = true};
  ForeignProduct rotated;
  rotated.format.record.element = Element::kTrellisMcg;
  rotated.input_scales = rotated.output_scales = {&kEntry};
  for (ForeignProduct product : {offsets, rotated}) {
    product.matrix.columns = product.matrix.channels = 1024;
    const ForeignStage stage(product);
    for (const char* arch : {"sm_86", "sm_90a"}) {
      const LaunchSequence sequence(stage.blueprint(), stage.matrix(),
                                    problem_of(stage.blueprint(), stage.matrix(), Real::kF16,
                                               usual_devices(arch).front(), false));
      const std::string steps = sequence.explain({.rows = 1, .x_stride = 1024});
      for (const char* step : {"before it: transform", "after it: transform"}) {
        EXPECT_EQ(steps.find(step) != std::string::npos, product.input_scales.data != nullptr)
            << steps;
      }
    }
  }
}

TEST(Foreign, ALargeOffsetLowersTheNormalizer) {
  const std::vector<u32> words(256);
  const std::vector<uint16_t> scale(16, float_to_half(0.25F));
  std::vector<uint16_t> offset(16, float_to_half(-3));
  offset[9] = float_to_half(-1024);
  ForeignProduct product;
  product.format.record.scales = ScaleKind::kF16;
  product.format.record.has_offsets = true;
  product.matrix = {words.data(), 128, 16, 128, 0, 0, {scale.data()}, {offset.data()}};
  const Staged staged(product);
  const RecordFormat& record = product.format.record;
  const std::byte* offsets = staged.call.packed + record.zeros_offset() - record.code_bytes();
  for (int n = 0; n < 16; ++n) {
    EXPECT_EQ(load_float(DType::kF16, offsets, record.table_index(n, 0)), half_to_float(offset[n]));
    EXPECT_EQ(load_float(DType::kF32, staged.call.packed + record.tail_bytes(), n),
              n == 9 ? -0.125F : -2);
  }
}

}  // namespace
}  // namespace bitkiln::cuda
