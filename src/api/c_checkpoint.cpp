#include "api/boundary.hpp"
#include "api/checkpoint_handle.hpp"
#include "weight/weight_ops.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

bitkiln_status bitkiln_checkpoint_open(const char* path, bitkiln_checkpoint** checkpoint) {
  return guard([&] {
    bitkiln_checkpoint*& slot = required(checkpoint, "the pointer for the checkpoint");
    slot = new bitkiln_checkpoint{Checkpoint(required_text(path, "path"))};
  });
}

int64_t bitkiln_checkpoint_module_count(const bitkiln_checkpoint* checkpoint) {
  return checkpoint ? std::ssize(checkpoint->value.modules()) : 0;
}

const char* bitkiln_checkpoint_module_name(const bitkiln_checkpoint* checkpoint, int64_t index) {
  if (index < 0 || index >= bitkiln_checkpoint_module_count(checkpoint)) return nullptr;
  return checkpoint->value.modules()[index].c_str();
}

bitkiln_status bitkiln_checkpoint_weight(const bitkiln_checkpoint* checkpoint, const char* module,
                                         bitkiln_weight** weight) {
  return guard([&] {
    const Checkpoint& source = required(checkpoint, "checkpoint").value;
    source.check_is_plain_layer(required_text(module, "module"));
    return_weight(source.read(module, own_threads()), weight);
  });
}

bitkiln_status bitkiln_checkpoint_shard(const bitkiln_checkpoint* checkpoint, const char* module,
                                        int32_t dim, int64_t start, int64_t stop,
                                        const bitkiln_threads* threads, bitkiln_weight** part) {
  return guard([&] {
    const Checkpoint& source = required(checkpoint, "checkpoint").value;
    source.check_is_plain_layer(required_text(module, "module"));
    return_weight(source.read(module, CallerThreads(threads), {.cut = Cut{dim, start, stop}}),
                  part);
  });
}

void bitkiln_checkpoint_free(bitkiln_checkpoint* checkpoint) { delete checkpoint; }

BITKILN_PRIVATE bitkiln_status
bitkiln_private_checkpoint_config(const bitkiln_checkpoint* checkpoint, const char** json) {
  return guard([&] { *json = checkpoint->value.config_json().c_str(); });
}

// Each is empty unless the model is a GGUF file.
BITKILN_PRIVATE bitkiln_status
bitkiln_private_checkpoint_gguf_file(const bitkiln_checkpoint* checkpoint, const char** path) {
  return guard([&] { *path = checkpoint->value.gguf().file.c_str(); });
}

BITKILN_PRIVATE bitkiln_status
bitkiln_private_checkpoint_gguf_config(const bitkiln_checkpoint* checkpoint, const char** json) {
  return guard([&] { *json = checkpoint->value.gguf().model_config.c_str(); });
}

