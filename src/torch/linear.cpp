#include <torch/csrc/stable/library.h>

#include <vector>

#include "torch/packed_call.hpp"

namespace bitkiln::torch_ops {
namespace {

void linear(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  using torch::stable::detail::to;
  TorchTensor x = TorchTensor::take(stack[0]);
  const TorchTensor packed = TorchTensor::take(stack[1]);
  const TorchTensor bias = TorchTensor::take_optional(stack[2]);
  const api::Layout& layout = *api::bitkiln_private_find_layout(to<int64_t>(stack[3]));
  check_operands(layout, x, packed, bias, 1, layout.bytes);
  const api::Rows rows = evenly_spaced_rows(x, layout.blueprint.in_features());

  std::vector<int64_t> shape(x.shape().begin(), x.shape().end());
  shape.back() = layout.blueprint.out_features();
  TorchTensor y = TorchTensor::empty(shape, x.dtype(), x.device());
  if (rows.count > 0) {
    multiply(layout,
             {.packed = static_cast<const std::byte*>(packed.data()),
              .dtype = x.dtype(),
              .rows = rows.count,
              .x = x.data(),
              .x_stride = *rows.stride,
              .y = y.data(),
              .bias = bias.data(),
              .bias_dtype = bias ? bias.dtype() : DType::kF32,
              .weights_settled = to<bool>(stack[4])},
             x.device());
  }
  stack[0] = y.release();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bitkiln, library) {
  library.def("linear(Tensor x, Tensor packed, Tensor? bias, int layout, bool settled) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CPU, library) { library.impl("linear", &linear); }

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CUDA, library) { library.impl("linear", &linear); }

}  // namespace bitkiln::torch_ops
