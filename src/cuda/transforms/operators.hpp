#pragma once

#include "backend/transform_calls.hpp"
#include "base/context.hpp"

// The standalone transforms on a GPU. Each only queues work on the stream.
namespace bitkiln::cuda {

void hadamard(const HadamardCall& call, const Context& context);

// Pairs that are not permutations give NaN.
void rotate(const RotateCall& call, const Reals& y, const Context& context);

// The floats of workspace that rotate_backward needs.
int64_t rotate_backward_floats(const RotateCall& call, int device);
void rotate_backward(const RotateCall& call, const RotateGradients& gradients, float* workspace,
                     const Context& context);

// Contiguous rows of 16-bit floats, aligned to 16 bytes. The next layer starts reading its weights
// while this runs, which it cannot do behind torch's kernel.
struct NormCall {
  Reals x;
  const void* weight;
  void* y;
  int64_t rows;
  int64_t width;
  float epsilon;
  const void* residual = nullptr;  // if given, x + residual is normalised, and is left in `sum`
  void* sum = nullptr;
};

void rms_norm(const NormCall& call, const Context& context);

}  // namespace bitkiln::cuda
