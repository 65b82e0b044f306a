#pragma once

#include "torch/runtime.hpp"

namespace bitkiln::torch_ops {

// The boxed kernel of bitkiln::hadamard.
void hadamard(StableIValue* stack, uint64_t arguments, uint64_t results);

}  // namespace bitkiln::torch_ops
