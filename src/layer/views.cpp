#include "layer/views.hpp"

#include <algorithm>
#include <utility>

namespace bitkiln {
namespace {

constexpr int kMaxDimensions = 16;
constexpr int64_t kMaxElements = int64_t{1} << 56;

// The C constants are DType's own values, which may therefore never be reordered.
static_assert(static_cast<int>(DType::kF16) == BITKILN_FLOAT16 &&
              static_cast<int>(DType::kE2M1Pair) == BITKILN_FLOAT4_E2M1FN_X2);
static_assert(static_cast<int>(Activations::kFp8) == BITKILN_ACTIVATIONS_FP8);

}  // namespace

DType dtype_of(bitkiln_dtype dtype) {
  if (dtype < BITKILN_BOOL || dtype > BITKILN_FLOAT4_E2M1FN_X2) fail("unknown dtype {}", dtype);
  return static_cast<DType>(dtype);
}

LayerOptions options_of(const bitkiln_options* options) {
  if (options == nullptr) return {};
  if (options->activations < BITKILN_ACTIVATIONS_EXACT ||
      options->activations > BITKILN_ACTIVATIONS_FP8) {
    fail("unknown activations option {}", options->activations);
  }
  for (const int32_t field : options->reserved) {
    if (field != 0) fail("a reserved field of bitkiln_options is {}, not 0", field);
  }
  return {static_cast<Activations>(options->activations), options->batch_invariant != 0};
}

std::string describe(bitkiln_device device) {
  if (device.type == BITKILN_CPU) return "cpu";
  if (device.type == BITKILN_CUDA) return text("cuda:{}", device.index);
  return text("a device of type {}", device.type);
}

std::span<const int64_t> sizes_of(const bitkiln_tensor& tensor, std::string_view name) {
  if (tensor.ndim < 0 || tensor.ndim > kMaxDimensions) {
    fail("{} has {} dimensions; the limit is {}", name, tensor.ndim, kMaxDimensions);
  }
  if (tensor.ndim > 0 && tensor.shape == nullptr) fail("the shape of {} is NULL", name);
  const std::span shape(tensor.shape, tensor.ndim);
  int64_t elements = 1;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(elements, size, &elements) || elements > kMaxElements) {
      fail("{} has the impossible shape {}", name, describe(Shape(shape.begin(), shape.end())));
    }
  }
  if (elements > 0 && tensor.data == nullptr) fail("the data of {} is NULL", name);
  return shape;
}

Shape shape_of(const bitkiln_tensor& tensor, std::string_view name) {
  const std::span sizes = sizes_of(tensor, name);
  return {sizes.begin(), sizes.end()};
}

bool is_contiguous(const bitkiln_tensor& tensor) {
  if (tensor.strides == nullptr) return true;
  if (std::count(tensor.shape, tensor.shape + tensor.ndim, 0) > 0) return true;
  int64_t expected = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.shape[axis];
  }
  return true;
}

void check_aligned(const bitkiln_tensor& tensor, std::string_view name) {
  const int size = size_of(dtype_of(tensor.dtype));
  if (reinterpret_cast<uintptr_t>(tensor.data) % size != 0) {
    fail("{} is not aligned to its elements of {} bytes", name, size);
  }
}

Tensor host_view(const bitkiln_tensor& tensor, std::string_view name) {
  Shape shape = shape_of(tensor, name);
  if (tensor.device.type != BITKILN_CPU) {
    fail("{} is on {}, but must be in host memory", name, describe(tensor.device));
  }
  if (!is_contiguous(tensor)) fail("{} must be contiguous", name);
  return Tensor::view(dtype_of(tensor.dtype), std::move(shape), tensor.data);
}

bitkiln_tensor view_of(const Tensor& tensor) {
  return {.data = const_cast<std::byte*>(tensor.data()),
          .device = {BITKILN_CPU, 0},
          .ndim = static_cast<int32_t>(tensor.shape().size()),
          .dtype = static_cast<bitkiln_dtype>(tensor.dtype()),
          .shape = tensor.shape().data(),
          .strides = nullptr};
}

CallerThreads::CallerThreads(const bitkiln_threads* pool) : pool_(pool) {
  if (pool == nullptr) return;
  if (pool->count < 1) fail("a thread pool needs at least one thread, not {}", pool->count);
  if (pool->parallel_for == nullptr) fail("the thread pool's parallel_for is NULL");
}

int CallerThreads::count() const { return pool_ ? pool_->count : own_threads().count(); }

void CallerThreads::run(int64_t tasks, Task task, const void* context) const {
  if (pool_ == nullptr) return own_threads().run(tasks, task, context);
  pool_->parallel_for(pool_->pool, tasks, task, context);
}

}  // namespace bitkiln
