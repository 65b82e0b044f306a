// The decoder's kernels on each instruction set, and its schedule.
// tests/python/generation/test_decoder.py holds whole steps against a reference, on the chosen set.
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <numbers>
#include <thread>
#include <vector>

#include "cpu/cpu_layer.hpp"
#include "cpu/ops/schedule.hpp"
#include "cpu/runtime/dispatch.hpp"
#include "support/random_weight.hpp"

namespace bitkiln::testing {
namespace {

using ::testing::NanSensitiveFloatEq;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Gaussian entries, which end where unreadable memory begins.
class Array {
 public:
  Array(int64_t count, uint64_t seed, DType dtype = DType::kF32)
      : original_(random_normal(dtype, {count}, seed)), memory_(original_.bytes()) {
    std::copy_n(original_.data(), original_.bytes(), memory_.data());
  }

  float* data() const { return reinterpret_cast<float*>(memory_.data()); }
  const void* bytes() const { return memory_.data(); }
  double was(int64_t index) const { return original_.float_at(index); }

 private:
  Tensor original_;
  FencedBuffer memory_;
};

BITKILN_ON_EACH_ISA(StepKernels);

TEST_P(StepKernels, DenseProductsMatchAtAnySize) {
  const cpu::ProductKernels& kernels = *cpu::kernels_of(GetParam()).products;
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const auto [rows, columns, depth] :
         {std::array{1, 1, 1}, {2, 7, 3}, {3, 64, 64}, {4, 96, 37}, {5, 21, 1100}, {13, 131, 96}}) {
      const Array x(int64_t{rows} * depth, 1);
      const Array matrix(int64_t{columns} * depth, 2, dtype);
      const Array dots(int64_t{rows} * columns, 3);
      const Array sums(int64_t{rows} * columns, 4);
      const bool adds = rows % 2 == 1;
      kernels.dot_products(
          {dtype, matrix.bytes(), x.data(), dots.data(), columns, rows, columns, depth});
      kernels.weighted_sums(
          {dtype, matrix.bytes(), x.data(), 1, rows, sums.data(), rows, columns, depth, adds});
      for (int entry = 0; entry < rows * columns; ++entry) {
        const int row = entry / columns;
        const int column = entry % columns;
        double dot = 0;
        double sum = adds ? sums.was(entry) : 0;
        for (int i = 0; i < depth; ++i) {
          dot += x.was(row * depth + i) * matrix.was(column * depth + i);
          sum += x.was(i * rows + row) * matrix.was(i * columns + column);
        }
        ASSERT_NEAR(dots.data()[entry], dot, 1e-5 * std::sqrt(depth)) << rows << " rows";
        ASSERT_NEAR(sums.data()[entry], sum, 1e-5 * std::sqrt(depth)) << rows << " rows";
      }
    }
  }
}

TEST_P(StepKernels, AnOuterProductIsAdded) {
  const Array matrix(int64_t{5} * 37, 1);
  const Array left(5, 2);
  const Array right(37, 3);
  cpu::kernels_of(GetParam())
      .products->add_outer_product(matrix.data(), 5, 37, 0.75F, left.data(), right.data());
  for (int i = 0; i < 5 * 37; ++i) {
    ASSERT_NEAR(matrix.data()[i], 0.75 * matrix.was(i) + left.was(i / 37) * right.was(i % 37),
                1e-6);
  }
}

TEST_P(StepKernels, ASoftmaxTileCountsOnlyVisibleKeys) {
  const cpu::ProductKernels& kernels = *cpu::kernels_of(GetParam()).products;
  constexpr int kKeys = 9;
  const int lanes = kernels.tile_queries;
  const Array scores(int64_t{kKeys} * lanes, 1);
  const Array peaks(lanes, 2);
  const Array totals(lanes, 3);
  const Array outputs(int64_t{2} * lanes, 4);
  std::vector<int32_t> first(lanes);
  std::vector<int32_t> last(lanes);
  for (int lane = 0; lane < lanes; ++lane) {
    first[lane] = lane % 5 - 1;
    last[lane] = lane % 13 - 1;
  }
  kernels.fold_softmax({scores.data(), kKeys, first.data(), last.data(), peaks.data(),
                        totals.data(), outputs.data(), 2});
  for (int lane = 0; lane < lanes; ++lane) {
    const auto score = [&](int key) {
      return key >= first[lane] && key <= last[lane] ? scores.was(key * lanes + lane) : -kInfinity;
    };
    double peak = peaks.was(lane);
    for (int key = 0; key < kKeys; ++key) peak = std::max(peak, score(key));
    const double rescale = std::exp(peaks.was(lane) - peak);
    double total = totals.was(lane) * rescale;
    for (int key = 0; key < kKeys; ++key) {
      ASSERT_NEAR(scores.data()[key * lanes + lane], std::exp(score(key) - peak), 1e-6);
      total += std::exp(score(key) - peak);
    }
    ASSERT_EQ(peaks.data()[lane], peak);
    ASSERT_NEAR(totals.data()[lane], total, 1e-5);
    ASSERT_NEAR(outputs.data()[lanes + lane], outputs.was(lanes + lane) * rescale, 1e-5);
  }
}

