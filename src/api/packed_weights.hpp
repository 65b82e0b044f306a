#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "api/boundary.hpp"
#include "api/layout.hpp"

namespace bitkiln::api {

// What a layer or a stack of experts of the C API owns: each packed weight, then all their biases.
class PackedWeights {
 public:
  PackedWeights(std::span<const bitkiln_weight* const> weights, bitkiln_device device,
                const LayerOptions& options, const Threads& threads);

  const Layout& layout() const { return layout_; }
  bitkiln_device device() const { return device_; }
  int64_t bytes() const;

  // For a layer.
  Weight unpacked(const Threads& threads) const;

  // `ids` is null for a layer.
  int64_t workspace_bytes(const bitkiln_tensor* x, const bitkiln_tensor* ids,
                          const bitkiln_tensor* y, const bitkiln_call* call) const;
  void multiply(const bitkiln_tensor* x, const bitkiln_tensor* ids, const bitkiln_tensor* y,
                const bitkiln_call* call) const;

 private:
  struct CheckedCall;

  int64_t stride() const { return round_up(layout_.bytes, kExpertAlignment); }

  const Layout& layout_;
  bitkiln_device device_;
  int64_t count_;
  Tensor biases_;  // in host memory
  std::shared_ptr<std::byte> memory_;
  mutable std::atomic<bool> was_read_ = false;
};

}  // namespace bitkiln::api
