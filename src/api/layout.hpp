#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "bitkiln/bitkiln.h"
#include "core/backend.hpp"
#include "core/error.hpp"

namespace bitkiln::api {

// A stack of experts pads each packed weight to a multiple of this.
constexpr int64_t kExpertAlignment = 256;

// How a packed weight is laid out, and the kernels that read it. Equal layers share one Layout,
// which lives as long as the process, so nothing that refers to one can dangle.
struct Layout {
  int64_t id = 0;  // a hash of the next three fields: the same in every process
  Blueprint blueprint;
  LayerOptions options;
  int32_t device_type = BITKILN_CPU;
  std::unique_ptr<Backend> backend;
  int64_t bytes = 0;  // of a packed weight: the side tables, then the backend's matrix

  bool on_gpu() const { return device_type == BITKILN_CUDA; }
  int64_t alignment() const { return on_gpu() ? 256 : 64; }

  void check_activations(DType dtype) const {
    if (dtype == DType::kF16 || dtype == DType::kBF16) return;
    if (dtype == DType::kF32 && !on_gpu()) return;
    fail("x is {}, but must be {}", name_of(dtype),
         on_gpu() ? "float16 or bfloat16 on a GPU" : "float32, float16 or bfloat16");
  }

  void prepare(DType dtype, int device, bool routed = false) const;
  std::string explain(int64_t rows, DType dtype, int device) const;
};

// Does not read the weight's codes.
const Layout& layout_for(const Weight& weight, int32_t device_type, const LayerOptions& options);

// Throws if this process has made no such layout. The torch operators' library calls it too.
extern "C" BITKILN_API const Layout* bitkiln_private_find_layout(int64_t id);

// `packed` is host memory of layout.bytes, and `layout` is layout_for(weight).
void pack(const Layout& layout, const Weight& weight, std::span<std::byte> packed,
          const Threads& threads);

// The weight that was packed, less its bias.
Weight unpack(const Layout& layout, std::span<const std::byte> packed, const Threads& threads);

}  // namespace bitkiln::api
