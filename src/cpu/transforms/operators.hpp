#pragma once

#include "backend/transform_calls.hpp"
#include "base/threads.hpp"
#include "cpu/runtime/dispatch.hpp"

// The standalone transforms. Their results do not depend on the number of threads.
namespace bitkiln::cpu {

void hadamard(const Kernels& kernels, const HadamardCall& call, const Threads& threads);

// These two throw, having written nothing, unless each group of the pairs is a permutation.
void rotate(const Kernels& kernels, const RotateCall& call, const Reals& y, const Threads& threads);
void rotate_backward(const Kernels& kernels, const RotateCall& call,
                     const RotateGradients& gradients, const Threads& threads);

}  // namespace bitkiln::cpu
