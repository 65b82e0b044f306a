#include "api/packed_weights.hpp"

#include <algorithm>
#include <cstdlib>
#include <new>

#include "api/rows.hpp"
#include "cuda/device.hpp"

namespace bitkiln::api {
namespace {

using Memory = std::shared_ptr<std::byte>;
using Weights = std::span<const bitkiln_weight* const>;

Memory allocate_on_host(int64_t bytes) {
  void* block = std::aligned_alloc(kExpertAlignment, round_up(bytes, kExpertAlignment));
  if (block == nullptr) throw std::bad_alloc();
  return {static_cast<std::byte*>(block), std::free};
}

const Layout& common_layout(Weights weights, bitkiln_device device, const LayerOptions& options) {
  const auto layout_of = [&](size_t i) -> const Layout& {
    return layout_for(required(weights[i], "weight").value, device.type, options);
  };
  const auto summary = [](const Layout& layout) {
    const Blueprint& blueprint = layout.blueprint;
    return text("[{}, {}] in {} bytes ({})", blueprint.out_features(), blueprint.in_features(),
                layout.bytes, blueprint.matrix.describe());
  };
  const Layout& first = layout_of(0);
  if (first.on_gpu()) cuda::device(device.index);  // fails before the work of packing
  for (size_t i = 1; i < weights.size(); ++i) {
    if (const Layout& other = layout_of(i); other.id != first.id) {
      fail("experts must share one shape and format, but expert 0 is {} and expert {} is {}",
           summary(first), i, summary(other));
    }
  }
  return first;
}

// Those of several weights become float32, with zeros for any that has none.
Tensor joined_biases(Weights weights) {
  if (weights.size() == 1) return weights[0]->value.bias.clone();
  if (std::ranges::none_of(weights, [](auto* weight) { return bool{weight->value.bias}; }))
    return {};
  const int64_t size = weights[0]->value.out_features;
  Tensor biases = Tensor::zeros(DType::kF32, {std::ssize(weights) * size});
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    const Tensor own = weights[i]->value.bias.to_float();
    std::copy_n(own.data<float>(), own.size(), biases.mutable_data<float>() + i * size);
  }
  return biases;
}

void check_place(const bitkiln_tensor& tensor, std::string_view name, bitkiln_device device) {
  if (tensor.device.type != device.type ||
      (device.type == BITKILN_CUDA && tensor.device.index != device.index)) {
    fail("{} is on {}, but the layer is on {}", name, describe(tensor.device), describe(device));
  }
  check_aligned(tensor, name);
}

// Returns the shape of the ids.
Shape check_ids(const bitkiln_tensor& ids, const Shape& x, bitkiln_device device) {
  Shape shape = shape_of(ids, "ids");
  check_place(ids, "ids", device);
  if ((ids.dtype != BITKILN_INT32 && ids.dtype != BITKILN_INT64) || shape.size() != 2 ||
      !is_contiguous(ids)) {
    fail("ids is {} {}, but must be contiguous int32 or int64 [M, top_k]",
         name_of(dtype_of(ids.dtype)), describe(shape));
  }
  if (x.size() < 2 || x.size() > 3 || !std::equal(x.begin(), x.end() - 1, shape.begin())) {
    fail("x is {}, but must be [M, K] or [M, top_k, K] for ids of {}", describe(x),
         describe(shape));
  }
  return shape;
}

}  // namespace

// All of a call but its workspace. It may have no rows.
struct PackedWeights::CheckedCall {
  const Layout& layout;
  bitkiln_call given;
  CallerThreads threads;
  Routing routing;
  Call call;

