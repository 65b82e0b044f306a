#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

#include "api/boundary.hpp"
#include "api/layout.hpp"
#include "api/rows.hpp"
#include "cuda/device.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

namespace {

using Memory = std::shared_ptr<std::byte>;

Memory allocate_on_host(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  void* block = std::aligned_alloc(kAlignment, round_up(bytes, kAlignment));
  if (block == nullptr) throw std::bad_alloc();
  return {static_cast<std::byte*>(block), std::free};
}

}  // namespace

struct bitkiln_linear {
  const Layout& layout;
  bitkiln_device device;
  Memory memory;  // the packed weight, then the bias
  Tensor bias;    // in host memory
  mutable std::atomic<bool> was_read = false;

  int64_t bias_offset() const { return round_up(layout.bytes, layout.alignment()); }
  int64_t bytes() const { return bias ? bias_offset() + bias.bytes() : layout.bytes; }
};

namespace {

void check_device(const bitkiln_tensor& tensor, std::string_view name, bitkiln_device device) {
  if (tensor.device.type != device.type ||
      (device.type == BITKILN_CUDA && tensor.device.index != device.index)) {
    fail("{} is on {}, but the layer is on {}", name, describe(tensor.device), describe(device));
  }
}

// All of a call but its workspace. It may have no rows.
Call checked_call(const bitkiln_linear& linear, const bitkiln_tensor& x, const bitkiln_tensor& y,
                  void* stream, const Threads& threads) {
  const Layout& layout = linear.layout;
  Shape shape = shape_of(x, "x");
  check_device(x, "x", linear.device);
  check_device(y, "y", linear.device);
  const DType dtype = dtype_of(x.dtype);
  layout.check_activations(dtype);
  const Rows rows = rows_of(x.ndim, x.shape, x.strides, layout.blueprint.in_features());
  if (rows.count > 0 && !rows.stride) fail("the rows of x must be contiguous and evenly spaced");
  shape.back() = layout.blueprint.out_features();
  if (shape_of(y, "y") != shape || y.dtype != x.dtype) {
    fail("y is {} {}, but must be {} {}", name_of(dtype_of(y.dtype)), describe(shape_of(y, "y")),
         name_of(dtype), describe(shape));
  }
  if (!is_contiguous(y)) fail("y must be contiguous");
  check_aligned(x, "x");
  check_aligned(y, "y");
  return {.packed = linear.memory.get(),
          .dtype = dtype,
          .rows = rows.count,
          .x = x.data,
          .x_stride = rows.stride.value_or(0),
          .y = y.data,
          .bias = linear.bias ? linear.memory.get() + linear.bias_offset() : nullptr,
          .bias_dtype = linear.bias ? linear.bias.dtype() : DType::kF32,
          .threads = &threads,
          .device = linear.device.index,
          .stream = stream,
          .weights_settled = linear.was_read.load(std::memory_order_relaxed)};
}

// With room to align whatever address the caller gives.
int64_t workspace_bytes(const Layout& layout, const Call& call) {
  const int64_t bytes = call.rows == 0 ? 0 : layout.backend->workspace_bytes(call);
  return bytes == 0 ? 0 : bytes + layout.alignment();
}

}  // namespace

bitkiln_status bitkiln_linear_create(const bitkiln_weight* weight, bitkiln_device device,
                                     const bitkiln_options* options, const bitkiln_threads* threads,
                                     bitkiln_linear** linear) {
  return guard([&] {
    bitkiln_linear*& slot = required(linear, "the pointer for the layer");
    const Weight& source = required(weight, "weight").value;
    const Layout& layout = layout_for(source, device.type, options_of(options));
    if (layout.on_gpu()) cuda::device(device.index);  // fails before the work of packing

    std::unique_ptr<bitkiln_linear> made(
        new bitkiln_linear{layout, device, nullptr, source.bias.clone()});
    const Memory host = allocate_on_host(made->bytes());
    pack(layout, source, {host.get(), static_cast<size_t>(layout.bytes)}, CallerThreads(threads));
    if (source.bias) {
      std::memcpy(host.get() + made->bias_offset(), source.bias.data(), source.bias.bytes());
    }
    made->memory = layout.on_gpu() ? cuda::allocate(device.index, made->bytes()) : host;
    if (layout.on_gpu()) {
      cuda::copy_to_device(device.index, made->memory.get(), host.get(), made->bytes());
    }
    slot = made.release();
  });
}

