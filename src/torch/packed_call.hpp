#pragma once

#include "torch/c_api.hpp"

// What the operators that multiply by packed weights share.
namespace bitkiln::torch_ops {

struct PackedOperands {
  bitkiln_layer_type type;
  const TorchTensor& weights;
  const TorchTensor& bias;  // may be absent
  bool settled;
};

bitkiln_layer_info info_of(bitkiln_layer_type type);

// Replaces x with a copy unless its rows are contiguous and evenly spaced. Returns their number.
int64_t space_rows_evenly(TorchTensor& x, int64_t width);

// Runs on torch's stream or threads, with a workspace from its allocator. `ids` may be null.
void multiply(const PackedOperands& operands, const bitkiln_tensor& x, const bitkiln_tensor* ids,
              const bitkiln_tensor& y);

}  // namespace bitkiln::torch_ops
