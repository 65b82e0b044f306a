#include "cuda/gpu_layer.hpp"

#include <algorithm>
#include <cstdlib>

#include "cuda/linear/launch_sequence.hpp"
#include "support/random_weight.hpp"
#include "weight/reference.hpp"

namespace bitkiln::testing {
namespace {

// As a float of any type, these bytes are NaN.
constexpr std::byte kPoison{0xFF};

cuda::DeviceMemory uploaded(const std::byte* bytes, int64_t size) {
  cuda::DeviceMemory memory = cuda::allocate(0, size);
  if (size > 0) cuda::copy_to_device(0, memory.get(), bytes, size);
  return memory;
}

cuda::DeviceMemory uploaded(const std::vector<std::byte>& bytes) {
  return uploaded(bytes.data(), std::ssize(bytes));
}

}  // namespace

GpuPacking::GpuPacking(const Weight& weight, const LayerOptions& options) {
  const Lowered lowered =
      lower(weight, cuda::kSlotMultiple, own_threads(),
            options.activations == Activations::kExact ? cuda::kRaggedGrain : 0);
  blueprint = lowered.blueprint;
  backend = cuda::make_backend(blueprint, options);
  bytes = Tensor::zeros(DType::kU8, {blueprint.matrix_offset + backend->matrix_bytes()});
  std::fill_n(bytes.mutable_data(), bytes.size(), kPoison);
  std::copy_n(lowered.side_tables.data(), blueprint.matrix_offset, bytes.mutable_data());
  backend->pack(lowered.matrix, bytes.mutable_data() + blueprint.matrix_offset, own_threads());
}

GpuLayer::GpuLayer(const Weight& weight, const LayerOptions& options)
    : packing_(weight, options),
      bias_(weight.bias),
      packed_(uploaded(packing_.bytes.data(), packing_.bytes.size())) {}

Tensor GpuLayer::operator()(const Tensor& x, const Placement& placement) const {
  constexpr int64_t kGuardBytes = 256;
  const int64_t rows = x.dim(0);
  const int64_t stride = x.dim(1) + placement.x_padding;
  std::vector<std::byte> x_bytes(2 * (placement.x_offset + rows * stride), kPoison);
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(x.data() + 2 * row * x.dim(1), 2 * x.dim(1),
                &x_bytes[2 * (placement.x_offset + row * stride)]);
  }
  Tensor y = Tensor::zeros(x.dtype(), {rows, packing_.blueprint.out_features()});
  const int64_t y_start = kGuardBytes + 2 * placement.y_offset;
  std::vector<std::byte> y_bytes(y_start + y.bytes() + kGuardBytes, kPoison);

  const cuda::DeviceMemory device_x = uploaded(x_bytes);
  const cuda::DeviceMemory device_y = uploaded(y_bytes);
  const cuda::DeviceMemory bias = uploaded(bias_.data(), bias_.bytes());
  Call call{.packed = packed_.get(),
            .dtype = x.dtype(),
            .rows = rows,
            .x = device_x.get() + 2 * placement.x_offset,
            .x_stride = stride,
            .y = device_y.get() + y_start,
            .bias = bias_ ? bias.get() : nullptr,
            .bias_dtype = bias_ ? bias_.dtype() : DType::kF32,
            .context = {.device = 0},
            .weights_settled = true};
  const cuda::DeviceMemory workspace =
      uploaded(std::vector<std::byte>(packing_.backend->workspace_bytes(call), kPoison));
  call.workspace = workspace.get();
  if (model_) {
    const cuda::OnDevice on_device(0);
    cuda::launch_sequence_of(*packing_.backend, x.dtype(), {*model_, 0})
        .multiply(call, {{}, true, true});
  } else {
    packing_.backend->multiply(call);
  }

  cuda::copy_to_host(0, y_bytes.data(), device_y.get(), std::ssize(y_bytes));
  std::copy_n(&y_bytes[y_start], y.bytes(), y.mutable_data());
  std::fill_n(&y_bytes[y_start], y.bytes(), kPoison);
  EXPECT_EQ(std::ranges::count(y_bytes, kPoison), std::ssize(y_bytes)) << "bytes around y changed";
  return y;
}

std::string GpuLayer::explain(const Tensor& x) const {
  return packing_.backend->explain(x.dim(0), x.dtype(), 0);
}

void expect_matches_on_gpu(const Weight& weight, const std::vector<int64_t>& row_counts) {
  const GpuLayer layer(weight);
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (const int64_t rows : row_counts) {
      const Tensor x = random_normal(dtype, {rows, weight.in_features}, rows);
      EXPECT_LE(relative_error(layer(x), reference_multiply(weight, x, own_threads())),
                tolerance(dtype))
          << "x " << x.describe() << ", " << weight.out_features
          << " outputs: " << layer.explain(x);
    }
  }
}

void OnGpu::SetUp() {
  if (cuda::device_count() == 0) GTEST_SKIP() << "no GPU: " << cuda::why_unavailable();
  setenv("BITKILN_CUDA_PORTABLE", GetParam() ? "1" : "0", 1);
}

void OnGpu::TearDown() { unsetenv("BITKILN_CUDA_PORTABLE"); }

}  // namespace bitkiln::testing