TEST_P(StepKernels, FunctionsHoldOverTheWholeRange) {
  const cpu::ElementKernels& kernels = *cpu::kernels_of(GetParam()).elements;
  std::vector<float> inputs{kNan, 0, 1e-20F, 1e10F, -1e10F};
  for (int i = -900; i <= 900; ++i) inputs.push_back(std::sinh(static_cast<float>(i) / 150));
  const int64_t count = std::ssize(inputs);
  const auto expect = [&](const char* name, auto kernel, auto exact) {
    std::vector<float> values = inputs;
    kernel(values.data());
    EXPECT_TRUE(std::isnan(values[0])) << name;
    for (int64_t i = 1; i < count; ++i) {
      const double x = inputs[i];
      ASSERT_NEAR(values[i], exact(x),
                  3e-6 * std::abs(exact(x)) + 3e-7 * std::min(std::abs(x), 4.0))
          << name << " of " << x;
    }
  };
  const auto activation = [&](Activation kind) {
    return [&, kind](float* values) { kernels.activate(values, count, nullptr, kind, 1.702F, 7); };
  };
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  expect("silu", activation(Activation::kSilu), [&](double x) { return x * sigmoid(x); });
  expect("relu", activation(Activation::kRelu), [](double x) { return std::max(x, 0.0); });
  expect("gelu", activation(Activation::kGelu),
         [](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; });
  expect("gelu_tanh", activation(Activation::kGeluTanh), [](double x) {
    return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
  });
  expect("clamped_swiglu", activation(Activation::kClampedSwiglu),
         [&](double x) { return std::min(x, 7.0) * sigmoid(1.702 * std::min(x, 7.0)) * 2; });
  expect(
      "soft_cap", [&](float* values) { kernels.soft_cap(values, count, 30); },
      [](double x) { return 30 * std::tanh(x / 30); });
}

TEST_P(StepKernels, ReductionsIgnoreTheLanesPastTheEnd) {
  const cpu::ElementKernels& kernels = *cpu::kernels_of(GetParam()).elements;
  for (const int64_t count : {1, 3, 37, 1003}) {
    const Array array(count, 1);
    float* values = array.data();
    std::transform(values, values + count, values, [](float value) { return value - 9; });
    const float* peak = std::max_element(values, values + count);
    EXPECT_EQ(kernels.largest(values, count), *peak);
    EXPECT_EQ(kernels.find(values, count, *peak), peak - values);
    double squares = 0;
    double total = 0;
    for (int64_t i = 0; i < count; ++i) {
      squares += double{values[i]} * values[i];
      total += std::exp(double{values[i]} - *peak);
    }
    EXPECT_NEAR(kernels.sum_of_squares(values, count), squares, 1e-5 * squares);
    EXPECT_NEAR(kernels.exponentiate(values, count, *peak), total, 1e-5 * total);
    values[count / 2] = kNan;
    EXPECT_THAT(kernels.largest(values, count), NanSensitiveFloatEq(kNan));
    EXPECT_EQ(kernels.find(values, count, kNan), count / 2);
  }
}

// Starts a thread for each task, or else runs them backwards on the caller's.
class TestThreads final : public Threads {
 public:
  explicit TestThreads(bool are_real) : are_real_(are_real) {}
  int count() const override { return 5; }
  void run(int64_t tasks, Task task, const void* context) const override {
    std::vector<std::jthread> threads;
    while (tasks-- > 0) {
      if (are_real_) {
        threads.emplace_back(task, context, tasks);
      } else {
        task(context, tasks);
      }
    }
  }

 private:
  bool are_real_;
};

TEST(Schedule, RunsEachItemOnceAndAfterThePreviousStage) {
  constexpr int kStages = 60;
  const auto items_of = [](int stage) { return stage % 7 == 3 ? 0 : stage * stage % 101; };
  for (const bool are_real : {true, false}) {
    const TestThreads threads(are_real);
    std::vector<std::vector<int>> visits(kStages);
    std::vector<std::atomic<bool>> is_busy(threads.count());
    const auto has_ended = [&](int stage) {
      return stage < 0 || std::ranges::count(visits[stage], 1) == items_of(stage);
    };
    std::vector<cpu::Stage> stages;
    for (int stage = 0; stage < kStages; ++stage) {
      const auto count_items = [&, stage] {
        EXPECT_TRUE(has_ended(stage - 1));
        visits[stage].assign(items_of(stage), 0);
        return items_of(stage);
      };
      const auto run = [&, stage](int64_t first, int64_t end, int worker) {
        EXPECT_FALSE(is_busy[worker].exchange(true));
        EXPECT_TRUE(has_ended(stage - 1));
        if (first % 5 == 0) std::this_thread::sleep_for(std::chrono::microseconds(20));
        for (; first < end; ++first) ++visits[stage].at(first);
        is_busy[worker] = false;
      };
      stages.push_back({"", count_items, run, 1 + stage % 4});
    }
    cpu::Schedule schedule(std::move(stages), threads.count());
    for (int run = 0; run < 3; ++run) {
      schedule.run(threads);
      for (int stage = 0; stage < kStages; ++stage) EXPECT_TRUE(has_ended(stage)) << stage;
      for (std::vector<int>& own : visits) own.clear();
    }
  }
}

}  // namespace
}  // namespace bitkiln::testing
