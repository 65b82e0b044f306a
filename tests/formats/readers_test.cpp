#include <algorithm>
#include <bit>
#include <random>

#include "base/arithmetic.hpp"
#include "formats/shuffle.hpp"
#include "formats/writers/gptq.hpp"
#include "support/assertions.hpp"
#include "support/random_weight.hpp"
#include "weight/hadamard_matrices.hpp"

namespace bitkiln::testing {
namespace {

constexpr uint16_t kHalfOfOne = 0x3800;  // 0.5 in float16

// 8 inputs and 8 outputs of code 9 and scale 0.5.
TensorMap small_gptq(uint32_t qzeros) {
  return {{"qweight", filled(DType::kI32, {1, 8}, 0x99999999)},
          {"qzeros", filled(DType::kI32, {1, 1}, qzeros)},
          {"scales", filled(DType::kF16, {1, 8}, kHalfOfOne)}};
}

TEST(Gptq, HasTwoConventionsForZeroPoints) {
  const TensorMap tensors = small_gptq(0x77777777);
  const Weight older = read_layer(tensors, R"({"checkpoint_format": "gptq"})");
  const Weight newer = read_layer(tensors, R"({"checkpoint_format": "gptq_v2", "sym": false})");
  EXPECT_EQ(dense_of(older).float_at(0), 0.5F);
  EXPECT_EQ(dense_of(newer).float_at(0), 1.0F);
  EXPECT_FALSE(older.zero_points || newer.zero_points);
}

TEST(Gptq, UndoesTheBorrowOfAZeroPointOfZero) {
  const Weight weight = read_layer(small_gptq(0x7777776F),
                                   R"({"sym": false, "meta": {"quantizer": "gptqmodel:2.1.0"}})");
  const std::vector<uint8_t> expected{0, 8, 8, 8, 8, 8, 8, 8};
  EXPECT_TRUE(weight.zero_points == Tensor::view(DType::kU8, {8, 1}, expected.data()));
}

TEST(Gptq, RefusesZeroPointsThatContradictTheLabel) {
  EXPECT_TRUE(refuses([] { read_layer(small_gptq(0x77777777), R"({"format": "gptq_v2"})"); },
                      {"layer:", "qzeros", "zero point 7", "in \"gptq\""}));
  EXPECT_TRUE(refuses([] { read_layer(small_gptq(0x77777377), R"({"sym": true})"); },
                      {"zero point 4 for output 2"}));
}

TEST(Gptq, TakesASliceOfTheInputsWithTheWholeTables) {
  const Weight whole = random_weight({.in_features = 512, .symmetric = false, .act_order = true});
  TensorMap tensors = gptq_tensors(whole, "gptq_v2", one_thread());
  tensors["qweight"] = cropped(tensors["qweight"], 32, 64);
  tensors["g_idx"] = Tensor::view(DType::kI32, {256}, whole.group_of.data());
  EXPECT_TRUE(dense_of(read_layer(tensors, R"({"format": "gptq_v2", "sym": false})")) ==
              cropped(dense_of(whole), 64, 256));
}

TEST(Gptq, RotatesTheInputOfADownProjection) {
  for (const std::string& name : vectors_in("hadamard")) {
    if (vector_metadata(name, "family") != "rotation") continue;
    const TensorMap vector = vector_tensors(name);
    const Weight plain = random_weight({.in_features = vector.at("x").dim(1), .group_size = 32});
    const Weight rotated =
        read_layer(gptq_tensors(plain, "gptq", one_thread()),
                   R"({"group_size": 32, "rotation": "random"})", {}, "mlp.down_proj");
    const Tensor expected = reference_multiply(plain, vector.at("expected.y"), one_thread());
    EXPECT_LT(relative_error(reference_multiply(rotated, vector.at("x"), one_thread()), expected),
              1e-5)
        << name;
    const Tensor dense = dense_of(rotated);
    double first = 0;
    for (int64_t k = 0; k < plain.in_features; ++k)
      first += dense.float_at(k) * vector.at("x").float_at(k);
    EXPECT_NEAR(first, expected.float_at(0), 1e-4) << name;
  }
  EXPECT_TRUE(refuses([] { rotation_hadamard(176); }, {"176"}));
}

// The same streams of fields, in words of another width.
Tensor in_words_of(DType type, const Tensor& rows, int64_t bits) {
  const int64_t words = ceil_div(bits, int64_t{8} * size_of(type));
  Tensor result = Tensor::zeros(type, {rows.dim(0), words});
  for (int64_t row = 0; row < rows.dim(0); ++row) {
    std::copy_n(rows.data() + row * rows.dim(1) * 4, ceil_div(bits, 8),
                result.mutable_data() + row * words * size_of(type));
  }
  return result;
}

class RandomLayers : public ::testing::Test {
 protected:
  int64_t from_one_to(int64_t most) { return 1 + static_cast<int64_t>(random_() % most); }

