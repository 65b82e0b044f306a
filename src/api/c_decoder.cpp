// For python/bitkiln/_binding/decoder.py.

#include <memory>

#include "api/boundary.hpp"
#include "cpu/ops/executable.hpp"
#include "cuda/ops/executable.hpp"
#include "layer/layer_type.hpp"
#include "model/description.hpp"
#include "model/step.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

struct Decoder {
  model::Model model;
  bitkiln_device device;
};

BITKILN_PRIVATE bitkiln_status bitkiln_private_decoder_new(const char* description,
                                                           int32_t device_type, int32_t device,
                                                           Decoder** result) {
  return guard([&] {
    const auto find_type = [&](int64_t id) {
      const LayerType& type = find_layer_type(id);
      if (type.device_type != device_type) fail("a layer is packed for another kind of device");
      return model::PackedType{type.backend.get(), type.blueprint.in_features(),
                               type.blueprint.out_features(), type.bytes};
    };
    *result = new Decoder{model::read_model(description, find_type), {device_type, device}};
  });
}

BITKILN_PRIVATE void bitkiln_private_decoder_free(Decoder* decoder) { delete decoder; }

BITKILN_PRIVATE bitkiln_status bitkiln_private_decoder_warm(const Decoder* decoder,
                                                            const int64_t* rotary_widths,
                                                            int64_t tables, const char* arch,
                                                            cuda::WarmCounts* counts) {
  return guard([&] {
    const std::vector<ops::Step> steps =
        model::outline_steps(decoder->model, {rotary_widths, static_cast<size_t>(tables)});
    *counts = cuda::warm(
        arch, [&](const cuda::Target& target) { return cuda::kernels_of(steps, target); });
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_step_new(const Decoder* decoder,
                                                        const char* state_description,
                                                        const char* request_description,
                                                        std::byte* (*allocate)(int64_t),
                                                        ops::Executable** result) {
  return guard([&] {
    const auto allocate_or_fail = [&](int64_t bytes) {
      std::byte* memory = allocate(bytes);
      if (memory == nullptr) fail("cannot allocate {} bytes for a step", bytes);
      return memory;
    };
    const model::Model& model = decoder->model;
    const model::State state = model::read_state(state_description, model);
    const model::Request request = model::read_request(request_description, model, state);
    const ops::Step step = model::make_step(model, state, request, allocate_or_fail);
    *result = decoder->device.type == BITKILN_CUDA
                  ? cuda::make_executable(step, decoder->device.index, allocate_or_fail).release()
                  : cpu::make_executable(step).release();
  });
}

BITKILN_PRIVATE void bitkiln_private_step_free(ops::Executable* step) { delete step; }

BITKILN_PRIVATE bitkiln_status bitkiln_private_step_run(ops::Executable* step,
                                                        const bitkiln_threads* threads,
                                                        void* stream) {
  return guard([&] { step->run(CallerThreads(threads), stream); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_step_describe(const ops::Executable* step,
                                                             const char** result) {
  return guard([&] { return_text(step->describe(), result); });
}
