#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bitkiln/bitkiln.hpp>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <limits>
#include <random>
#include <thread>
#include <vector>

namespace bitkiln {
namespace {

constexpr int64_t kIn = 200;
constexpr int64_t kOut = 48;

using Floats = std::vector<float>;

Floats random_floats(int64_t count, unsigned seed) {
  std::mt19937 engine(seed);
  Floats values(count);
  std::generate(values.begin(), values.end(),
                [&] { return std::normal_distribution<float>()(engine); });
  return values;
}

TensorView matrix(const Floats& values, int64_t columns) {
  return {values.data(), BITKILN_FLOAT32, {std::ssize(values) / columns, columns}};
}

Floats dense(const Weight& weight) {
  Floats values(weight.out_features() * weight.in_features());
  weight.dequantize(matrix(values, weight.in_features()));
  return values;
}

Floats multiply(const Linear& layer, const Floats& x, const bitkiln_call& call = {}) {
  Floats y(x.size() / kIn * layer.out_features());
  layer.forward(matrix(x, kIn), matrix(y, layer.out_features()), call);
  return y;
}

template <class Body>
::testing::AssertionResult fails_with(std::string_view words, const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(words) != std::string_view::npos) {
      return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure() << "the message is: " << error.what();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

class Api : public ::testing::Test {
 protected:
  const Floats bias = random_floats(kOut, 1);
  const TensorView bias_view{bias.data(), BITKILN_FLOAT32, {kOut}};
  const Weight weight = Weight::from_float(matrix(random_floats(kOut * kIn, 2), kIn), &bias_view);
  const Linear layer{weight};
  const Floats x = random_floats(70 * kIn, 3);
};

class OwnMemory : public Api {
 protected:
  void SetUp() override {
    detail::check(bitkiln_layer_type_of(weight.get(), BITKILN_CPU, nullptr, 0, &type));
    detail::check(bitkiln_layer_type_info(type, &info));
    memory.resize(info.bytes + info.alignment);
    start = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % info.alignment;
    detail::check(bitkiln_layer_type_pack(type, weight.get(), nullptr, start, info.bytes));
  }

  Floats multiply_packed(bitkiln_layer_type of, std::byte* data, int64_t bytes) const {
    Floats y(x.size() / kIn * kOut);
    const TensorView weights_view{data, BITKILN_UINT8, {bytes}};
    const TensorView x_view = matrix(x, kIn);
    const TensorView y_view = matrix(y, kOut);
    const bitkiln_tensor weights = weights_view.get();
    const bitkiln_tensor biases = bias_view.get();
    const bitkiln_tensor input = x_view.get();
    const bitkiln_tensor output = y_view.get();
    const bitkiln_packed packed{of, &weights, &biases, 0};
    detail::check(bitkiln_packed_forward(&packed, &input, nullptr, &output, nullptr));
    return y;
  }

  bitkiln_layer_type type = 0;
  bitkiln_layer_info info{};
  std::vector<std::byte> memory;
  std::byte* start = nullptr;
};

TEST_F(OwnMemory, GivesTheBitsOfALayer) {
  EXPECT_EQ(info.in_features, kIn);
  EXPECT_EQ(info.out_features, kOut);
  EXPECT_EQ(multiply_packed(type, start, info.bytes), multiply(layer, x));
}

TEST_F(OwnMemory, UnpacksToTheWeight) {
  bitkiln_weight* unpacked = nullptr;
  detail::check(bitkiln_layer_type_unpack(type, start, info.bytes, nullptr, &unpacked));
  Floats values(kOut * kIn);
  const TensorView values_view = matrix(values, kIn);
  const bitkiln_tensor view = values_view.get();
  detail::check(bitkiln_weight_dequantize(unpacked, &view, nullptr));
  bitkiln_weight_free(unpacked);
  EXPECT_EQ(values, dense(weight));
}

TEST_F(OwnMemory, RefusesWhatIsNotOfTheType) {
  EXPECT_TRUE(fails_with("no layer type", [&] { multiply_packed(type + 1, start, info.bytes); }));
  EXPECT_TRUE(
      fails_with("contiguous bytes", [&] { multiply_packed(type, start, info.bytes - 1); }));
  EXPECT_TRUE(fails_with("not aligned", [&] { multiply_packed(type, start + 1, info.bytes); }));
  const Weight other = Weight::from_float(matrix(random_floats(kOut * kIn, 4), kIn), nullptr, 3);
  EXPECT_TRUE(fails_with("another weight's type", [&] {
    detail::check(bitkiln_layer_type_pack(type, other.get(), nullptr, start, info.bytes));
  }));
}

TEST_F(Api, MultipliesByTheDequantizedWeight) {
  const Floats w = dense(weight);
  const Floats y = multiply(layer, x);
  for (size_t i = 0; i < y.size(); ++i) {
    double expected = bias[i % kOut];
    for (int64_t k = 0; k < kIn; ++k)
      expected += double{x[i / kOut * kIn + k]} * w[i % kOut * kIn + k];
    ASSERT_NEAR(y[i], expected, 1e-2) << i;
  }
}

TEST_F(Api, WritesNothingBeyondItsOutput) {
  Floats y(3 * kOut + 64, -7);
  layer.forward({x.data(), BITKILN_FLOAT32, {3, kIn}, kCpu, {kIn + 5, 1}},
                {y.data() + 1, BITKILN_FLOAT32, {3, kOut}});
  EXPECT_EQ(std::count(y.begin(), y.end(), -7), 64);
  EXPECT_EQ(y.front(), -7);
  EXPECT_EQ(y[3 * kOut + 1], -7);
}

TEST_F(Api, UnpacksSavesCutsAndJoinsWithoutLoss) {
  const Weight loaded = Weight::load(layer.weight().save());
  const Weight joined = Weight::concat({loaded.shard(0, 0, 5), loaded.shard(0, 5, kOut)});
  EXPECT_EQ(dense(joined), dense(weight));
  EXPECT_EQ(multiply(Linear(joined), x), multiply(layer, x));
  EXPECT_THROW(Weight::load("not a weight"), FormatError);
}

TEST_F(Api, UsesTheCallersThreadsAndWorkspace) {
  int64_t tasks_run = 0;
  const auto backwards = [](void* pool, int64_t tasks, void (*task)(const void*, int64_t),
                            const void* context) {
    *static_cast<int64_t*>(pool) += tasks;
    while (tasks-- > 0) task(context, tasks);
  };
  const bitkiln_threads threads{3, backwards, &tasks_run};
  const Linear wide(Weight::concat(std::vector<Weight>(40, weight)));
  bitkiln_call call{nullptr, nullptr, 0, &threads};
  const Floats expected = multiply(wide, x, call);
  EXPECT_GT(tasks_run, 0);

  call.workspace_bytes = wide.workspace_bytes(matrix(x, kIn), matrix(expected, 40 * kOut), call);
  std::vector<char> workspace(call.workspace_bytes + 1);
  call.workspace = workspace.data() + 1;
  EXPECT_EQ(multiply(wide, x, call), expected);
  --call.workspace_bytes;
  EXPECT_TRUE(fails_with("needs a workspace", [&] { multiply(wide, x, call); }));
}

TEST_F(Api, ServesManyThreadsAtOnce) {
  const Floats expected = multiply(layer, x);
  std::atomic<int> right = 0;
  std::vector<std::thread> callers;
  for (int64_t caller = 1; caller <= 8; ++caller) {
    callers.emplace_back([&, caller] {
      for (int i = 0; i < 10; ++i) right += multiply(i % 2 ? layer : Linear(weight), x) == expected;
      right += static_cast<bool>(
          fails_with(std::to_string(-caller), [&] { layer.explain(-caller, BITKILN_FLOAT32); }));
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(right, 8 * 11);
}

TEST_F(Api, NamesWhatIsWrongWithACall) {
  Floats out(2 * kOut);
  const TensorView good_x(x.data(), BITKILN_FLOAT32, {2, kIn});
  const TensorView good_y = matrix(out, kOut);
  const auto refuses = [&](const TensorView& in, const TensorView& y, std::string_view words) {
    return fails_with(words, [&] { layer.forward(in, y); });
  };
  const int64_t huge = std::numeric_limits<int64_t>::max();
  EXPECT_TRUE(refuses({x.data(), BITKILN_FLOAT32, {2, 199}}, good_y, "[2, 199]"));
  EXPECT_TRUE(refuses({x.data(), BITKILN_FLOAT32, {-2, kIn}}, good_y, "impossible shape"));
  EXPECT_TRUE(refuses({x.data(), BITKILN_FLOAT32, {huge, kIn}}, good_y, "impossible shape"));
  EXPECT_TRUE(refuses({x.data(), BITKILN_INT32, {2, kIn}}, good_y, "int32"));
  EXPECT_TRUE(refuses({x.data(), 99, {2, kIn}}, good_y, "dtype 99"));
  EXPECT_TRUE(refuses({nullptr, BITKILN_FLOAT32, {2, kIn}}, good_y, "NULL"));
  EXPECT_TRUE(refuses({x.data(), BITKILN_FLOAT32, {2, kIn}, gpu()}, good_y, "cuda:0"));
  EXPECT_TRUE(refuses({x.data(), BITKILN_FLOAT32, {2, kIn}, kCpu, {1, 2}}, good_y, "contiguous"));
  EXPECT_TRUE(refuses(good_x, {out.data(), BITKILN_FLOAT32, {1, kOut}}, "[1, 48]"));
  EXPECT_TRUE(refuses(good_x, {out.data(), BITKILN_FLOAT16, {2, kOut}}, "float16"));
  EXPECT_TRUE(fails_with("type 7", [&] { Linear(weight, {7, 0}); }));
  EXPECT_TRUE(fails_with("reserved", [&] { Linear(weight, kCpu, {0, 0, {1}}); }));
  EXPECT_THROW(Linear(weight, gpu(bitkiln_cuda_device_count())), Error);
}

TEST_F(Api, SendsEachRouteThroughItsExpert) {
  constexpr int64_t kTokens = 70;
  constexpr int64_t kTop = 30;  // an expert then has more rows than are gathered at once
  const std::vector weights{Weight::from_float(matrix(random_floats(kOut * kIn, 4), kIn)), weight};
  const Experts experts(weights);
  const std::vector expected{Floats(kTokens * kOut), multiply(Linear(weights[0]), x),
                             multiply(layer, x)};
  std::vector<int32_t> ids(kTokens * kTop);
  Floats y(ids.size() * kOut, -7);
  const TensorView ids_view(ids.data(), BITKILN_INT32, {kTokens, kTop});
  const TensorView y_view(y.data(), BITKILN_FLOAT32, {kTokens, kTop, kOut});
  std::vector<char> workspace(experts.workspace_bytes(matrix(x, kIn), ids_view, y_view));
  std::generate(ids.begin(), ids.end(), [engine = std::mt19937()]() mutable {
    return static_cast<int32_t>(engine() % 3) - 1;
  });
  experts.forward(matrix(x, kIn), ids_view, y_view,
                  {nullptr, workspace.data(), std::ssize(workspace), nullptr});
  for (size_t i = 0; i < y.size(); ++i) {
    ASSERT_EQ(y[i], expected[ids[i / kOut] + 1][i / kOut / kTop * kOut + i % kOut]) << i;
  }

  ids.back() = 2;
  EXPECT_TRUE(fails_with("id is 2", [&] { experts.forward(matrix(x, kIn), ids_view, y_view); }));
  EXPECT_TRUE(fails_with("[3, 30]", [&] {
    experts.forward(matrix(x, kIn), {ids.data(), BITKILN_INT32, {3, kTop}}, y_view);
  }));
  EXPECT_TRUE(fails_with("float32 [70, 200]",
                         [&] { experts.forward(matrix(x, kIn), matrix(x, kIn), y_view); }));
  EXPECT_TRUE(fails_with("expert 1 is [5, 200]", [&] {
    Experts({weight, weight.shard(0, 0, 5)});
  }));
  EXPECT_TRUE(fails_with("at least one", [] { Experts(std::vector<Weight>{}); }));
}

TEST(CApi, ReadsAShardOfACheckpoint) {
  const std::filesystem::path directory = ::testing::TempDir() + "shard" + std::to_string(getpid());
  std::filesystem::create_directory(directory);
  std::filesystem::copy(BITKILN_EXAMPLE_CHECKPOINT, directory / "model.safetensors");
  std::ofstream(directory / "quantize_config.json") << R"({"quant_method": "awq"})";
  const Checkpoint checkpoint(directory);
  std::filesystem::remove_all(directory);
  for (const int32_t dim : {0, 1}) {
    EXPECT_EQ(checkpoint.shard("layer", dim, 3, 30).save(),
              checkpoint.weight("layer").shard(dim, 3, 30).save());
  }
  EXPECT_TRUE(fails_with("dim is 2", [&] { checkpoint.shard("layer", 2, 0, 8); }));
  EXPECT_TRUE(fails_with("8 to 99999", [&] { checkpoint.shard("layer", 1, 8, 99999); }));
}

TEST(CApi, TakesNullForAnErrorOrForNothing) {
  bitkiln_linear* layer = nullptr;
  EXPECT_EQ(bitkiln_linear_create(nullptr, kCpu, nullptr, nullptr, &layer), BITKILN_ERROR);
  EXPECT_STREQ(bitkiln_last_error(), "weight is NULL");
  EXPECT_EQ(bitkiln_linear_forward(nullptr, nullptr, nullptr, nullptr), BITKILN_ERROR);
  EXPECT_EQ(bitkiln_checkpoint_open(".", nullptr), BITKILN_ERROR);
  EXPECT_EQ(bitkiln_checkpoint_module_name(nullptr, 0), nullptr);
  bitkiln_linear_free(layer);
}

TEST(CApi, ReadsACheckpointsTensors) {
  const std::vector<uint32_t> codes(16 * 8, 0x99999999);
  const uint32_t zeros = 0x77777777;
  const Floats scales(8, 0.5);
  const Weight weight = Weight::from_tensors({{"qweight", {codes.data(), BITKILN_INT32, {16, 8}}},
                                              {"qzeros", {&zeros, BITKILN_INT32, {1, 1}}},
                                              {"scales", matrix(scales, 8)}},
                                             R"({"quant_method": "gptq"})");
  EXPECT_EQ(dense(weight), Floats(8 * 128, 0.5));
  EXPECT_THROW(Weight::from_tensors({}, "{"), FormatError);
  EXPECT_TRUE(fails_with("absent", [] { Checkpoint("absent"); }));
}

}  // namespace
}  // namespace bitkiln
