#include "layer/checked_call.hpp"

#include <algorithm>
#include <functional>
#include <memory>
#include <numeric>

#include "layer/rows.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln {
namespace {

using Sizes = std::span<const int64_t>;

int64_t product_of(Sizes sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

// For messages: "float16 [7, 512]".
std::string summary(const bitkiln_tensor& tensor) {
  return text("{} {}", name_of(dtype_of(tensor.dtype)), describe(shape_of(tensor, "a tensor")));
}

Sizes sizes_beside(const bitkiln_tensor& tensor, std::string_view name, bitkiln_device device) {
  const Sizes sizes = sizes_of(tensor, name);
  if (tensor.device.type != device.type ||
      (device.type == BITKILN_CUDA && tensor.device.index != device.index)) {
    fail("{} is on {}, but the layer is on {}", name, describe(tensor.device), describe(device));
  }
  check_aligned(tensor, name);
  return sizes;
}

void check_bias(const bitkiln_tensor& bias, int64_t count, bitkiln_device device) {
  if (product_of(sizes_beside(bias, "the bias", device)) != count ||
      !is_float(dtype_of(bias.dtype)) || !is_contiguous(bias)) {
    fail("the bias is {}, but must be {} contiguous floats of 16 or 32 bits", summary(bias), count);
  }
}

Sizes check_ids(const bitkiln_tensor& ids, const bitkiln_tensor& x) {
  const Sizes sizes = sizes_beside(ids, "ids", x.device);
  if ((ids.dtype != BITKILN_INT32 && ids.dtype != BITKILN_INT64) || sizes.size() != 2 ||
      !is_contiguous(ids)) {
    fail("ids is {}, but must be contiguous int32 or int64 [M, top_k]", summary(ids));
  }
  if (x.ndim < 2 || x.ndim > 3 || !std::equal(x.shape, x.shape + x.ndim - 1, sizes.begin()))
    fail("x is {}, but must be [M, K] or [M, top_k, K] for ids of {}", summary(x), summary(ids));
  return sizes;
}

void check_output(const bitkiln_tensor& y, const bitkiln_tensor& x, Sizes rows, int64_t width) {
  const Sizes sizes = sizes_beside(y, "y", x.device);
  if (y.dtype != x.dtype || sizes.size() != rows.size() + 1 || sizes.back() != width ||
      !std::equal(rows.begin(), rows.end(), sizes.begin())) {
    Shape wanted(rows.begin(), rows.end());
    wanted.push_back(width);
    fail("y is {}, but must be {} {}", summary(y), name_of(dtype_of(x.dtype)), describe(wanted));
  }
  if (!is_contiguous(y)) fail("y must be contiguous");
}

}  // namespace

int64_t check_packed_weights(const LayerType& type, const bitkiln_tensor& weights, bool is_stack) {
  const Sizes sizes = sizes_of(weights, "the packed weight");
  if (weights.device.type != type.device_type) {
    fail("the weight is packed for a {}, but is on {}", type.on_gpu() ? "GPU" : "CPU",
         describe(weights.device));
  }
  const int64_t bytes = is_stack ? type.expert_stride() : type.bytes;
  if (weights.dtype != BITKILN_UINT8 || sizes.size() != (is_stack ? 2 : 1) ||
      sizes.back() != bytes || !is_contiguous(weights)) {
    fail("the packed weight is {}, but must be {}{} contiguous bytes", summary(weights),
         is_stack ? "rows of " : "", bytes);
  }
  if (reinterpret_cast<uintptr_t>(weights.data) % type.alignment() != 0)
    fail("the packed weight is not aligned to {} bytes", type.alignment());
  return is_stack ? sizes.front() : 1;
}

CheckedCall::CheckedCall(const bitkiln_packed& packed, const bitkiln_tensor* x,
                         const bitkiln_tensor* ids, const bitkiln_tensor* y,
                         const bitkiln_call* given, bool is_gated)
    : type_(find_layer_type(packed.type)),
      given_(given != nullptr ? *given : bitkiln_call{}),
      threads_(given_.threads) {
  const bitkiln_tensor& weights = required(packed.weights, "the packed weight");
  const bitkiln_device device = weights.device;
  const int64_t count = check_packed_weights(type_, weights, ids != nullptr);
  const int64_t outputs = type_.blueprint.out_features();
  if (packed.bias != nullptr) check_bias(*packed.bias, count * outputs, device);

  Sizes leading = sizes_beside(required(x, "x"), "x", device);
  type_.check_activations(dtype_of(x->dtype));
  const Rows rows = rows_of(x->ndim, x->shape, x->strides, type_.blueprint.in_features());
  if (rows.count > 0 && !rows.stride) fail("the rows of x must be contiguous and evenly spaced");
  leading = ids != nullptr ? check_ids(*ids, *x) : leading.first(leading.size() - 1);
  check_output(required(y, "y"), *x, leading, is_gated ? outputs / 2 : outputs);

  if (ids != nullptr) {
    routing_ = {ids->data, dtype_of(ids->dtype), x->ndim == 2 ? leading[1] : 1, count,
                type_.expert_stride()};
  }
  call_ = {.packed = static_cast<const std::byte*>(weights.data),
           .dtype = dtype_of(x->dtype),
           .rows = product_of(leading),
           .x = x->data,
           .x_stride = rows.stride.value_or(0),
           .y = y->data,
           .bias = packed.bias != nullptr ? packed.bias->data : nullptr,
           .bias_dtype = packed.bias != nullptr ? dtype_of(packed.bias->dtype) : DType::kF32,
           .context = {type_.on_gpu() ? device.index : Context::kHost, given_.stream, &threads_},
           .weights_settled = packed.settled != 0,
           .routing = ids != nullptr ? &routing_ : nullptr};
}

int64_t CheckedCall::workspace_bytes() const {
  const int64_t bytes = has_rows() ? type_.backend->workspace_bytes(call_) : 0;
  return bytes == 0 ? 0 : bytes + type_.alignment();
}

const Call& CheckedCall::with_workspace(std::byte* own) {
  auto* workspace = own != nullptr ? own : static_cast<std::byte*>(given_.workspace);
  const int64_t offered = workspace != nullptr ? given_.workspace_bytes : 0;
  if (own == nullptr && offered < workspace_bytes())
    fail("the call needs a workspace of {} bytes, but was given {}", workspace_bytes(), offered);
  call_.workspace = workspace + -reinterpret_cast<uintptr_t>(workspace) % type_.alignment();
  return call_;
}

void CheckedCall::multiply() {
  if (!has_rows()) return;
  const int64_t needed = given_.workspace == nullptr && !type_.on_gpu() ? workspace_bytes() : 0;
  const std::shared_ptr<std::byte> own = needed > 0 ? allocate_on_host(needed) : nullptr;
  type_.backend->multiply(with_workspace(own.get()));
}

}  // namespace bitkiln
