#include "weight/weight_ops.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "support/assertions.hpp"
#include "support/random_weight.hpp"
#include "weight/hadamard_matrices.hpp"
#include "weight/lowering/lowering.hpp"

namespace bitkiln::testing {
namespace {

Tensor block_of(const Tensor& matrix, int dim, int64_t start, int64_t stop) {
  Shape shape = matrix.shape();
  shape[dim] = stop - start;
  Tensor block = Tensor::zeros(matrix.dtype(), shape);
  const int64_t size = size_of(matrix.dtype());
  for (int64_t row = 0; row < shape[0]; ++row) {
    const int64_t first = dim == 0 ? (start + row) * matrix.dim(1) : row * matrix.dim(1) + start;
    std::copy_n(matrix.data() + first * size, shape[1] * size,
                block.mutable_data() + row * shape[1] * size);
  }
  return block;
}

std::vector<int64_t> random_cuts(const Weight& weight, int dim, std::mt19937_64& random) {
  const int64_t size = dim == 0 ? weight.out_features : weight.in_features;
  const int64_t grain = std::max<int64_t>(
      1, dim == 0 ? weight.after.hadamard.block
                  : std::max(weight.before.hadamard.block, weight.before.rotations.group));
  std::vector<int64_t> cuts{0, size};
  for (int i = 0; i < 3; ++i) cuts.push_back(static_cast<int64_t>(random() % size) / grain * grain);
  std::ranges::sort(cuts);
  cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
  return cuts;
}

// Each shard is valid, is its block of the whole, and can be packed.
std::vector<Weight> checked_shards(const Weight& weight, int dim,
                                   const std::vector<int64_t>& cuts) {
  const Tensor dense = dense_of(weight);
  std::vector<Weight> shards;
  for (size_t i = 0; i + 1 < cuts.size(); ++i) {
    SCOPED_TRACE(text("dim {}, {} to {}", dim, cuts[i], cuts[i + 1]));
    const Weight& part =
        shards.emplace_back(shard(weight, dim, cuts[i], cuts[i + 1], own_threads()));
    validate(part);
    EXPECT_TRUE(dense_of(part) == block_of(dense, dim, cuts[i], cuts[i + 1]));
    const Lowered lowered = lower(part, 32, own_threads(), static_cast<int>(i % 3));
    EXPECT_TRUE(dense_of(raise(lowered.blueprint, lowered.side_tables.data(), lowered.matrix,
                               own_threads())) == dense_of(part));
  }
  return shards;
}

void expect_input_shards_add_up(Weight weight, const std::vector<int64_t>& cuts) {
  weight.before.rounds_to_int8 = false;  // each shard would round for itself
  const Tensor x = random_normal(DType::kF32, {2, weight.in_features});
  Tensor sum = Tensor::zeros(DType::kF64, {2, weight.out_features});
  const std::vector<Weight> shards = checked_shards(weight, 1, cuts);
  for (size_t i = 0; i < shards.size(); ++i) {
    const Tensor y =
        reference_multiply(shards[i], block_of(x, 1, cuts[i], cuts[i + 1]), own_threads());
    for (int64_t j = 0; j < y.size(); ++j) sum.mutable_data<double>()[j] += y.data<double>()[j];
  }
  EXPECT_LT(relative_error(sum, reference_multiply(weight, x, own_threads())), 1e-6);
}

void expect_output_shards_join_up(const Weight& weight, const std::vector<int64_t>& cuts) {
  const Weight joined = concat(checked_shards(weight, 0, cuts));
  validate(joined);
  EXPECT_TRUE(dense_of(joined) == dense_of(weight));
  EXPECT_TRUE(joined.bias == weight.bias);
}

class EveryFormat : public ::testing::TestWithParam<std::string> {};

TEST_P(EveryFormat, ShardsMakeUpTheWhole) {
  const Weight weight = load_layer_vector(GetParam()).weight;
  std::mt19937_64 random(7);
  for (int trial = 0; trial < 4; ++trial) {
    expect_input_shards_add_up(weight, random_cuts(weight, 1, random));
    expect_output_shards_join_up(weight, random_cuts(weight, 0, random));
  }
}

TEST_P(EveryFormat, ReadingAShardEqualsCuttingTheWhole) {
  const LayerVector vector = load_layer_vector(GetParam());
  const Weight whole = read_layer(vector.tensors, vector.config);
  std::mt19937_64 random(5);
  for (int trial = 0; trial < 8; ++trial) {
    const int dim = trial % 2;
    const std::vector<int64_t> cuts = random_cuts(whole, dim, random);
    for (size_t i = 0; i + 1 < cuts.size(); ++i) {
      SCOPED_TRACE(text("dim {}, {} to {}", dim, cuts[i], cuts[i + 1]));
      const Cut cut{dim, cuts[i], cuts[i + 1]};
      Weight expected = shard(whole, dim, cut.start, cut.stop, one_thread());
      EXPECT_TRUE(read_layer(vector.tensors, vector.config, {.cut = cut}) == expected);
      expected.codes.words = Tensor::outline(DType::kU32, expected.codes.words.shape());
      EXPECT_TRUE(read_layer(vector.tensors, vector.config, {.without_codes = true, .cut = cut}) ==
                  expected);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Layers, EveryFormat, ::testing::ValuesIn(layer_vectors()),
                         [](const auto& vector) { return test_name_of(vector.param); });

TEST(Shard, RandomIntegerWeightsMakeUpTheWhole) {
  std::mt19937_64 random(11);
  const auto from_one_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int trial = 0; trial < 150; ++trial) {
    const Weight weight =
        random_weight({from_one_to(400), from_one_to(40), static_cast<int>(from_one_to(8)),
                       from_one_to(150), trial % 2 == 0, trial % 3 == 0, DType::kF16, true},
                      trial);
    expect_input_shards_add_up(weight, random_cuts(weight, 1, random));
    expect_output_shards_join_up(weight, random_cuts(weight, 0, random));
  }
}

TEST(Shard, CutsInsideAGroup) {
  const Weight weight =
      random_weight({.in_features = 29568, .out_features = 8, .symmetric = false});
  for (const int64_t ways : {2, 4, 8}) {
    std::vector<int64_t> cuts;
    for (int64_t i = 0; i <= ways; ++i) cuts.push_back(i * 29568 / ways);
    expect_input_shards_add_up(weight, cuts);
  }
  EXPECT_EQ(shard(weight, 1, 3696, 7392, one_thread()).groups, 30);
}

TEST(Shard, LeavesTheOtherCodesUnread) {
  // A row of qweight is two pages here, and all but those of one shard are unreadable.
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t channels = page / 2;
  constexpr int64_t kRows = 64;
  const auto read_only = [&](const Cut& cut, const auto& is_needed) {
    auto* memory = static_cast<std::byte*>(
        mmap(nullptr, kRows * 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    for (int64_t i = 0; i < 2 * kRows; ++i) {
      if (is_needed(i / 2, i % 2)) mprotect(memory + i * page, page, PROT_READ);
    }
    const TensorMap tensors{{"qweight", Tensor::view(DType::kI32, {kRows, channels}, memory)},
                            {"qzeros", filled(DType::kI32, {4, channels / 8}, 0x77777777)},
                            {"scales", filled(DType::kF16, {4, channels}, 0x3C00)}};
    const Tensor dense = dense_of(read_layer(tensors, R"({"quant_method": "gptq"})", {.cut = cut}));
    munmap(memory, kRows * 2 * page);
    return dense;
  };
  const Tensor minus_eight = filled(DType::kF32, {channels, 200}, 0xC1000000);
  EXPECT_TRUE(read_only({1, 150, 350},
                        [](int64_t row, int64_t) { return row >= 16 && row < 48; }) == minus_eight);
  EXPECT_EQ(read_only({0, channels / 2, channels}, [](int64_t, int64_t half) { return half == 1; })
                .shape(),
            (Shape{channels / 2, 512}));
}

TEST(Shard, KeepsThePaddingThatATransformNeeds) {
  const LayerVector vector = load_layer_vector("exl3-cpu/b3_mcg");
  const Weight weight =
      read_layer(vector.tensors, vector.config, {.in_features = 200, .out_features = 100});
  expect_input_shards_add_up(weight, {0, 128, 200});
  EXPECT_TRUE(read_layer(vector.tensors, vector.config, {200, 100, false, Cut{1, 128, 200}}) ==
              shard(weight, 1, 128, 200, one_thread()));
  EXPECT_TRUE(refuses<Error>([&] { concat(std::vector{weight, weight}); }, {"layer 0", "padded"}));
}

TEST(Shard, NamesTheCutsThatWork) {
  const Weight exl3 = load_layer_vector("exl3/exl3_b4_mcg").weight;
  EXPECT_TRUE(refuses<Error>([&] { shard(exl3, 0, 0, 200, one_thread()); },
                             {"Hadamard", "multiple of 128", "128 or 256"}));
  const Weight paro = load_layer_vector("paroquant/g64_krot1").weight;
  EXPECT_TRUE(refuses<Error>([&] { shard(paro, 1, 96, 192, one_thread()); }, {"64 or 128"}));
  Weight rotated = random_weight({.in_features = 96});
  rotated.before.hadamard = rotation_hadamard(96);
  EXPECT_TRUE(refuses<Error>([&] { shard(rotated, 1, 0, 48, one_thread()); }, {"only 0 to 96"}));
  EXPECT_TRUE(refuses<Error>([&] { shard(rotated, 0, 5, 5, one_thread()); }, {"5 to 5", "64"}));
  EXPECT_TRUE(refuses<Error>([&] { shard(rotated, 2, 0, 5, one_thread()); }, {"dim is 2"}));
}

void expect_stacks(const std::vector<Weight>& parts) {
  const Weight joined = concat(parts);
  validate(joined);
  const Tensor x = random_normal(DType::kF32, {1, joined.in_features});
  const Tensor y = reference_multiply(joined, x, one_thread());
  int64_t start = 0;
  for (const Weight& part : parts) {
    const int64_t stop = start + part.out_features;
    EXPECT_TRUE(block_of(y, 1, start, stop) == reference_multiply(part, x, one_thread()));
    start = stop;
  }
  EXPECT_EQ(start, joined.out_features);
}

TEST(Concat, WidensZeroPointsScalesAndBiases) {
  expect_stacks({random_weight({.out_features = 5}, 1),
                 random_weight({.symmetric = false, .scale_dtype = DType::kBF16, .bias = true}, 2),
                 random_weight({.out_features = 3}, 3)});
}

TEST(Concat, WidensPerTensorScales) {
  for (const char* name : {"compressed-tensors/nvfp4", "fp8/e4m3fn_tensor_divide"}) {
    const Weight first = load_layer_vector(name).weight;
    Weight second = shard(first, 0, 3, 23, one_thread());
    (second.outer_scale ? second.outer_scale : second.scale).values =
        filled(DType::kF32, {1, 1}, 0x40400000);
    expect_stacks({first, second, first});
  }
}

TEST(Concat, NamesTheDifference) {
  const auto refused = [](const IntegerWeightSpec& other, std::string_view cause) {
    return refuses<Error>(
        [&] {
          concat(std::vector{random_weight({}), random_weight(other)});
        },
        {"layer 1", cause});
  };
  EXPECT_TRUE(refused({.in_features = 128}, "128 inputs, not 256"));
  EXPECT_TRUE(refused({.bits = 8}, "8 bits"));
  EXPECT_TRUE(refused({.group_size = 32}, "group size"));
  EXPECT_TRUE(refused({.act_order = true}, "act-order"));
  const std::vector rotated{load_layer_vector("exl3/exl3_b4_mcg").weight, [] {
                              Weight other = load_layer_vector("exl3/exl3_b4_mcg").weight;
                              other.before.scales = filled(DType::kF16, {128}, 0x3C00);
                              return other;
                            }()};
  EXPECT_TRUE(refuses<Error>([&] { concat(rotated); }, {"its input"}));
}

}  // namespace
}  // namespace bitkiln::testing
