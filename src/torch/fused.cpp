// Operators that keep a GPU's kernels overlapping from one multiplication to the next.

#include "api/fused.hpp"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>
#include <vector>

#include "torch/packed_call.hpp"

namespace bitkiln::torch_ops {
namespace {

using torch::stable::detail::to;

// Three arguments of an operator: the packed weight, its bias and its type.
class PackedArgument {
 public:
  PackedArgument(const StableIValue* arguments, bool settled)
      : weights_(TorchTensor::take(arguments[0])),
        bias_(TorchTensor::take_optional(arguments[1])),
        weights_view_(view_of(weights_)),
        bias_view_(bias_ ? view_of(bias_) : bitkiln_tensor{}),
        packed_{to<int64_t>(arguments[2]), &weights_view_, bias_ ? &bias_view_ : nullptr,
                settled ? 1 : 0} {}

  operator const bitkiln_packed*() const { return &packed_; }
  bitkiln_layer_info info() const { return info_of(packed_.type); }

 private:
  TorchTensor weights_;
  TorchTensor bias_;
  bitkiln_tensor weights_view_;
  bitkiln_tensor bias_view_;
  bitkiln_packed packed_;
};

bitkiln_private_gating gating_argument(const StableIValue* arguments) {
  return {static_cast<int32_t>(to<int64_t>(arguments[0])), to<bool>(arguments[1]) ? 1 : 0,
          static_cast<float>(to<double>(arguments[2])),
          static_cast<float>(to<double>(arguments[3]))};
}

Operand rows_like(const TorchTensor& x, std::span<const int64_t> leading, int64_t width) {
  std::vector<int64_t> shape(leading.begin(), leading.end());
  shape.push_back(width);
  return Operand(TorchTensor::empty(shape, x.dtype(), x.device()));
}

// Calls forward(call, size) for the size of the workspace, and then with that.
template <class Forward>
void run_with_workspace(const bitkiln_tensor& x, const Forward& forward) {
  TorchCall call(&x);
  int64_t workspace_bytes = 0;
  check(forward(call, &workspace_bytes));
  call.add_workspace(x.device, workspace_bytes);
  check(forward(call, nullptr));
}

void gated_linear(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor x = TorchTensor::take(stack[0]);
  const PackedArgument packed(stack + 1, to<bool>(stack[4]));
  const bitkiln_private_gating gating = gating_argument(stack + 5);
  space_rows_evenly(x, packed.info().in_features);
  Operand y = rows_like(x, x.shape().first(x.shape().size() - 1), packed.info().out_features / 2);
  const bitkiln_tensor input = view_of(x);
  run_with_workspace(input, [&](const bitkiln_call* call, int64_t* size) {
    return bitkiln_private_gated_forward(packed, &input, y, &gating, call, size);
  });
  stack[0] = y.release();
}

void mixture(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor x = TorchTensor::take(stack[0]);
  const Operand ids(stack[1]);
  const Operand weights(stack[2]);
  const PackedArgument gate_and_up(stack + 3, to<bool>(stack[9]));
  const PackedArgument down(stack + 6, to<bool>(stack[9]));
  const bitkiln_private_gating gating = gating_argument(stack + 10);
  space_rows_evenly(x, gate_and_up.info().in_features);
  const Operand activated = rows_like(x, ids.shape(), gate_and_up.info().out_features / 2);
  const Operand outputs = rows_like(x, ids.shape(), down.info().out_features);
  Operand y = rows_like(x, x.shape().first(1), down.info().out_features);
  const bitkiln_tensor input = view_of(x);
  const bitkiln_private_mixture all{gate_and_up, down, &input, ids, weights, activated, outputs, y};
  run_with_workspace(input, [&](const bitkiln_call* call, int64_t* size) {
    return bitkiln_private_mixture_forward(&all, &gating, call, size);
  });
  stack[0] = y.release();
}

TorchTensor in_whole_pieces(StableIValue argument) {
  TorchTensor tensor = TorchTensor::take(argument);
  const bool will_do =
      tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0;
  return will_do ? std::move(tensor) : tensor.copy_to(tensor.device());
}

void add_rms_norm(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const TorchTensor x = in_whole_pieces(stack[0]);
  const TorchTensor residual = in_whole_pieces(stack[1]);
  const TorchTensor weight = in_whole_pieces(stack[2]);
  const auto is_like_x = [&](const TorchTensor& other, size_t dimensions) {
    return other.dtype() == x.dtype() && same_device(other.device(), x.device()) &&
           std::ranges::equal(other.shape(), x.shape().last(dimensions));
  };
  if (x.shape().empty() || !is_like_x(residual, x.shape().size()) || !is_like_x(weight, 1)) {
    fail("x is {}, which does not suit a residual of {} and a weight of {}", x.describe(),
         residual.describe(), weight.describe());
  }
  TorchTensor y = TorchTensor::empty(x.shape(), x.dtype(), x.device());
  TorchTensor sum = TorchTensor::empty(x.shape(), x.dtype(), x.device());
  if (x.size() > 0) {
    const int device = x.device().index;
    check(bitkiln_private_gpu_rms_norm(
        x.data(), residual.data(), weight.data(), y.data(), sum.data(),
        static_cast<int32_t>(x.dtype()), x.size() / weight.size(), weight.size(),
        static_cast<float>(to<double>(stack[3])), device, current_stream(device)));
  }
  stack[0] = y.release();
  stack[1] = sum.release();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bitkiln, library) {
  library.def(
      "gated_linear(Tensor x, Tensor packed, Tensor? bias, int layer_type, bool settled, "
      "int activation, bool alternates, float alpha, float limit) -> Tensor");
  library.def(
      "mixture(Tensor x, Tensor ids, Tensor weights, Tensor gate_and_up, Tensor? gate_and_up_bias, "
      "int gate_and_up_type, Tensor down, Tensor? down_bias, int down_type, bool settled, "
      "int activation, bool alternates, float alpha, float limit) -> Tensor");
  library.def(
      "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float epsilon) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CUDA, library) {
  library.impl("gated_linear", &gated_linear);
  library.impl("mixture", &mixture);
  library.impl("add_rms_norm", &add_rms_norm);
}

}  // namespace bitkiln::torch_ops
