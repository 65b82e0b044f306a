#include "torch/transforms.hpp"

#include <torch/csrc/stable/library.h>

#include <array>
#include <utility>

#include "base/error.hpp"
#include "torch/c_api.hpp"

namespace bitkiln::torch_ops {
namespace {

using torch::stable::detail::to;

void hadamard_rotation(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const Operand x(stack[0]);
  Operand y = x.empty_like();
  check(bitkiln_hadamard_rotation(x, to<bool>(stack[1]), y, TorchCall(x)));
  stack[0] = y.release();
}

// Takes over x, pairs, theta and channel_scales, all of them before anything can fail.
std::array<Operand, 4> rotation_operands(const StableIValue* stack) {
  std::array tensors{TorchTensor::take(stack[0]), TorchTensor::take(stack[1]),
                     TorchTensor::take(stack[2]), TorchTensor::take_optional(stack[3])};
  return {Operand(std::move(tensors[0])), Operand(std::move(tensors[1])),
          Operand(std::move(tensors[2])), Operand(std::move(tensors[3]))};
}

void rotate(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const auto [x, pairs, theta, scales] = rotation_operands(stack);
  Operand y = x.empty_like();
  check(bitkiln_rotate(x, pairs, theta, scales, to<int64_t>(stack[4]), y, TorchCall(x)));
  stack[0] = y.release();
}

void rotate_backward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor gradient = TorchTensor::take(stack[5]);
  const auto [x, pairs, theta, scales] = rotation_operands(stack);
  Operand grad_x = x.empty_like();
  Operand grad_theta = theta.empty_like();
  Operand grad_scales =
      scales != nullptr
          ? scales.empty_like()
          : Operand(TorchTensor::empty(std::array{int64_t{0}}, DType::kF32, gradient.device()));
  const auto group_size = to<int64_t>(stack[4]);
  int64_t bytes = 0;
  check(bitkiln_rotate_backward_workspace_bytes(x, pairs, theta, scales, group_size, &bytes));
  check(bitkiln_rotate_backward(x, pairs, theta, scales, group_size, Operand(std::move(gradient)),
                                grad_x, grad_theta, grad_scales, TorchCall(x, bytes)));
  stack[0] = grad_x.release();
  stack[1] = grad_theta.release();
  stack[2] = grad_scales.release();
}

}  // namespace

void hadamard(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const Operand x(stack[0]);
  const auto multiple = to<int64_t>(stack[2]);
  if (!std::in_range<int32_t>(multiple))
    fail("there is no Hadamard matrix for the multiple {}", multiple);
  Operand y = x.empty_like();
  check(bitkiln_hadamard(x, static_cast<float>(to<double>(stack[1])),
                         static_cast<int32_t>(multiple), to<bool>(stack[3]), y, TorchCall(x)));
  stack[0] = y.release();
}

STABLE_TORCH_LIBRARY_FRAGMENT(bitkiln, library) {
  library.def("hadamard(Tensor x, float scale, int multiple, bool transposed) -> Tensor");
  library.def("hadamard_rotation(Tensor x, bool transposed) -> Tensor");
  library.def(
      "rotate(Tensor x, Tensor pairs, Tensor theta, Tensor? channel_scales, int group_size) "
      "-> Tensor");
  library.def(
      "rotate_backward(Tensor x, Tensor pairs, Tensor theta, Tensor? channel_scales, "
      "int group_size, Tensor grad_y) -> (Tensor, Tensor, Tensor)");
}

// For every device, since the C API says which ones it runs on.
STABLE_TORCH_LIBRARY_IMPL(bitkiln, CompositeExplicitAutograd, library) {
  library.impl("hadamard", &hadamard);
  library.impl("hadamard_rotation", &hadamard_rotation);
  library.impl("rotate", &rotate);
  library.impl("rotate_backward", &rotate_backward);
}

}  // namespace bitkiln::torch_ops
