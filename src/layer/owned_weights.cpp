#include "layer/owned_weights.hpp"

#include <algorithm>

#include "cuda/runtime/device.hpp"

namespace bitkiln {
namespace {

using Memory = std::shared_ptr<std::byte>;
using Weights = std::span<const Weight* const>;

const LayerType& common_type(Weights weights, bitkiln_device device, const LayerOptions& options) {
  const auto type_of = [&](size_t i) -> const LayerType& {
    return layer_type_of(*weights[i], device.type, options);
  };
  const LayerType& first = type_of(0);
  if (first.on_gpu()) cuda::device(device.index);  // fails before the work of packing
  for (int64_t i = 1; i < std::ssize(weights); ++i) check_stackable(first, type_of(i), i);
  return first;
}

// Those of several weights become float32, with zeros for any that has none.
Tensor joined_biases(Weights weights) {
  if (weights.size() == 1) return weights[0]->bias.clone();
  if (std::ranges::none_of(weights, [](auto* weight) { return bool{weight->bias}; })) return {};
  const int64_t size = weights[0]->out_features;
  Tensor biases = Tensor::zeros(DType::kF32, {std::ssize(weights) * size});
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    const Tensor own = weights[i]->bias.to_float();
    std::copy_n(own.data<float>(), own.size(), biases.mutable_data<float>() + i * size);
  }
  return biases;
}

}  // namespace

OwnedWeights::OwnedWeights(Weights weights, bool is_stack, bitkiln_device device,
                           const LayerOptions& options, const Threads& threads)
    : type_(common_type(weights, device, options)),
      device_(device),
      count_(std::ssize(weights)),
      biases_(joined_biases(weights)),
      memory_(type_.on_gpu() ? cuda::allocate(device.index, bytes()) : allocate_on_host(bytes())) {
  const Memory staging = type_.on_gpu() ? allocate_on_host(type_.bytes) : nullptr;
  for (int64_t i = 0; i < count_; ++i) {
    std::byte* place = memory_.get() + i * stride();
    pack(type_, *weights[i], {staging ? staging.get() : place, static_cast<size_t>(type_.bytes)},
         threads);
    if (staging) cuda::copy_to_device(device.index, place, staging.get(), type_.bytes);
  }
  weights_view_ = {memory_.get(),
                   device,
                   is_stack ? 2 : 1,
                   BITKILN_UINT8,
                   is_stack ? stack_shape_.data() : &type_.bytes,
                   nullptr};
  if (!biases_) return;
  std::byte* place = memory_.get() + count_ * stride();
  biases_view_ = view_of(biases_);
  biases_view_.data = place;
  biases_view_.device = device;
  if (staging) {
    cuda::copy_to_device(device.index, place, biases_.data(), biases_.bytes());
  } else {
    std::copy_n(biases_.data(), biases_.bytes(), place);
  }
}

int64_t OwnedWeights::bytes() const {
  return biases_ ? count_ * stride() + biases_.bytes() : (count_ - 1) * stride() + type_.bytes;
}

Weight OwnedWeights::unpacked(const Threads& threads) const {
  const Memory host = type_.on_gpu() ? allocate_on_host(type_.bytes) : memory_;
  if (type_.on_gpu()) cuda::copy_to_host(device_.index, host.get(), memory_.get(), type_.bytes);
  Weight weight = unpack(type_, {host.get(), static_cast<size_t>(type_.bytes)}, threads);
  weight.bias = biases_;
  return weight;
}

bitkiln_packed OwnedWeights::packed() const {
  return {type_.id, &weights_view_, biases_ ? &biases_view_ : nullptr,
          was_read_.load(std::memory_order_relaxed) ? 1 : 0};
}

int64_t OwnedWeights::workspace_bytes(const bitkiln_tensor* x, const bitkiln_tensor* ids,
                                      const bitkiln_tensor* y, const bitkiln_call* call) const {
  return CheckedCall(packed(), x, ids, y, call).workspace_bytes();
}

void OwnedWeights::multiply(const bitkiln_tensor* x, const bitkiln_tensor* ids,
                            const bitkiln_tensor* y, const bitkiln_call* call) const {
  const bitkiln_packed weights = packed();
  CheckedCall checked(weights, x, ids, y, call);
  checked.multiply();
  if (weights.settled == 0 && checked.has_rows()) was_read_.store(true, std::memory_order_relaxed);
}

}  // namespace bitkiln
