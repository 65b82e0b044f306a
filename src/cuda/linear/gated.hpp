#pragma once

#include <vector>

#include "cuda/linear/backend.hpp"
#include "cuda/linear/launch_sequence.hpp"

// The decoder's fused MLP and experts, for engines that run the rest of a model themselves.
namespace bitkiln::cuda {

struct Gating {
  Activation activation = Activation::kSilu;
  bool alternates = false;  // or else the gates come first, and the layer's options must say so
  ActivationArguments settings{};
};

// `backend` is one that make_backend() made.
struct Product {
  const Backend& backend;
  const Call& call;
};

// Batch-invariant layers cannot, nor those with a transform of their outputs.
bool can_gate(const Backend& backend, DType dtype, const Gating& gating, const Target& target);

std::vector<KernelSource> gated_sources(const Backend& backend, DType dtype, const Gating& gating,
                                        bool routed, const Target& target);

// The call's y has half of the layer's outputs.
void multiply_gated(const Product& product, const Gating& gating);

struct MixtureCall {
  Product gate_and_up;
  Product down;  // takes the first product's y, with the same routes and workspace
  Gating gating;
  const float* weights;  // [tokens, top_k]
  void* y;               // [tokens, width]: the weighted sum of the second product's y
  int64_t top_k;
  int64_t width;
};

void multiply_mixture(const MixtureCall& mixture);

}  // namespace bitkiln::cuda
