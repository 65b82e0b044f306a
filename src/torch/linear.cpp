#include <torch/csrc/stable/library.h>

#include <vector>

#include "api/layout.hpp"
#include "api/rows.hpp"
#include "torch/runtime.hpp"

namespace bitkiln::torch_ops {
namespace {

void check_packed(const api::Layout& layout, const TorchTensor& packed) {
  if (packed.device().type != layout.device_type) {
    fail("the weight is packed for a {}, but is {}", layout.on_gpu() ? "GPU" : "CPU",
         packed.describe());
  }
  if (packed.dtype() != DType::kU8 || packed.size() != layout.bytes || !packed.is_contiguous()) {
    fail("the packed weight is {}, but its layout is {} contiguous bytes", packed.describe(),
         layout.bytes);
  }
  if (reinterpret_cast<uintptr_t>(packed.data()) % layout.alignment() != 0) {
    fail("the packed weight is not aligned to {} bytes", layout.alignment());
  }
}

void check_bias(const TorchTensor& bias, int64_t out_features, const TorchTensor& x) {
  const DType dtype = bias.dtype();
  if ((dtype != DType::kF16 && dtype != DType::kBF16 && dtype != DType::kF32) ||
      bias.shape().size() != 1 || bias.size() != out_features || !bias.is_contiguous() ||
      !same_device(bias.device(), x.device())) {
    fail("the bias is {}, but must be contiguous float32, float16 or bfloat16 [{}] beside x ({})",
         bias.describe(), out_features, x.describe());
  }
}

api::Rows rows_of(const TorchTensor& x, int64_t width) {
  return api::rows_of(static_cast<int64_t>(x.shape().size()), x.shape().data(), x.strides(), width);
}

TorchTensor linear(TorchTensor x, const TorchTensor& packed, const TorchTensor& bias,
                   const api::Layout& layout, bool settled) {
  const bitkiln_device device = x.device();
  const int64_t in_features = layout.blueprint.in_features();
  const int64_t out_features = layout.blueprint.out_features();
  if (!same_device(packed.device(), device)) {
    fail("x is {}, but the packed weight is {}", x.describe(), packed.describe());
  }
  check_packed(layout, packed);
  layout.check_activations(x.dtype());
  if (bias) check_bias(bias, out_features, x);
  api::Rows rows = rows_of(x, in_features);

  std::vector<int64_t> shape(x.shape().begin(), x.shape().end());
  shape.back() = out_features;
  TorchTensor y = TorchTensor::empty(shape, x.dtype(), device);
  if (rows.count == 0) return y;
  if (!rows.stride) {
    x = x.copy_to(device);
    rows.stride = in_features;
  }

  Call call{.packed = static_cast<const std::byte*>(packed.data()),
            .dtype = x.dtype(),
            .rows = rows.count,
            .x = x.data(),
            .x_stride = *rows.stride,
            .y = y.data()};
  if (bias) {
    call.bias = bias.data();
    call.bias_dtype = bias.dtype();
  }
  if (layout.on_gpu()) {
    call.device = device.index;
    call.stream = current_stream(device.index);
    call.weights_settled = settled;
  } else {
    call.threads = &torch_threads();
  }
  // torch's allocator gives the workspace to nothing but later work on this stream.
  TorchTensor workspace;
  if (const int64_t bytes = layout.backend->workspace_bytes(call); bytes > 0) {
    workspace = TorchTensor::empty({&bytes, 1}, DType::kU8, device);
    call.workspace = static_cast<std::byte*>(workspace.data());
  }
  layout.backend->multiply(call);
  return y;
}

void boxed_linear(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  using torch::stable::detail::to;
  TorchTensor x = TorchTensor::take(stack[0]);
  const TorchTensor packed = TorchTensor::take(stack[1]);
  const TorchTensor bias = TorchTensor::take_optional(stack[2]);
  const api::Layout& layout = *api::bitkiln_private_find_layout(to<int64_t>(stack[3]));
  stack[0] = linear(std::move(x), packed, bias, layout, to<bool>(stack[4])).release();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bitkiln, library) {
  library.def("linear(Tensor x, Tensor packed, Tensor? bias, int layout, bool settled) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CPU, library) { library.impl("linear", &boxed_linear); }

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CUDA, library) { library.impl("linear", &boxed_linear); }

}  // namespace bitkiln::torch_ops
