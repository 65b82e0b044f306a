// Runs the schedules of other GPUs on the one that is here, which must have all that they have.

#include "cuda/gpu_layer.hpp"
#include "support/random_weight.hpp"
#include "support/vectors.hpp"
#include "weight/reference.hpp"

namespace bitkiln::testing {
namespace {

class ScheduledFor : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (cuda::device_count() == 0) GTEST_SKIP() << "no GPU: " << cuda::why_unavailable();
    const cuda::Device& here = cuda::device(0);
    if (here.shared_memory < model_.shared_memory || (model_.has_tma() && !here.has_tma()))
      GTEST_SKIP() << here.name << " cannot run the kernels of " << model_.name;
  }

  void expect_matches(const Weight& weight, DType dtype, const std::vector<int64_t>& counts) const {
    GpuLayer layer(weight);
    layer.schedule_for(model_);
    for (const int64_t rows : counts) {
      const Tensor x = random_normal(dtype, {rows, weight.in_features}, rows);
      EXPECT_LE(relative_error(layer(x), reference_multiply(weight, x, own_threads())),
                tolerance(dtype))
          << x.describe();
    }
  }

 private:
  cuda::Device model_ = cuda::usual_devices(GetParam()).front();
};

// The A100, the RTX 3060, 4090 and 5090, and the B200.
INSTANTIATE_TEST_SUITE_P(Cuda, ScheduledFor,
                         ::testing::Values("sm_80", "sm_86:28", "sm_89:128", "sm_120:170",
                                           "sm_100"));

TEST_P(ScheduledFor, FourBits) {
  expect_matches(random_weight({2048, 6144}), DType::kBF16, {1, 8, 16, 32, 64, 300});
}

TEST_P(ScheduledFor, EightBitsWithZeroPoints) {
  expect_matches(random_weight({512, 28672, 8, 32, false}), DType::kF16, {1, 16, 100});
}

TEST_P(ScheduledFor, FormatsWithTransforms) {
  for (const char* name : {"gptq/v1_b4_g32_actorder", "exl3-cpu/b3_mcg"})
    expect_matches(load_layer_vector(name).weight, DType::kF16, {3, 150});
}

}  // namespace
}  // namespace bitkiln::testing