// `files` are names within the directory.
BITKILN_PRIVATE bitkiln_status
bitkiln_private_checkpoint_open_files(const char* directory, const char* const* files,
                                      int64_t count, bitkiln_checkpoint** checkpoint) {
  return guard([&] {
    *checkpoint = new bitkiln_checkpoint{Checkpoint(directory, {files, files + count})};
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_check_config(const char* path) {
  return guard([&] { check_config_file(required_text(path, "path")); });
}

// Reads a module that must have the given size. Without codes, they are zeros that take no memory
// until they are touched. `cut` is null, or the dim, start and stop of a shard.
BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_read(
    const bitkiln_checkpoint* checkpoint, const char* module, int64_t in_features,
    int64_t out_features, int32_t without_codes, const int64_t* cut, bitkiln_weight** weight) {
  return guard([&] {
    ReadOptions options{in_features, out_features, without_codes != 0};
    if (cut != nullptr) options.cut = Cut{static_cast<int>(cut[0]), cut[1], cut[2]};
    Weight read = checkpoint->value.read(module, own_threads(), options);
    Tensor& words = read.codes.words;
    if (without_codes) words = Tensor::zeros(words.dtype(), words.shape());
    return_weight(std::move(read), weight);
  });
}

// Visits the names of one module's tensors or, for null, of all.
BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_tensor_names(
    const bitkiln_checkpoint* checkpoint, const char* module, void (*visit)(const char* name)) {
  return guard([&] {
    if (module == nullptr) {
      for (const auto& entry : checkpoint->value.tensors()) visit(entry.first.c_str());
    } else {
      for (const std::string& name : checkpoint->value.tensor_names(module)) visit(name.c_str());
    }
  });
}

// The view lives as long as the checkpoint, and need not be aligned.
BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_tensor(
    const bitkiln_checkpoint* checkpoint, const char* name, bitkiln_tensor* tensor) {
  return guard([&] {
    const auto found = checkpoint->value.tensors().find(name);
    if (found == checkpoint->value.tensors().end()) {
      fail<FormatError>("the checkpoint has no tensor {}", name);
    }
    found->second.check_unchanged();
    *tensor = view_of(found->second.outline);
    tensor->data = const_cast<std::byte*>(found->second.data);
  });
}

// Where a module is stored, as a JSON object. Nothing about its tensors is checked.
BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_place(
    const bitkiln_checkpoint* checkpoint, const char* module, const char** json) {
  return guard([&] {
    const Checkpoint::Place& place = checkpoint->value.place_of(module);
    return_text(text(R"({{"dense_name": {}, "expert": {}, "experts": {}, "is_transposed": {}}})",
                     Json::string(place.dense_name()).dump(), place.expert, place.experts,
                     place.is_transposed),
                json);
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_summary(
    const bitkiln_checkpoint* checkpoint, const char* module, const char** json) {
  return guard([&] {
    const ModuleSummary summary = checkpoint->value.summarize(module);
    // The scales of widened codes take up to three quarters of a bit for each.
    const int64_t scale_bytes = summary.in_features * summary.out_features * 3 / 32;
    const int64_t bytes = summary.is_widened() ? summary.code_bytes() + scale_bytes : summary.bytes;
    return_text(
        text(R"({{"format": "{}", "out_features": {}, "in_features": {}, "nbytes": {}, )"
             R"("has_bias": {}}})",
             summary.format, summary.out_features, summary.in_features, bytes, summary.has_bias),
        json);
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_is_router(
    const bitkiln_checkpoint* checkpoint, const char* module, int32_t* answer) {
  return guard([&] { *answer = checkpoint->value.is_router(module); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_may_stay_unused(
    const bitkiln_checkpoint* checkpoint, const char* name, int32_t* answer) {
  return guard([&] { *answer = checkpoint->value.may_stay_unused(name); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_is_transform_tensor(
    const bitkiln_checkpoint* checkpoint, const char* name, int32_t* answer) {
  return guard([&] { *answer = checkpoint->value.is_transform_tensor(name); });
}

BITKILN_PRIVATE bitkiln_status
bitkiln_private_checkpoint_check_nothing_is_left(const bitkiln_checkpoint* checkpoint) {
  return guard([&] { checkpoint->value.check_nothing_is_left(); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_check_is_plain_layer(
    const bitkiln_checkpoint* checkpoint, const char* module) {
  return guard([&] { checkpoint->value.check_is_plain_layer(module); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_weight_select_outputs(const bitkiln_weight* weight,
                                                                     const int32_t* outputs,
                                                                     int64_t count,
                                                                     bitkiln_weight** part) {
  return guard([&] {
    return_weight(select_outputs(weight->value, {outputs, outputs + count}), part);
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_weight_generalized(const bitkiln_weight* weight,
                                                                  const bitkiln_weight* other,
                                                                  bitkiln_weight** result) {
  return guard([&] { return_weight(generalized(weight->value, other->value), result); });
}

// What a quantization config says of a module, for a caller that has no tensors.
BITKILN_PRIVATE bitkiln_status bitkiln_private_module_settings(const char* config,
                                                               const char* module,
                                                               const char** json) {
  return guard([&] {
    const Settings found = Config::parse(config).settings(module);
    return_text(
        text(R"({{"skipped": {}, "method": "{}", "format": "{}", "bits": {}, "group_size": {}, )"
             R"("symmetric": {}, "float_codes": {}, "block": [{}, {}]}})",
             found.skipped, found.method, found.format, found.bits, found.group_size,
             found.symmetric.value_or(true), found.float_codes, found.block_channels,
             found.block_columns),
        json);
  });
}
