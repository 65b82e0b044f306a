#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <vector>

#include "cuda/linear/backend.hpp"
#include "cuda/runtime/device.hpp"

namespace bitkiln::testing {

// A weight packed for GPUs, in host memory.
struct GpuPacking {
  Blueprint blueprint;
  std::unique_ptr<Backend> backend;
  Tensor bytes;

  explicit GpuPacking(const Weight& weight, const LayerOptions& options = {});
};

// Where x and y lie, in elements.
struct Placement {
  int64_t x_offset = 0;
  int64_t x_padding = 0;  // after each row
  int64_t y_offset = 0;
};

// A layer on GPU 0.
class GpuLayer {
 public:
  explicit GpuLayer(const Weight& weight, const LayerOptions& options = {});

  // From now on, calls run the kernels and schedules that this model of GPU would get.
  void schedule_for(const cuda::Device& model) { model_ = model; }

  // Fails the test if anything around y is written.
  Tensor operator()(const Tensor& x, const Placement& placement = {}) const;
  std::string explain(const Tensor& x) const;

 private:
  GpuPacking packing_;
  Tensor bias_;
  cuda::DeviceMemory packed_;
  std::optional<cuda::Device> model_;
};

// For fp16 and bf16, and each number of rows.
void expect_matches_on_gpu(const Weight& weight, const std::vector<int64_t>& row_counts);

// Skips without a GPU. The parameter forces the portable kernel.
class OnGpu : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override;
  void TearDown() override;
};

}  // namespace bitkiln::testing
