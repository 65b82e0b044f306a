#include "torch/packed_call.hpp"

#include "layer/rows.hpp"

namespace bitkiln::torch_ops {

bitkiln_layer_info info_of(bitkiln_layer_type type) {
  bitkiln_layer_info info;
  check(bitkiln_layer_type_info(type, &info));
  return info;
}

int64_t space_rows_evenly(TorchTensor& x, int64_t width) {
  const Rows rows = rows_of(std::ssize(x.shape()), x.shape().data(), x.strides(), width);
  if (!rows.stride) x = x.copy_to(x.device());
  return rows.count;
}

void multiply(const PackedOperands& operands, const bitkiln_tensor& x, const bitkiln_tensor* ids,
              const bitkiln_tensor& y) {
  const bitkiln_tensor weights = view_of(operands.weights);
  const bitkiln_tensor bias = operands.bias ? view_of(operands.bias) : bitkiln_tensor{};
  const bitkiln_packed packed{operands.type, &weights, operands.bias ? &bias : nullptr,
                              operands.settled ? 1 : 0};
  TorchCall call(&x);
  int64_t workspace_bytes = 0;
  check(bitkiln_packed_workspace_bytes(&packed, &x, ids, &y, call, &workspace_bytes));
  call.add_workspace(x.device, workspace_bytes);
  check(bitkiln_packed_forward(&packed, &x, ids, &y, call));
}

}  // namespace bitkiln::torch_ops