int64_t bitkiln_linear_in_features(const bitkiln_linear* linear) {
  return linear ? linear->layout.blueprint.in_features() : 0;
}

int64_t bitkiln_linear_out_features(const bitkiln_linear* linear) {
  return linear ? linear->layout.blueprint.out_features() : 0;
}

int64_t bitkiln_linear_nbytes(const bitkiln_linear* linear) { return linear ? linear->bytes() : 0; }

bitkiln_status bitkiln_linear_workspace_bytes(const bitkiln_linear* linear, const bitkiln_tensor* x,
                                              const bitkiln_tensor* y, const bitkiln_call* call,
                                              int64_t* bytes) {
  return guard([&] {
    const bitkiln_call given = call ? *call : bitkiln_call{};
    const CallerThreads threads(given.threads);
    const Call checked = checked_call(required(linear, "linear"), required(x, "x"),
                                      required(y, "y"), given.stream, threads);
    required(bytes, "the pointer for the size") = workspace_bytes(linear->layout, checked);
  });
}

bitkiln_status bitkiln_linear_forward(const bitkiln_linear* linear, const bitkiln_tensor* x,
                                      const bitkiln_tensor* y, const bitkiln_call* call) {
  return guard([&] {
    bitkiln_call given = call ? *call : bitkiln_call{};
    const CallerThreads threads(given.threads);
    Call checked = checked_call(required(linear, "linear"), required(x, "x"), required(y, "y"),
                                given.stream, threads);
    if (checked.rows == 0) return;
    const Layout& layout = linear->layout;
    const int64_t needed = workspace_bytes(layout, checked);
    Memory own_workspace;
    if (needed > 0 && given.workspace == nullptr && !layout.on_gpu()) {
      own_workspace = allocate_on_host(needed);
      given.workspace = own_workspace.get();
      given.workspace_bytes = needed;
    }
    if (const int64_t offered = given.workspace ? given.workspace_bytes : 0; offered < needed) {
      fail("the call needs a workspace of {} bytes, but was given {}", needed, offered);
    }
    const uintptr_t gap = -reinterpret_cast<uintptr_t>(given.workspace) % layout.alignment();
    checked.workspace = static_cast<std::byte*>(given.workspace) + gap;
    layout.backend->multiply(checked);
    if (!checked.weights_settled) linear->was_read.store(true, std::memory_order_relaxed);
  });
}

bitkiln_status bitkiln_linear_prepare(const bitkiln_linear* linear, bitkiln_dtype dtype) {
  return guard([&] {
    const bitkiln_linear& layer = required(linear, "linear");
    layer.layout.prepare(dtype_of(dtype), layer.device.index);
  });
}

bitkiln_status bitkiln_linear_explain(const bitkiln_linear* linear, int64_t rows,
                                      bitkiln_dtype dtype, const char** explanation) {
  return guard([&] {
    const bitkiln_linear& layer = required(linear, "linear");
    return_text(layer.layout.explain(rows, dtype_of(dtype), layer.device.index), explanation);
  });
}

bitkiln_status bitkiln_linear_weight(const bitkiln_linear* linear, const bitkiln_threads* threads,
                                     bitkiln_weight** weight) {
  return guard([&] {
    const Layout& layout = required(linear, "linear").layout;
    const Memory host = layout.on_gpu() ? allocate_on_host(layout.bytes) : linear->memory;
    if (layout.on_gpu()) {
      cuda::copy_to_host(linear->device.index, host.get(), linear->memory.get(), layout.bytes);
    }
    Weight unpacked =
        unpack(layout, {host.get(), static_cast<size_t>(layout.bytes)}, CallerThreads(threads));
    unpacked.bias = linear->bias;
    return_weight(std::move(unpacked), weight);
  });
}

void bitkiln_linear_free(bitkiln_linear* linear) { delete linear; }
