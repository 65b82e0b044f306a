#include "api/boundary.hpp"
#include "layer/owned_weights.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

struct bitkiln_linear : OwnedWeights {
  using OwnedWeights::OwnedWeights;
};

bitkiln_status bitkiln_linear_create(const bitkiln_weight* weight, bitkiln_device device,
                                     const bitkiln_options* options, const bitkiln_threads* threads,
                                     bitkiln_linear** linear) {
  return guard([&] {
    bitkiln_linear*& slot = required(linear, "the pointer for the layer");
    const Weight* only = &required(weight, "weight").value;
    slot = new bitkiln_linear({&only, 1}, /*is_stack=*/false, device, options_of(options),
                              CallerThreads(threads));
  });
}

int64_t bitkiln_linear_in_features(const bitkiln_linear* linear) {
  return linear ? linear->type().blueprint.in_features() : 0;
}

int64_t bitkiln_linear_out_features(const bitkiln_linear* linear) {
  return linear ? linear->type().blueprint.out_features() : 0;
}

int64_t bitkiln_linear_nbytes(const bitkiln_linear* linear) { return linear ? linear->bytes() : 0; }

bitkiln_status bitkiln_linear_workspace_bytes(const bitkiln_linear* linear, const bitkiln_tensor* x,
                                              const bitkiln_tensor* y, const bitkiln_call* call,
                                              int64_t* bytes) {
  return guard([&] {
    required(bytes, "the pointer for the size") =
        required(linear, "linear").workspace_bytes(x, nullptr, y, call);
  });
}

bitkiln_status bitkiln_linear_forward(const bitkiln_linear* linear, const bitkiln_tensor* x,
                                      const bitkiln_tensor* y, const bitkiln_call* call) {
  return guard([&] { required(linear, "linear").multiply(x, nullptr, y, call); });
}

bitkiln_status bitkiln_linear_prepare(const bitkiln_linear* linear, bitkiln_dtype dtype) {
  return guard([&] {
    const bitkiln_linear& layer = required(linear, "linear");
    layer.type().prepare(dtype_of(dtype), layer.device().index);
  });
}

bitkiln_status bitkiln_linear_explain(const bitkiln_linear* linear, int64_t rows,
                                      bitkiln_dtype dtype, const char** explanation) {
  return guard([&] {
    const bitkiln_linear& layer = required(linear, "linear");
    return_text(layer.type().explain(rows, dtype_of(dtype), layer.device().index), explanation);
  });
}

bitkiln_status bitkiln_linear_weight(const bitkiln_linear* linear, const bitkiln_threads* threads,
                                     bitkiln_weight** weight) {
  return guard(
      [&] { return_weight(required(linear, "linear").unpacked(CallerThreads(threads)), weight); });
}

void bitkiln_linear_free(bitkiln_linear* linear) { delete linear; }