  static int code(const Weight& weight, int64_t n, int64_t k) {
    const Codes& codes = weight.codes;
    return get_field(codes.words.data<uint32_t>() + n * codes.row_words(), codes.runs[0].bits, k);
  }

  static int zero(const Weight& weight, int64_t n, int64_t group) {
    if (!weight.zero_points) return weight.codes.runs[0].zero_point;
    return weight.zero_points.data<uint8_t>()[n * weight.groups + group];
  }

  static void expect_reads_as(const TensorMap& tensors, const std::string& config,
                              const Weight& weight) {
    EXPECT_TRUE(dense_of(read_layer(tensors, config)) == dense_of(weight))
        << config << " " << weight.in_features << " " << weight.out_features;
  }

  std::mt19937_64 random_{5};
};

TEST_F(RandomLayers, GptqInEveryWidthAndWordType) {
  for (int trial = 0; trial < 280; ++trial) {
    const int bits = 2 + trial % 7;
    const int64_t run = std::has_single_bit(static_cast<unsigned>(bits)) ? 1 : 32;
    const int64_t group_size = from_one_to(200);
    const Weight weight =
        random_weight({round_up(from_one_to(400), run), round_up(from_one_to(150), run), bits,
                       group_size, false, trial % 3 == 0},
                      trial);
    const char* format =
        std::array{"gptq", "gptq_v2", "gptq_p"}[bits >= 5 && bits <= 7 ? 2 : random_() % 3];
    TensorMap tensors = gptq_tensors(weight, format, own_threads());
    if (run == 1) {
      const DType type =
          std::array{DType::kI8, DType::kI16, DType::kI32, DType::kI64}[random_() % 4];
      tensors["qweight"] = transposed(
          in_words_of(type, weight.codes.words, weight.in_features * bits), one_thread());
      tensors["qzeros"] = in_words_of(type, tensors["qzeros"], weight.out_features * bits);
    }
    expect_reads_as(tensors,
                    text(R"({{"bits": {}, "group_size": {}, "format": "{}", "sym": false}})", bits,
                         group_size, format),
                    weight);
  }
}

TEST_F(RandomLayers, AwqGemmWithAShortLastGroup) {
  for (int trial = 0; trial < 40; ++trial) {
    const int64_t columns = trial == 0 ? 10944 : from_one_to(500);
    const int64_t channels = 8 * from_one_to(40);
    const int64_t group_size = trial == 0 ? 128 : from_one_to(200);
    const Weight weight = random_weight({columns, channels, 4, group_size, false}, trial);
    const auto pack = [&](int64_t rows, const auto& entry) {
      Tensor words = Tensor::zeros(DType::kI32, {rows, channels / 8});
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t n = 0; n < channels; ++n) {
          put_field(words.mutable_data<uint32_t>() + row * channels / 8, 4,
                    n / 8 * 8 + n % 2 * 4 + n % 8 / 2, entry(weight, n, row));
        }
      }
      return words;
    };
    expect_reads_as({{"qweight", pack(columns, code)},
                     {"qzeros", pack(weight.groups, zero)},
                     {"scales", transposed(weight.scale.values, one_thread())}},
                    text(R"({{"quant_method": "awq", "group_size": {}}})", group_size), weight);
  }
}

