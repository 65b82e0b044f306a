#include "api/boundary.hpp"
#include "api/checkpoint_handle.hpp"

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
    return_weight(source.read(required_text(module, "module"), own_threads()), weight);
  });
}

bitkiln_status bitkiln_checkpoint_shard(const bitkiln_checkpoint* checkpoint, const char* module,
                                        int32_t dim, int64_t start, int64_t stop,
                                        const bitkiln_threads* threads, bitkiln_weight** part) {
  return guard([&] {
    const Checkpoint& source = required(checkpoint, "checkpoint").value;
    return_weight(source.read(required_text(module, "module"), CallerThreads(threads),
                              {.cut = Cut{dim, start, stop}}),
                  part);
  });
}

void bitkiln_checkpoint_free(bitkiln_checkpoint* checkpoint) { delete checkpoint; }

BITKILN_PRIVATE bitkiln_status
bitkiln_private_checkpoint_config(const bitkiln_checkpoint* checkpoint, const char** json) {
  return guard([&] { *json = checkpoint->value.config_json().c_str(); });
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
    *tensor = view_of(found->second.outline);
    tensor->data = const_cast<std::byte*>(found->second.data);
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_checkpoint_module_bytes(
    const bitkiln_checkpoint* checkpoint, const char* module, int64_t* bytes) {
  return guard([&] { *bytes = checkpoint->value.summarize(module).bytes; });
}
