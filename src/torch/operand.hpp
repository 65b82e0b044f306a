#pragma once

#include <utility>

#include "torch/runtime.hpp"

// For operators that are one function of the C API.
namespace bitkiln::torch_ops {

// A contiguous tensor, which converts to the C API's view of it, or to null if it is absent.
class Operand {
 public:
  explicit Operand(TorchTensor tensor) : tensor_(std::move(tensor)) {
    if (!tensor_) return;
    if (!tensor_.is_contiguous()) tensor_ = tensor_.copy_to(tensor_.device());
    view_ = {tensor_.data(),
             tensor_.device(),
             static_cast<int32_t>(tensor_.shape().size()),
             static_cast<bitkiln_dtype>(tensor_.dtype()),
             tensor_.shape().data(),
             nullptr};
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

}  // namespace bitkiln::torch_ops
