#include <torch/csrc/stable/library.h>

#include <vector>

#include "torch/packed_call.hpp"

extern "C" bitkiln_status bitkiln_private_expanded_shape(bitkiln_layer_type type, int64_t* shape);
extern "C" bitkiln_status bitkiln_private_expand(bitkiln_layer_type type,
                                                 const bitkiln_tensor* packed,
                                                 const bitkiln_tensor* dense, void* stream);
extern "C" bitkiln_status bitkiln_private_look_up(bitkiln_layer_type type,
                                                  const bitkiln_tensor* packed,
                                                  const bitkiln_tensor* ids,
                                                  const bitkiln_tensor* y,
                                                  const bitkiln_call* call);

namespace bitkiln::torch_ops {
namespace {

// A packed weight as a dense [N, K] of the type of `like`, or a stack as [experts, N, K]. Any
// transforms of the inputs and outputs are left out.
void expand(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const TorchTensor packed = TorchTensor::take(stack[0]);
  const TorchTensor like = TorchTensor::take(stack[1]);
  const auto type = torch::stable::detail::to<int64_t>(stack[2]);
  std::vector<int64_t> shape(2);
  check(bitkiln_private_expanded_shape(type, shape.data()));
  if (packed.shape().size() == 2) shape.insert(shape.begin(), packed.shape().front());
  TorchTensor dense = TorchTensor::empty(shape, like.dtype(), packed.device());
  const bitkiln_tensor source = view_of(packed);
  const bitkiln_tensor result = view_of(dense);
  const bool on_gpu = source.device.type == BITKILN_CUDA;
  check(bitkiln_private_expand(type, &source, &result,
                               on_gpu ? current_stream(source.device.index) : nullptr));
  stack[0] = dense.release();
}

// The rows of a packed weight that the ids name, in the type of `like`.
void look_up(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const Operand ids(stack[0]);
  const TorchTensor packed = TorchTensor::take(stack[1]);
  const TorchTensor like = TorchTensor::take(stack[2]);
  const auto type = torch::stable::detail::to<int64_t>(stack[3]);
  std::vector<int64_t> shape(ids.shape().begin(), ids.shape().end());
  shape.push_back(info_of(type).in_features);
  TorchTensor rows = TorchTensor::empty(shape, like.dtype(), packed.device());
  const bitkiln_tensor source = view_of(packed);
  const bitkiln_tensor result = view_of(rows);
  const TorchCall call(&source);
  check(bitkiln_private_look_up(type, &source, ids, &result, call));
  stack[0] = rows.release();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bitkiln, library) {
  library.def("expand(Tensor packed, Tensor like, int layer_type) -> Tensor");
  library.def("look_up(Tensor ids, Tensor packed, Tensor like, int layer_type) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CPU, library) { library.impl("look_up", &look_up); }

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CUDA, library) {
  library.impl("expand", &expand);
  library.impl("look_up", &look_up);
}

}  // namespace bitkiln::torch_ops
