#include <algorithm>

#include "api/boundary.hpp"
#include "api/fused.hpp"
#include "cuda/linear/gated.hpp"
#include "cuda/transforms/operators.hpp"
#include "layer/checked_call.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

namespace {

cuda::Gating gating_of(const bitkiln_private_gating& gating) {
  if (gating.activation < 0 || gating.activation > static_cast<int>(Activation::kClampedSwiglu))
    fail("there is no activation {}", gating.activation);
  return {static_cast<Activation>(gating.activation),
          gating.alternates != 0,
          {gating.alpha, gating.limit}};
}

const Backend& backend_on_gpu(const LayerType& type) {
  if (!type.on_gpu()) fail("only a layer on a GPU applies an activation itself");
  return *type.backend;
}

cuda::Product product_of(CheckedCall& checked) {
  return {backend_on_gpu(checked.type()), checked.with_workspace()};
}

void check_route_weights(const bitkiln_tensor& weights, const bitkiln_tensor& ids) {
  if (weights.dtype != BITKILN_FLOAT32 || !is_contiguous(weights) ||
      shape_of(weights, "weights") != shape_of(ids, "ids") ||
      describe(weights.device) != describe(ids.device)) {
    fail("the weights are {} {} on {}, but must be contiguous float32 {} on {}",
         name_of(dtype_of(weights.dtype)), describe(shape_of(weights, "weights")),
         describe(weights.device), describe(shape_of(ids, "ids")), describe(ids.device));
  }
}

}  // namespace

// Compiles what any number of rows will need, if the layer can apply the activation.
BITKILN_PRIVATE bitkiln_status bitkiln_private_gated_prepare(bitkiln_layer_type type,
                                                             const bitkiln_private_gating* gating,
                                                             int32_t dtype, int32_t device,
                                                             int32_t routed, int32_t* can_gate) {
  return guard([&] {
    const Backend& backend = backend_on_gpu(find_layer_type(type));
    const DType x_type = dtype_of(static_cast<bitkiln_dtype>(dtype));
    const cuda::Target target = cuda::target_for(device);
    *can_gate = cuda::can_gate(backend, x_type, gating_of(*gating), target) ? 1 : 0;
    if (*can_gate == 0) return;
    std::vector<const cuda::Kernel*> kernels;
    for (const auto& source :
         gated_sources(backend, x_type, gating_of(*gating), routed != 0, target))
      kernels.push_back(&cuda::Kernel::of(source, device));
    cuda::Kernel::load_all(kernels);
  });
}

bitkiln_status bitkiln_private_gated_forward(const bitkiln_packed* packed, const bitkiln_tensor* x,
                                             const bitkiln_tensor* y,
                                             const bitkiln_private_gating* gating,
                                             const bitkiln_call* call, int64_t* workspace_bytes) {
  return guard([&] {
    CheckedCall checked(*packed, x, nullptr, y, call, /*is_gated=*/true);
    if (workspace_bytes != nullptr) {
      *workspace_bytes = checked.workspace_bytes();
    } else if (checked.has_rows()) {
      cuda::multiply_gated(product_of(checked), gating_of(*gating));
    }
  });
}

bitkiln_status bitkiln_private_mixture_forward(const bitkiln_private_mixture* mixture,
                                               const bitkiln_private_gating* gating,
                                               const bitkiln_call* call, int64_t* workspace_bytes) {
  return guard([&] {
    const auto& [gate_and_up, down, x, ids, weights, activated, outputs, y] = *mixture;
    CheckedCall first(*gate_and_up, x, ids, activated, call, /*is_gated=*/true);
    CheckedCall second(*down, activated, ids, outputs, call);
    check_route_weights(*weights, *ids);
    if (gate_and_up->weights->shape[0] != down->weights->shape[0]) {
      fail("there are {} experts' gates, but {} down projections", gate_and_up->weights->shape[0],
           down->weights->shape[0]);
    }
    if (ids->shape[1] == 0) fail("a mixture needs at least one route for each token");
    if (workspace_bytes != nullptr) {
      *workspace_bytes = std::max(first.workspace_bytes(), second.workspace_bytes());
    } else if (first.has_rows()) {
      cuda::multiply_mixture({product_of(first), product_of(second), gating_of(*gating),
                              static_cast<const float*>(weights->data), y->data, ids->shape[1],
                              y->shape[1]});
    }
  });
}

bitkiln_status bitkiln_private_gpu_rms_norm(void* x, const void* residual, const void* weight,
                                            void* y, void* sum, int32_t dtype, int64_t rows,
                                            int64_t width, float epsilon, int32_t device,
                                            void* stream) {
  return guard([&] {
    const Reals input{x, dtype_of(static_cast<bitkiln_dtype>(dtype))};
    cuda::rms_norm({input, weight, y, rows, width, epsilon, residual, sum}, {device, stream});
  });
}
