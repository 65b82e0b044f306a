#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>

#include "torch/packed_call.hpp"

namespace bitkiln::torch_ops {
namespace {

void check_routing(const TorchTensor& x, const TorchTensor& ids) {
  if ((ids.dtype() != DType::kI32 && ids.dtype() != DType::kI64) || ids.shape().size() != 2 ||
      !same_device(ids.device(), x.device())) {
    fail("the expert ids are {}, but must be int32 or int64 [M, top_k] beside x ({})",
         ids.describe(), x.describe());
  }
  const size_t rank = x.shape().size();
  if ((rank != 2 && rank != 3) ||
      !std::equal(x.shape().begin(), x.shape().end() - 1, ids.shape().begin())) {
    fail("x is {}, but must be [M, K] or [M, top_k, K] for expert ids of {}", x.describe(),
         ids.describe());
  }
}

void experts(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  using torch::stable::detail::to;
  TorchTensor x = TorchTensor::take(stack[0]);
  TorchTensor ids = TorchTensor::take(stack[1]);
  TorchTensor packed = TorchTensor::take(stack[2]);
  TorchTensor bias = TorchTensor::take_optional(stack[3]);
  const api::Layout& layout = *api::bitkiln_private_find_layout(to<int64_t>(stack[4]));
  if (packed.shape().size() != 2) fail("the packed experts are {}, not 2-D", packed.describe());
  const int64_t count = packed.shape()[0];
  const int64_t stride = round_up(layout.bytes, api::kExpertAlignment);
  check_operands(layout, x, packed, bias, count, stride);
  check_routing(x, ids);
  const api::Rows rows = evenly_spaced_rows(x, layout.blueprint.in_features());
  const int64_t tokens = ids.shape()[0];
  const int64_t top_k = ids.shape()[1];
  const int64_t out_features = layout.blueprint.out_features();

  if (!ids.is_contiguous()) ids = ids.copy_to(ids.device());
  const Routing routing{ids.data(), ids.dtype(), x.shape().size() == 2 ? top_k : 1, count, stride};
  TorchTensor y =
      TorchTensor::empty(std::array{tokens, top_k, out_features}, x.dtype(), x.device());
  if (ids.size() > 0) {
    multiply(layout,
             {.packed = static_cast<const std::byte*>(packed.data()),
              .dtype = x.dtype(),
              .rows = ids.size(),
              .x = x.data(),
              .x_stride = *rows.stride,
              .y = y.data(),
              .bias = bias ? bias.data() : nullptr,
              .bias_dtype = bias ? bias.dtype() : DType::kF32,
              .weights_settled = to<bool>(stack[5]),
              .routing = &routing},
             x.device());
  }
  stack[0] = y.release();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bitkiln, library) {
  library.def(
      "experts(Tensor x, Tensor ids, Tensor packed, Tensor? bias, int layout, bool settled) "
      "-> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CPU, library) { library.impl("experts", &experts); }

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CUDA, library) { library.impl("experts", &experts); }

}  // namespace bitkiln::torch_ops
