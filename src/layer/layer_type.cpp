#include "layer/layer_type.hpp"

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <utility>

#include "base/hash.hpp"
#include "cpu/linear/backend.hpp"
#include "cuda/linear/backend.hpp"

namespace bitkiln {
namespace {

class Registry {
 public:
  const LayerType* find(int64_t id) const {
    const std::shared_lock lock(mutex_);
    const auto found = types_.find(id);
    return found == types_.end() ? nullptr : &found->second;
  }

  // Of two threads that add equal types, the first wins.
  const LayerType& add(LayerType type) {
    const int64_t id = type.id;
    const std::unique_lock lock(mutex_);
    return types_.try_emplace(id, std::move(type)).first->second;
  }

 private:
  mutable std::shared_mutex mutex_;
  std::unordered_map<int64_t, LayerType> types_;
};

// Never destroyed: other threads may still multiply, and the driver be gone, as the process exits.
Registry& registry() {
  static auto& instance = *new Registry;
  return instance;
}

int slot_multiple(int32_t device_type) {
  if (device_type == BITKILN_CPU) return cpu::kSlotMultiple;
  if (device_type == BITKILN_CUDA) return cuda::kSlotMultiple;
  fail("layers run on a CPU or a CUDA GPU, not on a device of type {}", device_type);
}

// Rounded activations have kernels only for regular units.
int ragged_grain(int32_t device_type, const LayerOptions& options) {
  if (options.activations != Activations::kExact) return 0;
  return device_type == BITKILN_CUDA ? cuda::kRaggedGrain : cpu::kRaggedGrain;
}

int64_t id_of(const std::string& key, int32_t device_type, const LayerOptions& options) {
  const std::string identity =
      text("{} {} {} {} {}", device_type, static_cast<int>(options.activations),
           options.batch_invariant, options.gate_and_up, key);
  // torch reserves the most negative integers for symbolic ones.
  return static_cast<int64_t>(hash_bytes(identity.data(), identity.size()) >> 2);
}

void check_host_memory(const LayerType& type, std::span<const std::byte> packed) {
  if (static_cast<int64_t>(packed.size()) != type.bytes) {
    fail("the packed weight has {} bytes, but its type has {}", packed.size(), type.bytes);
  }
}

}  // namespace

std::string LayerType::summary() const {
  return text("[{}, {}] in {} bytes ({})", blueprint.out_features(), blueprint.in_features(), bytes,
              blueprint.matrix.describe());
}

void LayerType::prepare(DType dtype, int device, bool routed) const {
  check_activations(dtype);
  routed ? backend->prepare_routed(dtype, device) : backend->prepare(dtype, device);
}

std::string LayerType::explain(int64_t rows, DType dtype, int device) const {
  check_activations(dtype);
  if (rows < 1) fail("no kernel runs for {} rows", rows);
  return backend->explain(rows, dtype, device);
}

const LayerType& layer_type_of(const Weight& weight, int32_t device_type,
                               const LayerOptions& options) {
  Blueprint blueprint =
      blueprint_of(weight, slot_multiple(device_type), ragged_grain(device_type, options));
  const std::string key = blueprint.key();
  const int64_t id = id_of(key, device_type, options);
  const LayerType* type = registry().find(id);
  if (type == nullptr) {
    auto backend = device_type == BITKILN_CUDA ? cuda::make_backend(blueprint, options)
                                               : cpu::make_backend(blueprint, options);
    const int64_t bytes = blueprint.matrix_offset + backend->matrix_bytes();
    type = &registry().add(
        {id, std::move(blueprint), options, device_type, std::move(backend), bytes});
  }
  if (type->blueprint.key() != key || type->options != options ||
      type->device_type != device_type) {
    fail("two different layer types have the hash {}", id);
  }
  return *type;
}

const LayerType& find_layer_type(int64_t id) {
  const LayerType* type = registry().find(id);
  if (type == nullptr) fail("this process knows no layer type {}", id);
  return *type;
}

void check_stackable(const LayerType& first, const LayerType& other, int64_t index) {
  if (other.id == first.id) return;
  fail("experts must share one shape and format, but expert 0 is {} and expert {} is {}",
       first.summary(), index, other.summary());
}

std::shared_ptr<std::byte> allocate_on_host(int64_t bytes) {
  void* block = std::aligned_alloc(kExpertAlignment, round_up(bytes, kExpertAlignment));
  if (block == nullptr) throw std::bad_alloc();
  return {static_cast<std::byte*>(block), std::free};
}

void pack(const LayerType& type, const Weight& weight, std::span<std::byte> packed,
          const Threads& threads) {
  check_host_memory(type, packed);
  const Lowered lowered = lower(weight, slot_multiple(type.device_type), threads,
                                ragged_grain(type.device_type, type.options));
  if (lowered.blueprint.key() != type.blueprint.key()) {
    fail("a weight cannot be packed as another weight's type");
  }
  const int64_t offset = type.blueprint.matrix_offset;
  if (offset > 0) std::memcpy(packed.data(), lowered.side_tables.data(), offset);
  type.backend->pack(lowered.matrix, packed.data() + offset, threads);
}

Weight unpack(const LayerType& type, std::span<const std::byte> packed, const Threads& threads) {
  check_host_memory(type, packed);
  const Matrix matrix = type.backend->unpack(packed.data() + type.blueprint.matrix_offset, threads);
  return raise(type.blueprint, packed.data(), matrix, threads);
}

}  // namespace bitkiln
