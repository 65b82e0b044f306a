#pragma once

#include "bitkiln/bitkiln.h"

// The GPU's fused operations, which only our own torch operators call. Where a function has
// `workspace_bytes` and that is not null, it only gives that size.
extern "C" {

struct bitkiln_private_gating {
  int32_t activation;  // a bitkiln::Activation
  int32_t alternates;
  float alpha;
  float limit;
};

struct bitkiln_private_mixture {
  const bitkiln_packed* gate_and_up;
  const bitkiln_packed* down;
  const bitkiln_tensor* x;          // [M, K] or [M, top_k, K]
  const bitkiln_tensor* ids;        // [M, top_k]
  const bitkiln_tensor* weights;    // the same, in float32
  const bitkiln_tensor* activated;  // [M, top_k, the inputs of `down`]
  const bitkiln_tensor* outputs;    // [M, top_k, N]
  const bitkiln_tensor* y;          // [M, N]
};

BITKILN_API bitkiln_status bitkiln_private_gated_forward(
    const bitkiln_packed* packed, const bitkiln_tensor* x, const bitkiln_tensor* y,
    const bitkiln_private_gating* gating, const bitkiln_call* call, int64_t* workspace_bytes);

BITKILN_API bitkiln_status bitkiln_private_mixture_forward(const bitkiln_private_mixture* mixture,
                                                           const bitkiln_private_gating* gating,
                                                           const bitkiln_call* call,
                                                           int64_t* workspace_bytes);

// All arrays are contiguous. `residual` and `sum` may both be null.
BITKILN_API bitkiln_status bitkiln_private_gpu_rms_norm(void* x, const void* residual,
                                                        const void* weight, void* y, void* sum,
                                                        int32_t dtype, int64_t rows, int64_t width,
                                                        float epsilon, int32_t device,
                                                        void* stream);
}