TEST_F(RandomLayers, CompressedTensorsInEveryWidthAndPacking) {
  for (int trial = 0; trial < 160; ++trial) {
    const int bits = 1 + trial % 8;
    const int64_t columns = 200 + from_one_to(300);
    const int64_t channels = from_one_to(70);
    const int64_t group_size = from_one_to(200);
    const Weight weight = random_weight({columns, channels, bits, group_size, false, true}, trial);
    const bool spare_bits = random_() % 2 == 0;
    const auto pack = [&](int64_t rows, int64_t count, const auto& entry) {
      const int64_t per_word = 32 / bits;
      const int64_t width = spare_bits ? ceil_div(count, per_word) : ceil_div(count * bits, 32);
      Tensor words = Tensor::zeros(DType::kI32, {rows, width});
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < count; ++i) {
          put_field(words.mutable_data<uint32_t>() + row * width + (spare_bits ? i / per_word : 0),
                    bits, spare_bits ? i % per_word : i, entry(row, i));
        }
      }
      return words;
    };
    const auto bytes = [&](int64_t width, const auto& entry) {
      Tensor matrix = Tensor::zeros(DType::kI8, {channels, width});
      for (int64_t i = 0; i < matrix.size(); ++i) {
        matrix.mutable_data<int8_t>()[i] = entry(weight, i / width, i % width) - (1 << (bits - 1));
      }
      return matrix;
    };
    const auto config = [&](std::string_view format) {
      return text(
          R"({{"quant_method": "compressed-tensors", "format": "{}", "config_groups": {{"0": {{
          "targets": ["Linear"], "weights": {{"num_bits": {}, "group_size": {}, "symmetric": false}}}}}}}})",
          format, bits, group_size);
    };
    const Tensor zeros =
        pack(weight.groups, channels, [&](int64_t j, int64_t n) { return zero(weight, n, j); });
    expect_reads_as(
        {{"weight_packed",
          pack(channels, columns, [&](int64_t n, int64_t k) { return code(weight, n, k); })},
         {"weight_shape", Tensor::of(DType::kI64, Shape{channels, columns})},
         {"weight_zero_point", transposed(zeros, one_thread())},
         {"weight_scale", weight.scale.values},
         {"weight_g_idx", weight.group_of}},
        config("pack-quantized"), weight);
    expect_reads_as({{"weight", bytes(columns, code)},
                     {"weight_zero_point", bytes(weight.groups, zero)},
                     {"weight_scale", weight.scale.values},
                     {"weight_g_idx", weight.group_of}},
                    config("int-quantized"), weight);
  }
}

constexpr std::string_view kNvfp4 = R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})";

Tensor times_ones(const Weight& weight) {
  return reference_multiply(weight, filled(DType::kF16, {1, weight.in_features}, 0x3C00),
                            one_thread());
}

TEST(Nvfp4, SumsBeyondHalfBeforeTheLastScale) {
  const Weight weight = read_layer({{"weight", filled(DType::kU8, {1, 128}, 0x77)},
                                    {"weight_scale", filled(DType::kE4M3, {1, 16}, 0x7E)},
                                    {"weight_scale_2", Tensor::of<float>(DType::kF32, {0x1p-12F})}},
                                   kNvfp4);
  EXPECT_EQ(times_ones(weight).float_at(0), 168);
}

