// For saving a model.

#include "api/boundary.hpp"
#include "api/checkpoint_handle.hpp"
#include "formats/writers/fingerprint.hpp"
#include "formats/writers/module_writer.hpp"
#include "formats/writers/safetensors_writer.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

BITKILN_PRIVATE bitkiln_status bitkiln_private_integer_scheme(const bitkiln_weight* weight,
                                                              const char** json) {
  return guard([&] { return_text(integer_scheme_of(weight->value).dump(), json); });
}

// Visits no tensor if the config cannot describe the weight.
BITKILN_PRIVATE bitkiln_status
bitkiln_private_write_module(const bitkiln_weight* weight, const char* config, const char* module,
                             void (*visit)(const char* name, const bitkiln_tensor* tensor)) {
  return guard([&] {
    const auto tensors = write_module(weight->value, Config::parse(config), module, own_threads());
    for (const auto& [name, tensor] : tensors.value_or(TensorMap{})) {
      const bitkiln_tensor view = view_of(tensor);
      visit(name.c_str(), &view);
    }
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_weight_fingerprint(const bitkiln_weight* weight,
                                                                  uint64_t* result) {
  return guard([&] { *result = fingerprint(weight->value); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_fingerprint(const void* data, int64_t bytes,
                                                           uint64_t* result) {
  return guard([&] { *result = fingerprint(data, bytes); });
}

// Unlike bitkiln_private_checkpoint_tensor, it gives no data, and so outlasts a change to the file.
BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_outline(
    const bitkiln_checkpoint* checkpoint, const char* name, bitkiln_tensor* outline) {
  return guard([&] {
    const auto found = checkpoint->value.tensors().find(name);
    if (found == checkpoint->value.tensors().end()) {
      fail<FormatError>("the checkpoint has no tensor {}", name);
    }
    *outline = view_of(found->second.outline);
  });
}

// Only the types and shapes of `outlines` are read.
BITKILN_PRIVATE bitkiln_status bitkiln_private_safetensors_create(const char* path,
                                                                  const char* const* names,
                                                                  const bitkiln_tensor* outlines,
                                                                  int64_t count,
                                                                  SafetensorsWriter** file) {
  return guard([&] {
    TensorMap tensors;
    for (int64_t i = 0; i < count; ++i) {
      const bitkiln_tensor& outline = outlines[i];
      tensors[names[i]] =
          Tensor::outline(dtype_of(outline.dtype), {outline.shape, outline.shape + outline.ndim});
    }
    *file = new SafetensorsWriter(path, tensors);
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_safetensors_append(SafetensorsWriter* file,
                                                                  const char* name,
                                                                  const void* data, int64_t bytes) {
  return guard([&] { file->append(name, data, bytes); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_safetensors_finish(SafetensorsWriter* file) {
  return guard([&] { file->finish(); });
}

BITKILN_PRIVATE void bitkiln_private_safetensors_free(SafetensorsWriter* file) { delete file; }
