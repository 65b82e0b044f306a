#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "backend/backend.hpp"
#include "base/error.hpp"
#include "bitkiln/bitkiln.h"

namespace bitkiln {

// A stack of experts pads each packed weight to a multiple of this.
constexpr int64_t kExpertAlignment = 256;

// How a packed weight is laid out, and the kernels that read it. Equal layers share one LayerType,
// which lives as long as the process, so nothing that refers to one can dangle.
struct LayerType {
  int64_t id = 0;  // a hash of the next three fields: the same in every process
  Blueprint blueprint;
  LayerOptions options;
  int32_t device_type = BITKILN_CPU;
  std::unique_ptr<Backend> backend;
  int64_t bytes = 0;  // of a packed weight: the side tables, then the backend's matrix

  bool on_gpu() const { return device_type == BITKILN_CUDA; }
  int64_t expert_stride() const { return round_up(bytes, kExpertAlignment); }
  int64_t alignment() const { return on_gpu() ? 256 : 64; }

  void check_activations(DType dtype) const {
    if (dtype == DType::kF16 || dtype == DType::kBF16) return;
    if (dtype == DType::kF32 && !on_gpu()) return;
    fail("x is {}, but must be {}", name_of(dtype),
         on_gpu() ? "float16 or bfloat16 on a GPU" : "float32, float16 or bfloat16");
  }

  std::string summary() const;  // for messages
  void prepare(DType dtype, int device, bool routed = false) const;
  std::string explain(int64_t rows, DType dtype, int device) const;
};

// Does not read the weight's codes.
const LayerType& layer_type_of(const Weight& weight, int32_t device_type,
                               const LayerOptions& options);

// Throws if this process has not asked for that type.
const LayerType& find_layer_type(int64_t id);

// Throws unless expert `index`, of type `other`, can be in a stack whose first is of type `first`.
void check_stackable(const LayerType& first, const LayerType& other, int64_t index);

// Aligned for packed weights.
std::shared_ptr<std::byte> allocate_on_host(int64_t bytes);

// `packed` is host memory of type.bytes, and `type` is layer_type_of(weight).
void pack(const LayerType& type, const Weight& weight, std::span<std::byte> packed,
          const Threads& threads);

// The weight that was packed, less its bias.
Weight unpack(const LayerType& type, std::span<const std::byte> packed, const Threads& threads);

}  // namespace bitkiln