TEST(Nvfp4, KeepsTinyAndLargeScalesTogether) {
  Tensor codes = filled(DType::kU8, {2, 32}, 0x66);
  Tensor scales = filled(DType::kE4M3, {2, 4}, 0x01);
  std::fill_n(codes.mutable_data<uint8_t>() + 32, 32, 0x22);
  std::fill_n(scales.mutable_data<uint8_t>() + 4, 4, 0x7E);
  const Tensor y = times_ones(read_layer({{"weight", codes}, {"weight_scale", scales}}, kNvfp4));
  EXPECT_EQ(y.float_at(0), 0.5F);
  EXPECT_EQ(y.float_at(1), 28672);
}

TEST(Fp8, RefusesAGridThatIsLargerThanItsBlocksNeed) {
  const TensorMap tensors{{"weight", filled(DType::kE4M3, {3, 3}, 0x38)},
                          {"weight_scale_inv", Tensor::zeros(DType::kF32, {3, 2})}};
  EXPECT_TRUE(refuses(
      [&] { read_layer(tensors, R"({"quant_method": "fp8", "weight_block_size": [2, 2]})"); },
      {"weight_scale_inv is float32 [3, 2]", "[2, 2]"}));
}

TEST(Exl3, TakesSignsInPlaceOfScales) {
  LayerVector vector = load_layer_vector("exl3-cpu/b2_3inst");
  vector.tensors.erase("suh");
  vector.tensors["su"] = filled(DType::kI16, {8}, 0x8002);
  const Tensor scales = read_layer(vector.tensors, vector.config).before.scales;
  for (int i = 0; i < 128; ++i) EXPECT_EQ(scales.float_at(i), i % 16 == 1 || i % 16 == 15 ? -1 : 1);
}

TEST(Exl2, LearnsItsSizeFromTheBiasOrTheCaller) {
  LayerVector vector = load_layer_vector("exl2/b4_g128");
  const Tensor expected = cropped(dense_of(vector.weight), 50, 256);
  EXPECT_TRUE(dense_of(read_layer(vector.tensors, "{}", {.out_features = 50})) == expected);
  vector.tensors["bias"] = random_normal(DType::kF16, {50});
  EXPECT_TRUE(dense_of(read_layer(vector.tensors, "{}")) == expected);
}

// With element `index` of one tensor replaced.
::testing::AssertionResult refuses_element(std::string_view vector_name, const std::string& name,
                                           int64_t index, int64_t bits,
                                           std::initializer_list<std::string_view> words) {
  LayerVector vector = load_layer_vector(vector_name);
  Tensor& tensor = vector.tensors[name] = vector.tensors.at(name).clone();
  const int size = size_of(tensor.dtype());
  std::copy_n(reinterpret_cast<const std::byte*>(&bits), size,
              tensor.mutable_data() + index * size);
  return refuses([&] { read_layer(vector.tensors, vector.config); }, words);
}

TEST(BadTensors, NameTheValue) {
  EXPECT_TRUE(
      refuses_element("gptq/v1_b4_g32_actorder", "g_idx", 5, 8, {"layer:", "g_idx[5] is 8"}));
  EXPECT_TRUE(refuses_element("gptq/v1_b4_g32_actorder", "g_idx", 5, -1, {"g_idx[5] is -1"}));
  EXPECT_TRUE(
      refuses_element("awq/llm_awq_g128", "scaled_zeros", 33, 0x3C00, {"scaled_zeros[1, 1] is 1"}));
  EXPECT_TRUE(refuses_element("exl2/b4_g128", "q_invperm", 3, 256, {"q_invperm", "256"}));
  EXPECT_TRUE(refuses_element("exl2/b4_g128", "q_groups", 2, 7, {"q_groups", "width of 7"}));
  EXPECT_TRUE(refuses_element("exl2/b4_g128", "q_groups", 3, 40, {"q_groups", "40"}));
  EXPECT_TRUE(refuses_element("exl3-cpu/b3_mcg", "mcg", 0, 1, {"mcg is 0x00000001"}));
  EXPECT_TRUE(refuses_element("paroquant/g64_krot1", "pairs", 0, 64, {"layer:", "pairs", "64"}));
  EXPECT_TRUE(refuses_element("compressed-tensors/w4_g128_sym", "weight_shape", 1, 300,
                              {"weight_packed", "300"}));
}

