#include "api/layout.hpp"

#include <xxhash.h>

#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <utility>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

namespace bitkiln::api {
namespace {

class Registry {
 public:
  const Layout* find(int64_t id) const {
    const std::shared_lock lock(mutex_);
    const auto found = layouts_.find(id);
    return found == layouts_.end() ? nullptr : &found->second;
  }

  // Of two threads that add equal layouts, the first wins.
  const Layout& add(Layout layout) {
    const int64_t id = layout.id;
    const std::unique_lock lock(mutex_);
    return layouts_.try_emplace(id, std::move(layout)).first->second;
  }

 private:
  mutable std::shared_mutex mutex_;
  std::unordered_map<int64_t, Layout> layouts_;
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
  return static_cast<int64_t>(XXH3_64bits(identity.data(), identity.size()) >> 2);
}

void check_host_memory(const Layout& layout, std::span<const std::byte> packed) {
  if (static_cast<int64_t>(packed.size()) != layout.bytes) {
    fail("the packed weight has {} bytes, but its layout has {}", packed.size(), layout.bytes);
  }
}

}  // namespace

void Layout::prepare(DType dtype, int device, bool routed) const {
  check_activations(dtype);
  routed ? backend->prepare_routed(dtype, device) : backend->prepare(dtype, device);
}

std::string Layout::explain(int64_t rows, DType dtype, int device) const {
  check_activations(dtype);
  if (rows < 1) fail("no kernel runs for {} rows", rows);
  return backend->explain(rows, dtype, device);
}

const Layout& layout_for(const Weight& weight, int32_t device_type, const LayerOptions& options) {
  Blueprint blueprint =
      blueprint_of(weight, slot_multiple(device_type), ragged_grain(device_type, options));
  const std::string key = blueprint.key();
  const int64_t id = id_of(key, device_type, options);
  const Layout* layout = registry().find(id);
  if (layout == nullptr) {
    auto backend = device_type == BITKILN_CUDA ? cuda::make_backend(blueprint, options)
                                               : cpu::make_backend(blueprint, options);
    const int64_t bytes = blueprint.matrix_offset + backend->matrix_bytes();
    layout = &registry().add(
        {id, std::move(blueprint), options, device_type, std::move(backend), bytes});
  }
  if (layout->blueprint.key() != key || layout->options != options ||
      layout->device_type != device_type) {
    fail("two different layouts have the hash {}", id);
  }
  return *layout;
}

const Layout* bitkiln_private_find_layout(int64_t id) {
  const Layout* layout = registry().find(id);
  if (layout == nullptr) fail("this process has packed no layer with the layout {}", id);
  return layout;
}

void pack(const Layout& layout, const Weight& weight, std::span<std::byte> packed,
          const Threads& threads) {
  check_host_memory(layout, packed);
  const Lowered lowered = lower(weight, slot_multiple(layout.device_type), threads,
                                ragged_grain(layout.device_type, layout.options));
  if (lowered.blueprint.key() != layout.blueprint.key()) {
    fail("a weight cannot be packed in another weight's layout");
  }
  const int64_t offset = layout.blueprint.matrix_offset;
  if (offset > 0) std::memcpy(packed.data(), lowered.side_tables.data(), offset);
  layout.backend->pack(lowered.matrix, packed.data() + offset, threads);
}

Weight unpack(const Layout& layout, std::span<const std::byte> packed, const Threads& threads) {
  check_host_memory(layout, packed);
  const Matrix matrix =
      layout.backend->unpack(packed.data() + layout.blueprint.matrix_offset, threads);
  return raise(layout.blueprint, packed.data(), matrix, threads);
}

}  // namespace bitkiln::api
