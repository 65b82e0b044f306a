#include "torch/packed_call.hpp"

#include "core/float_rows.hpp"

namespace bitkiln::torch_ops {

void check_operands(const api::Layout& layout, const TorchTensor& x, const TorchTensor& packed,
                    const TorchTensor& bias, int64_t weights, int64_t stride) {
  if (!same_device(packed.device(), x.device())) {
    fail("x is {}, but the packed weight is {}", x.describe(), packed.describe());
  }
  if (packed.device().type != layout.device_type) {
    fail("the weight is packed for a {}, but is {}", layout.on_gpu() ? "GPU" : "CPU",
         packed.describe());
  }
  if (packed.dtype() != DType::kU8 || packed.size() != weights * stride ||
      !packed.is_contiguous()) {
    fail("the packed weight is {}, but its layout is {} contiguous bytes", packed.describe(),
         weights * stride);
  }
  if (reinterpret_cast<uintptr_t>(packed.data()) % layout.alignment() != 0) {
    fail("the packed weight is not aligned to {} bytes", layout.alignment());
  }
  layout.check_activations(x.dtype());
  const int64_t biases = weights * layout.blueprint.out_features();
  if (bias && (!is_float(bias.dtype()) || bias.size() != biases || !bias.is_contiguous() ||
               !same_device(bias.device(), x.device()))) {
    fail("the bias is {}, but must be {} contiguous floats of 16 or 32 bits beside x ({})",
         bias.describe(), biases, x.describe());
  }
}

api::Rows evenly_spaced_rows(TorchTensor& x, int64_t width) {
  api::Rows rows = api::rows_of(std::ssize(x.shape()), x.shape().data(), x.strides(), width);
  if (!rows.stride) {
    x = x.copy_to(x.device());
    rows.stride = width;
  }
  return rows;
}

void multiply(const api::Layout& layout, Call call, bitkiln_device device) {
  if (layout.on_gpu()) {
    call.device = device.index;
    call.stream = current_stream(device.index);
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
}

}  // namespace bitkiln::torch_ops