  CheckedCall(const PackedWeights& weights, const bitkiln_tensor& x, const bitkiln_tensor* ids,
              const bitkiln_tensor& y, const bitkiln_call* settings)
      : layout(weights.layout_),
        given(settings != nullptr ? *settings : bitkiln_call{}),
        threads(given.threads) {
    Shape shape = shape_of(x, "x");
    const Shape y_shape = shape_of(y, "y");
    const DType dtype = dtype_of(x.dtype);
    layout.check_activations(dtype);
    check_place(x, "x", weights.device_);
    check_place(y, "y", weights.device_);
    Rows rows = rows_of(x.ndim, x.shape, x.strides, layout.blueprint.in_features());
    if (rows.count > 0 && !rows.stride) fail("the rows of x must be contiguous and evenly spaced");
    if (ids != nullptr) {
      shape = check_ids(*ids, shape, weights.device_);
      routing = {ids->data, dtype_of(ids->dtype), x.ndim == 2 ? shape[1] : 1, weights.count_,
                 weights.stride()};
      rows.count = shape[0] * shape[1];
    } else {
      shape.pop_back();
    }
    shape.push_back(layout.blueprint.out_features());
    if (y_shape != shape || y.dtype != x.dtype) {
      fail("y is {} {}, but must be {} {}", name_of(dtype_of(y.dtype)), describe(y_shape),
           name_of(dtype), describe(shape));
    }
    if (!is_contiguous(y)) fail("y must be contiguous");
    const Tensor& biases = weights.biases_;
    call = {.packed = weights.memory_.get(),
            .dtype = dtype,
            .rows = rows.count,
            .x = x.data,
            .x_stride = rows.stride.value_or(0),
            .y = y.data,
            .bias = biases ? weights.memory_.get() + weights.count_ * weights.stride() : nullptr,
            .bias_dtype = biases ? biases.dtype() : DType::kF32,
            .threads = &threads,
            .device = weights.device_.index,
            .stream = given.stream,
            .weights_settled = weights.was_read_.load(std::memory_order_relaxed),
            .routing = ids != nullptr ? &routing : nullptr};
  }

  // With room to align whatever address the caller gives.
  int64_t workspace_bytes() const {
    const int64_t bytes = call.rows == 0 ? 0 : layout.backend->workspace_bytes(call);
    return bytes == 0 ? 0 : bytes + layout.alignment();
  }
};

PackedWeights::PackedWeights(Weights weights, bitkiln_device device, const LayerOptions& options,
                             const Threads& threads)
    : layout_(common_layout(weights, device, options)),
      device_(device),
      count_(std::ssize(weights)),
      biases_(joined_biases(weights)),
      memory_(layout_.on_gpu() ? cuda::allocate(device.index, bytes())
                               : allocate_on_host(bytes())) {
  const Memory staging = layout_.on_gpu() ? allocate_on_host(layout_.bytes) : nullptr;
  for (int64_t i = 0; i < count_; ++i) {
    std::byte* place = memory_.get() + i * stride();
    pack(layout_, weights[i]->value,
         {staging ? staging.get() : place, static_cast<size_t>(layout_.bytes)}, threads);
    if (staging) cuda::copy_to_device(device.index, place, staging.get(), layout_.bytes);
  }
  if (!biases_) return;
  std::byte* place = memory_.get() + count_ * stride();
  if (staging) {
    cuda::copy_to_device(device.index, place, biases_.data(), biases_.bytes());
  } else {
    std::copy_n(biases_.data(), biases_.bytes(), place);
  }
}

int64_t PackedWeights::bytes() const {
  return biases_ ? count_ * stride() + biases_.bytes() : (count_ - 1) * stride() + layout_.bytes;
}

Weight PackedWeights::unpacked(const Threads& threads) const {
  const Memory host = layout_.on_gpu() ? allocate_on_host(layout_.bytes) : memory_;
  if (layout_.on_gpu()) cuda::copy_to_host(device_.index, host.get(), memory_.get(), layout_.bytes);
  Weight weight = unpack(layout_, {host.get(), static_cast<size_t>(layout_.bytes)}, threads);
  weight.bias = biases_;
  return weight;
}

int64_t PackedWeights::workspace_bytes(const bitkiln_tensor* x, const bitkiln_tensor* ids,
                                       const bitkiln_tensor* y, const bitkiln_call* call) const {
  return CheckedCall(*this, required(x, "x"), ids, required(y, "y"), call).workspace_bytes();
}

void PackedWeights::multiply(const bitkiln_tensor* x, const bitkiln_tensor* ids,
                             const bitkiln_tensor* y, const bitkiln_call* call) const {
  CheckedCall checked(*this, required(x, "x"), ids, required(y, "y"), call);
  if (checked.call.rows == 0) return;
  bitkiln_call& given = checked.given;
  const int64_t needed = checked.workspace_bytes();
  Memory own_workspace;
  if (needed > 0 && given.workspace == nullptr && !layout_.on_gpu()) {
    own_workspace = allocate_on_host(needed);
    given.workspace = own_workspace.get();
    given.workspace_bytes = needed;
  }
  if (const int64_t offered = given.workspace ? given.workspace_bytes : 0; offered < needed) {
    fail("the call needs a workspace of {} bytes, but was given {}", needed, offered);
  }
  const uintptr_t gap = -reinterpret_cast<uintptr_t>(given.workspace) % layout_.alignment();
  checked.call.workspace = static_cast<std::byte*>(given.workspace) + gap;
  layout_.backend->multiply(checked.call);
  if (!checked.call.weights_settled) was_read_.store(true, std::memory_order_relaxed);
}

}  // namespace bitkiln::api
