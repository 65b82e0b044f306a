#pragma once

#include "api/layout.hpp"
#include "api/rows.hpp"
#include "torch/runtime.hpp"

// What the operators that multiply by packed weights share.
namespace bitkiln::torch_ops {

// `packed` must hold `weights` weights, each `stride` bytes after the last, and `bias`, if present,
// as many rows. x must suit them.
void check_operands(const api::Layout& layout, const TorchTensor& x, const TorchTensor& packed,
                    const TorchTensor& bias, int64_t weights, int64_t stride);

// Replaces x with a copy if its rows are not contiguous and evenly spaced, so the stride is there.
api::Rows evenly_spaced_rows(TorchTensor& x, int64_t width);

// Runs `call` with torch's stream or threads, and a workspace from its allocator.
void multiply(const api::Layout& layout, Call call, bitkiln_device device);

}  // namespace bitkiln::torch_ops
