#pragma once

#include "cuda/kernels/ptx/pairs.cuh"

namespace bitkiln::cuda {

BITKILN_INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

template <Activation kKind>
BITKILN_INLINE float activated(float gate, float up, const ActivationArguments& settings) {
  if constexpr (kKind == Activation::kSilu) {
    return gate * sigmoid(gate) * up;
  } else if constexpr (kKind == Activation::kGelu) {
    return 0.5F * gate * (1 + erff(gate * 0.70710678F)) * up;
  } else if constexpr (kKind == Activation::kGeluTanh) {
    // (1 + tanh(x)) / 2 is sigmoid(2x), and the constant is 2·sqrt(2/π).
    return gate * sigmoid(1.59576912F * gate * (1 + 0.044715F * gate * gate)) * up;
  } else if constexpr (kKind == Activation::kRelu) {
    return (gate < 0 ? 0 : gate) * up;
  } else {
    static_assert(kKind == Activation::kClampedSwiglu);
    // Comparisons keep a NaN, which fminf would drop.
    const float limit = settings.limit;
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return gate * sigmoid(settings.alpha * gate) * (up + 1);
  }
}

}  // namespace bitkiln::cuda
