// Packs a weight, runs the kernels' decoder over every lane on the host, and compares.

#include <gmock/gmock.h>

#include <cstring>

#include "cuda/host_pairs.hpp"
#include "cuda/linear/backend.hpp"
#include "cuda/linear/packing.hpp"
#include "support/random_weight.hpp"
#include "support/vectors.hpp"
#include "weight/lowering/lowering.hpp"
#include "weight/reference.hpp"
#include "weight/weight_ops.hpp"

// After the arithmetic that it needs.
#include "cuda/kernels/codes/decode_bytes.cuh"
#include "cuda/kernels/codes/ragged.cuh"

namespace bitkiln::cuda {
namespace {

using testing::random_weight;

struct HostMemory {
  const std::byte* bytes;

  template <int kBytes>
  void load(u32* words, u32 address) const {
    EXPECT_EQ(address % kBytes, 0);
    std::memcpy(words, bytes + address, kBytes);
  }
};

template <RecordFormat kFormat>
LaneRecord<kFormat> read_lane(const std::byte* record, int lane) {
  using Lane = LaneRecord<kFormat>;
  Lane own{};
  for (int word = 0; word < kFormat.lane_words(); ++word) {
    std::memcpy(&own.codes[word], record + kFormat.word_offset(lane, word), 4);
    for (int back = 0; back < 2; ++back) {
      const int other = (lane + kLanes - 1 - back) % kLanes;
      std::memcpy(&own.earlier[back][word], record + kFormat.word_offset(other, word), 4);
    }
  }
  if constexpr (kFormat.has_last_byte())
    std::memcpy(&own.codes[kFormat.lane_words()], record + kFormat.last_byte_offset(lane), 1);
  if constexpr (kFormat.ragged()) {
    read_ragged_tables(HostMemory{record}, 0, lane, own);
    return own;
  }
  std::memcpy(own.scales, record + kFormat.scales_offset() + lane / 4 * Lane::kScaleBytes,
              Lane::kScaleBytes);
  std::memcpy(own.zeros, record + kFormat.zeros_offset() + lane / 4 * Lane::kZeroBytes,
              Lane::kZeroBytes);
  std::memcpy(own.block_factors, record + kFormat.factor_offset(lane / 4, false),
              kFormat.lane_factor_bytes());
  return own;
}

// A weight of 16 channels that fills 128 slots.
struct OneRecord {
  Lowered lowered;
  PackedMatrix packed;
  std::vector<std::byte> bytes;
  std::vector<float> expected;  // by slot; NaN for padding

