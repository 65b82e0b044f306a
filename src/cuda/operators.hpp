#pragma once

#include "core/operator_calls.hpp"

// The standalone transforms on a GPU. Each only queues work on the stream.
namespace bitkiln::cuda {

struct Queue {
  int device = 0;
  void* stream = nullptr;
};

void hadamard(const HadamardCall& call, const Queue& queue);

// Pairs that are not permutations give NaN.
void rotate(const RotateCall& call, const Reals& y, const Queue& queue);

// The floats of workspace that rotate_backward needs.
int64_t rotate_backward_floats(const RotateCall& call, int device);
void rotate_backward(const RotateCall& call, const RotateGradients& gradients, float* workspace,
                     const Queue& queue);

// Contiguous rows of 16-bit floats, aligned to 16 bytes. The next layer starts reading its weights
// while this runs, which it cannot do behind torch's kernel.
struct NormCall {
  Reals x;
  const void* weight;
  void* y;
  int64_t rows;
  int64_t width;
  float epsilon;
};

void rms_norm(const NormCall& call, const Queue& queue);

}  // namespace bitkiln::cuda
