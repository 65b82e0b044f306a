#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <span>

#include "layer/checked_call.hpp"

namespace bitkiln {

// A layer or a stack of experts in memory of its own: each packed weight, then all their biases.
class OwnedWeights {
 public:
  OwnedWeights(std::span<const Weight* const> weights, bool is_stack, bitkiln_device device,
               const LayerOptions& options, const Threads& threads);

  const LayerType& type() const { return type_; }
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
  int64_t stride() const { return type_.expert_stride(); }
  bitkiln_packed packed() const;

  const LayerType& type_;
  bitkiln_device device_;
  int64_t count_;
  Tensor biases_;  // in host memory
  std::shared_ptr<std::byte> memory_;
  std::array<int64_t, 2> stack_shape_{count_, stride()};
  bitkiln_tensor weights_view_{};
  bitkiln_tensor biases_view_{};
  mutable std::atomic<bool> was_read_ = false;
};

}  // namespace bitkiln
