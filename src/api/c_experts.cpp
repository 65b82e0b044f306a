#include "api/boundary.hpp"
#include "layer/owned_weights.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

struct bitkiln_experts : OwnedWeights {
  using OwnedWeights::OwnedWeights;
};

bitkiln_status bitkiln_experts_create(const bitkiln_weight* const* weights, int64_t count,
                                      bitkiln_device device, const bitkiln_options* options,
                                      const bitkiln_threads* threads, bitkiln_experts** experts) {
  return guard([&] {
    bitkiln_experts*& slot = required(experts, "the pointer for the experts");
    if (count < 1) fail("a stack needs at least one expert, not {}", count);
    std::vector<const Weight*> all;
    for (const bitkiln_weight* weight : std::span(&required(weights, "weights"), count))
      all.push_back(&required(weight, "weight").value);
    slot = new bitkiln_experts(all, /*is_stack=*/true, device, options_of(options),
                               CallerThreads(threads));
  });
}

int64_t bitkiln_experts_nbytes(const bitkiln_experts* experts) {
  return experts ? experts->bytes() : 0;
}

bitkiln_status bitkiln_experts_workspace_bytes(const bitkiln_experts* experts,
                                               const bitkiln_tensor* x, const bitkiln_tensor* ids,
                                               const bitkiln_tensor* y, const bitkiln_call* call,
                                               int64_t* bytes) {
  return guard([&] {
    required(bytes, "the pointer for the size") =
        required(experts, "experts").workspace_bytes(x, &required(ids, "ids"), y, call);
  });
}

bitkiln_status bitkiln_experts_forward(const bitkiln_experts* experts, const bitkiln_tensor* x,
                                       const bitkiln_tensor* ids, const bitkiln_tensor* y,
                                       const bitkiln_call* call) {
  return guard([&] { required(experts, "experts").multiply(x, &required(ids, "ids"), y, call); });
}

bitkiln_status bitkiln_experts_prepare(const bitkiln_experts* experts, bitkiln_dtype dtype) {
  return guard([&] {
    const bitkiln_experts& stack = required(experts, "experts");
    stack.type().prepare(dtype_of(dtype), stack.device().index, /*routed=*/true);
  });
}

void bitkiln_experts_free(bitkiln_experts* experts) { delete experts; }