  explicit OneRecord(const Weight& weight)
      : lowered(lower(weight, kBlockSlots, one_thread(), kRaggedGrain)),
        packed(lowered.matrix.format),
        bytes(packed.bytes()),
        expected(kStripChannels * kBlockSlots) {
    packed.pack(lowered.matrix, bytes.data(), one_thread());
    std::vector<float> by_column(kStripChannels * weight.in_features);
    decode_channels(weight, 0, kStripChannels, by_column.data());
    const int32_t* sources = lowered.blueprint.source_of_slot.in(lowered.side_tables.data());
    for (int i = 0; i < kStripChannels * kBlockSlots; ++i) {
      const int column = sources != nullptr ? sources[i % kBlockSlots] : i % kBlockSlots;
      expected[i] = column < 0 ? NAN : by_column[i / kBlockSlots * weight.in_features + column];
    }
  }
};

template <RecordFormat kFormat>
void expect_decodes_to_int8(const Weight& weight) {
  const OneRecord record(weight);
  std::vector<double> decoded(record.expected.size());
  using Decode = ByteDecoder<kFormat>;
  for (int lane = 0; lane < kLanes; ++lane) {
    const Decode decoder{{read_lane<kFormat>(record.bytes.data(), lane), {1, 1}, nullptr}};
    for (int index = 0; index < Decode::kPasses * Decode::kPassInstructions; ++index) {
      const auto [pass, instruction] = std::div(index, Decode::kPassInstructions);
      u32 operand[4];
      decoder.decode(pass, instruction, operand);
      for (int i = 0; i < 16; ++i) {
        const int row = i / 4 % 2;
        const int slot = 32 * Decode::quarter(pass, instruction) + i / 8 * 16 + i % 2 * 8 +
                         2 * (lane % 4) + i / 2 % 2;
        decoded[(lane / 4 + 8 * row) * kBlockSlots + slot] +=
            double{decoder.pass_scale(pass, row)} *
            static_cast<int8_t>(operand[i / 4] >> i % 4 * 8);
      }
    }
  }
  for (size_t i = 0; i < decoded.size(); ++i) {
    ASSERT_EQ(static_cast<float>(decoded[i]), record.expected[i])
        << record.lowered.matrix.format.describe() << ", entry " << i;
  }
}

template <RecordFormat kFormat, Real kType, Scaling kScaling>
void expect_decodes(const Weight& weight, float tolerance) {
  const auto [lowered, packed, bytes, expected] = OneRecord(weight);
  ASSERT_EQ(packed.records().front().bytes(), kFormat.bytes());
  using Decode = Decoder<kFormat, kType, kScaling>;
  for (int lane = 0; lane < kLanes; ++lane) {
    Decode decoder{read_lane<kFormat>(bytes.data(), lane),
                   {1, 1},
                   lowered.blueprint.unit_factors.in(lowered.side_tables.data())};
    for (int row = 0; row < 2 && Decode::kScalesWeights; ++row) {
      decoder.normalizers[row] =
          Decode::kNormalizerGain *
          load_float(DType::kF32, &bytes[packed.normalizers_offset()], lane / 4 + 8 * row);
    }
    if constexpr (Decode::kSharesRecentrings) {
      for (int unit = 0; unit < 4; ++unit)
        decoder.record.recentrings[unit] = decoder.recentring_of_lane(lane / 4 * 4 + unit);
    }
    for (int step = 0; step < kBlockSteps; ++step) {
      u32 operand[4];
      decoder.decode(step, operand);
      for (int i = 0; i < 8; ++i) {
        const int row = i / 2 % 2;
        float value =
            float_of_half<kType>(operand[i / 2], i % 2) * Decode::kGain / decoder.normalizers[row];
        if constexpr (Decode::kScalesSums) value *= decoder.scale(step / Decode::kUnitSteps, row);
        if constexpr (Decode::kOffsetsSums) {
          value += decoder.offset(step / Decode::kUnitSteps, row) *
                   float_of_half<kType>(Decode::kOnes, 0) * Decode::kGain;
        }
        const int slot = 16 * step + 8 * (i / 4) + 2 * (lane % 4) + i % 2;
        const float wanted = expected[(lane / 4 + 8 * row) * kBlockSlots + slot];
        if (std::isnan(wanted)) continue;
        ASSERT_NEAR(value, wanted, tolerance * std::fabs(wanted))
            << lowered.matrix.format.describe() << ", type " << static_cast<int>(kType)
            << ", scaling " << static_cast<int>(kScaling) << ", lane " << lane << ", slot " << slot;
      }
    }
  }
}

// Scaling sums is exact. Scaling weights rounds the scale and the product.
template <RecordFormat kFormat>
void expect_decodes(const Weight& weight) {
  const float rounded = weight.rounding == Rounding::kHalf ? 0x1p-11F : 0;
  expect_decodes<kFormat, Real::kF16, Scaling::kSums>(weight, rounded);
  expect_decodes<kFormat, Real::kBF16, Scaling::kSums>(
      weight, is_trellis(kFormat.element) ? 0x1p-8F : rounded);
  expect_decodes<kFormat, Real::kF16, Scaling::kWeights>(weight, 0x1p-10F);
  expect_decodes<kFormat, Real::kBF16, Scaling::kWeights>(weight, 0x1p-7F);
}

template <int kBits, int kUnit>
void expect_width_decodes() {
  constexpr RecordFormat kSymmetric{Element::kInteger, kBits, 64, 1 << (kBits - 1),
                                    ScaleKind::kF16};
  const Weight symmetric = random_weight({128, 16, kBits, 64});
  expect_decodes<kSymmetric>(symmetric);
  expect_decodes<kSymmetric, Real::kF16, Scaling::kFolded>(symmetric, 0x1p-10F);
  expect_decodes<kSymmetric, Real::kBF16, Scaling::kFolded>(symmetric, 0x1p-7F);
  expect_decodes_to_int8<kSymmetric>(symmetric);
  constexpr RecordFormat kShifted{Element::kInteger, kBits, kUnit, 0, ScaleKind::kF32, true};
  const Weight shifted = random_weight({128, 16, kBits, kUnit, false, false, DType::kF32});
  expect_decodes<kShifted>(shifted);
  expect_decodes_to_int8<kShifted>(shifted);
}

TEST(Decoder, IntegersOfEveryWidth) {
  expect_width_decodes<1, 16>();
  expect_width_decodes<2, 32>();
  expect_width_decodes<3, 64>();
  expect_width_decodes<4, 16>();
  expect_width_decodes<5, 32>();
  expect_width_decodes<6, 64>();
  expect_width_decodes<7, 16>();
  expect_width_decodes<8, 32>();
}

// Enough records that every byte of five digits occurs.
template <Element kElement>
void expect_condensed_codes_decode() {
  constexpr RecordFormat kFormat{kElement, 2, 64, 1, ScaleKind::kF16};
  const Weight all = testing::random_weight_of(kElement, {128, 512, 2, 64});
  for (int64_t first = 0; first < all.out_features; first += kStripChannels) {
    const Weight weight = shard(all, 0, first, first + kStripChannels, one_thread());
    expect_decodes<kFormat>(weight);
    expect_decodes<kFormat, Real::kF16, Scaling::kFolded>(weight, 0x1p-10F);
    expect_decodes<kFormat, Real::kBF16, Scaling::kFolded>(weight, 0x1p-7F);
    expect_decodes_to_int8<kFormat>(weight);
  }
}

TEST(Decoder, BinaryAndTernaryCodes) {
  expect_condensed_codes_decode<Element::kBinary>();
  expect_condensed_codes_decode<Element::kTernary>();
}

template <Element kElement, int kBits>
void expect_minifloats_decode() {
  const Weight weight =
      testing::random_weight_of(kElement, {128, 16, kBits, 32, true, false, DType::kBF16});
  constexpr RecordFormat kFormat{kElement, kBits, 32, 0, ScaleKind::kBF16};
  expect_decodes<kFormat, Real::kF16, Scaling::kSums>(weight, 0);
  expect_decodes<kFormat, Real::kBF16, Scaling::kSums>(weight, 0);
  expect_decodes<kFormat, Real::kBF16, Scaling::kWeights>(weight, 0x1p-8F);
}

TEST(Decoder, Minifloats) {
  expect_minifloats_decode<Element::kE4M3, 8>();
  expect_minifloats_decode<Element::kE5M2, 8>();
  expect_minifloats_decode<Element::kE4M3Fnuz, 8>();
  expect_minifloats_decode<Element::kE5M2Fnuz, 8>();
  expect_minifloats_decode<Element::kE2M1, 4>();
}

TEST(Decoder, ScalesOfOneByteOrLess) {
  Weight weight = testing::random_weight_of(Element::kE2M1, {128, 16, 4, 16});
  weight.scale.values = testing::random_bytes(DType::kE4M3, {16, 8}, 0, 0x7E);
  expect_decodes<RecordFormat{Element::kE2M1, 4, 16, 0, ScaleKind::kE4M3}>(weight);
  weight.scale.values = testing::random_bytes(DType::kE4M3, {16, 8}, 0x80, 0xFE);
  expect_decodes<RecordFormat{Element::kE2M1, 4, 16, 0, ScaleKind::kE4M3}>(weight);
  weight.scale.values = testing::random_bytes(DType::kE8M0, {16, 8}, 100, 110);
  expect_decodes<RecordFormat{Element::kE2M1, 4, 16, 0, ScaleKind::kE8M0}>(weight);

  []<int... kBits>(std::integer_sequence<int, kBits...>) {
    (expect_decodes<RecordFormat{Element::kInteger, kBits, 32, 1 << (kBits - 1),
                                 ScaleKind::kSquared}>(
         testing::random_mixed_weight({{128, kBits, 1 << (kBits - 1)}}, 16)),
     ...);
  }
  (std::integer_sequence<int, 2, 3, 4, 5, 6, 8>{});
}

template <RecordFormat kFormat>
void expect_ragged_decodes(Weight weight) {
  weight.thinned = true;
  expect_decodes<kFormat, Real::kF16, Scaling::kWeights>(weight, 0x1p-10F);
  expect_decodes<kFormat, Real::kBF16, Scaling::kWeights>(weight, 0x1p-7F);
}

TEST(Decoder, RaggedRecords) {
  constexpr auto kFormat = [](int bits, ScaleKind scales, bool has_zeros, int units) {
    const int zero_point = has_zeros ? 0 : 1 << (bits - 1);
    return RecordFormat{Element::kInteger, bits, 128, zero_point, scales, has_zeros, false, units};
  };
  expect_ragged_decodes<kFormat(4, ScaleKind::kF16, false, 3)>(random_weight({125, 16, 4, 51}));
  expect_ragged_decodes<kFormat(3, ScaleKind::kF16, true, 32)>(
      random_weight({96, 16, 3, 3, false, true}));
  expect_ragged_decodes<kFormat(8, ScaleKind::kF32, true, 64)>(
      random_weight({64, 16, 8, 1, false, true, DType::kF32}));

  Weight squared = random_weight({110, 16, 5, 11});
  squared.scale.values = testing::random_bytes(DType::kU8, {16, 10}, 0, 15);
  squared.scale.encoding = ScaleEncoding::kSquared;
  squared.outer_scale = {testing::random_normal(DType::kF16, {1, 10}), 16};
  squared.rounding = Rounding::kHalf;
  expect_ragged_decodes<kFormat(5, ScaleKind::kSquared, false, 10)>(squared);
}

// Zero points become offsets. The scales are powers of two, so that those are exact.
template <int kBits, Real kType>
void expect_offsets_decode() {
  constexpr RecordFormat kShifted{Element::kInteger, kBits, 32, 0, ScaleKind::kF16, true};
  constexpr RecordFormat kOffset{
      Element::kInteger, kBits, 32, 1 << (kBits - 1), ScaleKind::kF16, false, false, 0, true};
  Weight weight = random_weight({128, 16, kBits, 32, false});
  for (int i = 0; i < 64; ++i) {
    store_float(DType::kF16, weight.scale.values.mutable_data(), i, power_of_two(i % 5 - 9));
  }
  OneRecord record(weight);
  std::vector<std::byte> bytes(kOffset.bytes());
  std::copy_n(record.bytes.begin(), kShifted.zeros_offset(), bytes.begin());
  for (int i = 0; i < 64; ++i) {
    const auto shift = static_cast<float>(kOffset.zero_point - weight.zero_points.integer_at(i));
    store_float(DType::kF16, &bytes[kOffset.zeros_offset()], kOffset.table_index(i / 4, i % 4),
                shift * weight.scale.values.float_at(i));
  }
  using Decode = Decoder<kOffset, kType, Scaling::kWeights>;
  constexpr float kNormalizer = -16 * Decode::kNormalizerGain;
  for (int i = 0; i < kLanes * kBlockSteps * 8; ++i) {
    const int lane = i / 64;
    u32 operand[4];
    Decode{read_lane<kOffset>(bytes.data(), lane), {kNormalizer, kNormalizer}, nullptr}.decode(
        i / 8 % 8, operand);
    const int slot = i % 64 / 4 * 8 + 2 * (lane % 4) + i % 2;
    ASSERT_EQ(float_of_half<kType>(operand[i % 8 / 2], i % 2) * Decode::kGain / kNormalizer,
              record.expected[(lane / 4 + i / 2 % 2 * 8) * kBlockSlots + slot])
        << kBits << " bits, lane " << lane << ", slot " << slot;
  }
}

TEST(Decoder, AddsOffsets) {
  expect_offsets_decode<4, Real::kF16>();
  expect_offsets_decode<4, Real::kBF16>();
  expect_offsets_decode<8, Real::kF16>();
  expect_offsets_decode<8, Real::kBF16>();
}

// The second record of a golden vector.
Weight record_of(std::string_view name) {
  const Weight strip = shard(testing::load_layer_vector(name).weight, 0, 0, 16, one_thread());
  Weight record = shard(strip, 1, 128, 256, one_thread());
  record.final_scale = {};  // the epilogue applies it
  return record;
}

// Whatever an offset cancels, a weight's error is relative to that weight. The rest of an offset is
// rounded too, and may be as large as the weight.
template <RecordFormat kFormat>
void expect_decodes_with_offsets(std::string_view name) {
  const Weight weight = record_of(name);
  expect_decodes<kFormat, Real::kF16, Scaling::kSums>(weight, 0);
  expect_decodes<kFormat, Real::kBF16, Scaling::kSums>(weight, 0);
  expect_decodes<kFormat, Real::kF16, Scaling::kWeights>(weight, 0x1p-9F);
  expect_decodes<kFormat, Real::kBF16, Scaling::kWeights>(weight, 0x1p-6F);
}

TEST(Decoder, BlockFactorsAndOffsets) {
  constexpr auto kWithOffsets = [](int bits, int unit, ScaleKind scales) {
    return RecordFormat{.bits = bits, .unit = unit, .scales = scales, .has_offsets = true};
  };
  expect_decodes_with_offsets<kWithOffsets(2, 16, ScaleKind::kBlockUint4)>("gguf/q2_k");
  expect_decodes_with_offsets<kWithOffsets(4, 32, ScaleKind::kBlockInt8)>("gguf/q4_k");
  expect_decodes_with_offsets<kWithOffsets(5, 32, ScaleKind::kBlockInt8)>("gguf/q5_k");
  expect_decodes_with_offsets<kWithOffsets(2, 32, ScaleKind::kBlockInt8)>("gguf/iq1_s");
  expect_decodes_with_offsets<kWithOffsets(4, 64, ScaleKind::kBF16)>("mlx/affine_b4_g64");
  expect_decodes_with_offsets<kWithOffsets(5, 32, ScaleKind::kF32)>("mlx/affine_b5_g32");
  expect_decodes<RecordFormat{Element::kInteger, 3, 16, 4, ScaleKind::kBlockInt8}>(
      record_of("gguf/q3_k"));
  constexpr RecordFormat kQ6{Element::kInteger, 6, 16, 32, ScaleKind::kBlockInt8};
  expect_decodes<kQ6>(record_of("gguf/q6_k"));
  expect_decodes_to_int8<kQ6>(record_of("gguf/q6_k"));
}

template <RecordFormat kFormat>
Weight record_with_table(std::string_view name) {
  Weight weight = record_of(name);
  const BytePlanes planes = OneRecord(weight).packed.records().front().table;
  EXPECT_EQ(planes.of_bytes, kFormat.table.of_bytes);
  EXPECT_THAT(planes.halves, ::testing::ElementsAreArray(kFormat.table.halves));
  EXPECT_THAT(planes.bfloats, ::testing::ElementsAreArray(kFormat.table.bfloats));
  return weight;
}

TEST(Decoder, Tables) {
  constexpr BytePlanes kIq4{.of_bytes = true,
                            .halves = {0x3F2D1801, 0x766A5D4F, 0xA6998D81, 0xF1D9C5B5},
                            .bfloats = {0x3F2D1801, 0x766A5D4F, 0xA6998D81, 0xF1D9C5B5}};
  constexpr RecordFormat kBytes{
      .element = Element::kTable, .unit = 32, .scales = ScaleKind::kBlockInt8, .table = kIq4};
  expect_decodes<kBytes>(record_with_table<kBytes>("gguf/iq4_xs"));

  constexpr BytePlanes kNf4{.exponent = -1,
                            .halves = {0x52339200, 0x00D4EA8D, 0x68E02618, 0x00C9800D, 0xB2B4B5B8,
                                       0x00A9ADB0, 0x312F2D29, 0x38353433},
                            .bfloats = {0x4A86B200, 0x003ABD12, 0x2DFCA523, 0x00B99062, 0xBEBEBEBF,
                                        0x00BDBDBE, 0x3E3D3D3D, 0x3F3E3E3E}};
  constexpr RecordFormat kFloats{
      .element = Element::kTable, .unit = 64, .scales = ScaleKind::kF32, .table = kNf4};
  const Weight weight = record_with_table<kFloats>("bitsandbytes/nf4_k256");
  expect_decodes<kFloats, Real::kF16, Scaling::kSums>(weight, 0x1p-11F);
  expect_decodes<kFloats, Real::kBF16, Scaling::kSums>(weight, 0x1p-8F);
  expect_decodes<kFloats, Real::kF16, Scaling::kWeights>(weight, 3 * 0x1p-11F);
  expect_decodes<kFloats, Real::kBF16, Scaling::kWeights>(weight, 3 * 0x1p-8F);
}

TEST(Decoder, RoundsAndClampsToInt8) {
  for (const float step : {0.25F, 0.3337F, 0x1p-24F, 750.0F}) {
    Weight weight = random_weight({128, 16, 4, 16});
    for (int i = 0; i < 128; ++i)
      store_float(DType::kF16, weight.scale.values.mutable_data(), i, step * (i - 40));
    weight.rounding = Rounding::kInt8;
    constexpr RecordFormat kFormat{Element::kInteger, 4, 16, 8, ScaleKind::kF16, false, true};
    expect_decodes<kFormat>(weight);
    expect_decodes_to_int8<kFormat>(weight);
  }
}

TEST(Decoder, RoundsToInt8WithoutAClamp) {
  constexpr RecordFormat kSymmetric{Element::kInteger, 4, 16, 8, ScaleKind::kF16, false, true};
  constexpr RecordFormat kShifted{Element::kInteger, 4, 16, 0, ScaleKind::kF16, true, true};
  for (const float step : {0.125F, 0.0337F, 0x1p-24F}) {
    for (const bool symmetric : {true, false}) {
      Weight weight = random_weight({128, 16, 4, 16, symmetric});
      for (int i = 0; i < 128; ++i)
        store_float(DType::kF16, weight.scale.values.mutable_data(), i, step * (i - 64));
      weight.rounding = Rounding::kInt8;
      symmetric ? expect_decodes<kSymmetric, Real::kF16, Scaling::kFolded>(weight, 0)
                : expect_decodes<kShifted, Real::kF16, Scaling::kFolded>(weight, 0);
    }
  }
}

template <Element kCodebook, int kBits>
void expect_trellis_decodes() {
  Weight weight = testing::random_weight_of(kCodebook, {128, 16, kBits, 128});
  weight.scale = {};
  expect_decodes<RecordFormat{kCodebook, kBits}>(weight);
}

TEST(Decoder, Trellises) {
  expect_trellis_decodes<Element::kTrellis3Inst, 1>();
  expect_trellis_decodes<Element::kTrellisMcg, 2>();
  expect_trellis_decodes<Element::kTrellisMul1, 3>();
  expect_trellis_decodes<Element::kTrellis3Inst, 4>();
  expect_trellis_decodes<Element::kTrellisMcg, 5>();
  expect_trellis_decodes<Element::kTrellisMul1, 6>();
  expect_trellis_decodes<Element::kTrellis3Inst, 7>();
  expect_trellis_decodes<Element::kTrellisMcg, 8>();
  expect_trellis_decodes<Element::kTrellisMul1Half, 1>();
  expect_trellis_decodes<Element::kTrellisMul1Half, 2>();
  expect_trellis_decodes<Element::kTrellisMul1Half, 3>();
}

}  // namespace
}  // namespace bitkiln::cuda
