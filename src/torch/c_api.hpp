#pragma once

#include <utility>

#include "base/error.hpp"
#include "torch/runtime.hpp"

// What operators need to call the C API.
namespace bitkiln::torch_ops {

inline bitkiln_tensor view_of(const TorchTensor& tensor) {
  return {tensor.data(),
          tensor.device(),
          static_cast<int32_t>(tensor.shape().size()),
          static_cast<bitkiln_dtype>(tensor.dtype()),
          tensor.shape().data(),
          tensor.strides()};
}

// A contiguous tensor, which converts to the C API's view of it, or to null if it is absent.
class Operand {
 public:
  explicit Operand(TorchTensor tensor) : tensor_(std::move(tensor)) {
    if (!tensor_) return;
    if (!tensor_.is_contiguous()) tensor_ = tensor_.copy_to(tensor_.device());
    view_ = view_of(tensor_);
    view_.strides = nullptr;
  }

  explicit Operand(StableIValue argument) : Operand(TorchTensor::take(argument)) {}

  operator const bitkiln_tensor*() const { return tensor_ ? &view_ : nullptr; }

  std::span<const int64_t> shape() const { return tensor_.shape(); }

  Operand empty_like() const {
    return Operand(TorchTensor::empty(tensor_.shape(), tensor_.dtype(), tensor_.device()));
  }

  StableIValue release() { return tensor_.release(); }

 private:
  TorchTensor tensor_;
  bitkiln_tensor view_{};
};

inline bitkiln_threads threads_for_c_api() {
  return {torch_threads().count(),
          [](void* /*pool*/, int64_t tasks, Threads::Task task, const void* context) {
            torch_threads().run(tasks, task, context);
          },
          nullptr};
}

inline void check(bitkiln_status status) {
  if (status != BITKILN_OK) fail("{}", bitkiln_last_error());
}

// A call on torch's stream or threads, for the device of x.
class TorchCall {
 public:
  explicit TorchCall(const bitkiln_tensor* x, int64_t workspace_bytes = 0) {
    if (x->device.type == BITKILN_CUDA) {
      call_.stream = current_stream(x->device.index);
    } else {
      threads_ = threads_for_c_api();
      call_.threads = &threads_;
    }
    add_workspace(x->device, workspace_bytes);
  }

  // torch's allocator gives it to nothing but later work on this stream.
  void add_workspace(bitkiln_device device, int64_t workspace_bytes) {
    if (workspace_bytes == 0) return;
    workspace_ = TorchTensor::empty({&workspace_bytes, 1}, DType::kU8, device);
    call_.workspace = workspace_.data();
    call_.workspace_bytes = workspace_bytes;
  }

  TorchCall(const TorchCall&) = delete;
  TorchCall& operator=(const TorchCall&) = delete;

  operator const bitkiln_call*() const { return &call_; }

 private:
  bitkiln_threads threads_{};
  TorchTensor workspace_;
  bitkiln_call call_{};
};

}  // namespace bitkiln::torch_ops
