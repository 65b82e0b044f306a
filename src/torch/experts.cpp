#include <torch/csrc/stable/library.h>

#include <vector>

#include "torch/packed_call.hpp"

namespace bitkiln::torch_ops {
namespace {

void experts(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  using torch::stable::detail::to;
  TorchTensor x = TorchTensor::take(stack[0]);
  const Operand ids(stack[1]);
  const TorchTensor packed = TorchTensor::take(stack[2]);
  const TorchTensor bias = TorchTensor::take_optional(stack[3]);
  const auto type = to<int64_t>(stack[4]);
  const bitkiln_layer_info info = info_of(type);
  space_rows_evenly(x, info.in_features);

  std::vector<int64_t> shape(ids.shape().begin(), ids.shape().end());
  shape.push_back(info.out_features);
  TorchTensor y = TorchTensor::empty(shape, x.dtype(), x.device());
  multiply({type, packed, bias, to<bool>(stack[5])}, view_of(x), ids, view_of(y));
  stack[0] = y.release();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bitkiln, library) {
  library.def(
      "experts(Tensor x, Tensor ids, Tensor packed, Tensor? bias, int layer_type, bool settled) "
      "-> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CPU, library) { library.impl("experts", &experts); }

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CUDA, library) { library.impl("experts", &experts); }

}  // namespace bitkiln::torch_ops