TEST(BadTensors, ContradictTheConfig) {
  const auto refused = [](std::string_view name, std::string_view config,
                          std::initializer_list<std::string_view> words) {
    return refuses([&] { read_layer(load_layer_vector(name).tensors, config); }, words);
  };
  EXPECT_TRUE(
      refused("gptq/v1_b4_g128_sym", R"({"bits": 8})", {"qweight is int32 [32, 64]", "8 bits"}));
  EXPECT_TRUE(refused("gptq/v1_b4_g128_sym", R"({"group_size": 32})", {"scales", "groups of 32"}));
  EXPECT_TRUE(
      refused("gptq/v1_b4_g32_actorder", R"({"sym": false})", {"32 inputs", "size is 128"}));
  EXPECT_TRUE(refused("gptq/v1_b4_g128_sym", R"({"pack_dtype": "int8"})", {"pack_dtype"}));
  EXPECT_TRUE(refused("gptq/v1_b4_g128_sym", R"({"dynamic": {"-:lay": {}}})", {"unquantized"}));
  EXPECT_TRUE(refused("gptq/v1_b4_g128_sym", R"({"quant_method": "awq"})", {"GPTQ"}));
  EXPECT_TRUE(refused("awq/gemm_g128", R"({"quant_method": "gptq"})", {"AWQ"}));
  EXPECT_TRUE(refused("awq/gemv_g128", R"({"quant_method": "awq"})", {"scales"}));
  EXPECT_TRUE(refused("paroquant/g128_krot8", R"({"quant_method": "awq"})", {"paroquant"}));
  EXPECT_TRUE(refused("qqq/g128", R"({"quant_method": "qqq", "group_size": -1})", {"s_group"}));
  EXPECT_TRUE(refused("fp8/block128_multiply_partial", R"({"quant_method": "fp8"})",
                      {"weight_block_size"}));
  EXPECT_TRUE(refuses([] { read_layer(small_gptq(0x77777777), "{}", {.out_features = 7}); },
                      {"8 outputs", "has 7"}));
}

// Whichever tensor is lost, cut short or of another type, the result is an error or the same
// weight.
TEST(BadTensors, AreNeverDecodedOtherwise) {
  for (const std::string& name : layer_vectors()) {
    // One word fewer to a row is the valid, newer packing of the same layer.
    if (name == "compressed-tensors/w3_g32_padded_words") continue;
    const LayerVector vector = load_layer_vector(name);
    for (const auto& [member, tensor] : vector.tensors) {
      std::vector<Tensor> variants{Tensor::zeros(DType::kBool, tensor.shape())};
      const bool optional = member == "bias" || member == "g_idx" || member == "weight_g_idx" ||
                            member == "mcg" || member == "mul1" || member == "weight_scale_2" ||
                            member == "pre_quant_scale";
      if (!optional) variants.emplace_back();
      for (size_t axis = 0; axis < tensor.shape().size() && member != "bias"; ++axis) {
        Shape shape = tensor.shape();
        if (shape[axis]-- > 0)
          variants.push_back(Tensor::view(tensor.dtype(), shape, tensor.data()));
      }
      for (const Tensor& variant : variants) {
        TensorMap damaged = vector.tensors;
        damaged[member] = variant;
        try {
          const Weight weight = read_layer(damaged, vector.config,
                                           {vector.weight.in_features, vector.weight.out_features});
          EXPECT_TRUE(weight == vector.weight)
              << name << " " << member << " " << variant.describe();
        } catch (const FormatError& error) {
          EXPECT_TRUE(std::string_view(error.what()).starts_with("layer: "));
        }
      }
    }
  }
}

}  // namespace
}  // namespace bitkiln::testing
