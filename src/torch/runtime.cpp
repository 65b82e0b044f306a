#include "torch/runtime.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <torch/csrc/stable/stableivalue_conversions.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <atomic>
#include <optional>
#include <utility>

#include "base/error.hpp"
#include "base/tensor.hpp"

namespace bitkiln::torch_ops {
namespace {

namespace boxing = torch::stable::detail;

constexpr size_t kMaxDimensions = 64;  // torch's own limit

void check_torch(AOTITorchError status, std::string_view action) {
  if (status != AOTI_TORCH_SUCCESS) fail("torch could not {}", action);
}

const auto& dtype_table() {
  static const std::array<std::pair<DType, int32_t>, 14> table{{
      {DType::kBF16, aoti_torch_dtype_bfloat16()},
      {DType::kF16, aoti_torch_dtype_float16()},
      {DType::kU8, aoti_torch_dtype_uint8()},
      {DType::kF32, aoti_torch_dtype_float32()},
      {DType::kI64, aoti_torch_dtype_int64()},
      {DType::kI32, aoti_torch_dtype_int32()},
      {DType::kI16, aoti_torch_dtype_int16()},
      {DType::kI8, aoti_torch_dtype_int8()},
      {DType::kF64, aoti_torch_dtype_float64()},
      {DType::kBool, aoti_torch_dtype_bool()},
      {DType::kE4M3, aoti_torch_dtype_float8_e4m3fn()},
      {DType::kE5M2, aoti_torch_dtype_float8_e5m2()},
      {DType::kE4M3Fnuz, aoti_torch_dtype_float8_e4m3fnuz()},
      {DType::kE5M2Fnuz, aoti_torch_dtype_float8_e5m2fnuz()},
  }};
  return table;
}

int32_t torch_dtype_of(DType dtype) {
  for (const auto& [ours, theirs] : dtype_table()) {
    if (ours == dtype) return theirs;
  }
  fail("the operators make no tensor of {}", name_of(dtype));
}

// OpenMP, in a forked child, waits for ever for the workers that its parent had.
bool was_forked = false;
[[maybe_unused]] const int kWatchesForks =
    pthread_atfork(nullptr, nullptr, [] { was_forked = true; });

class TorchThreads final : public Threads {
 public:
  int count() const override {
    uint32_t threads = 1;
    check_torch(torch_get_num_threads(&threads), "count its threads");
    return static_cast<int>(threads);
  }

  // torch splits a range evenly, so its threads draw the tasks from a counter instead.
  void run(int64_t tasks, Task task, const void* context) const override {
    if (was_forked && count() > 1) return own_threads().run(tasks, task, context);
    struct Work {
      int64_t tasks;
      Task task;
      const void* context;
      std::atomic<int64_t> next{0};
    } work{tasks, task, context};
    const auto draw = [](int64_t /*begin*/, int64_t /*end*/, void* pointer) {
      Work& shared = *static_cast<Work*>(pointer);
      for (int64_t i = 0;
           (i = shared.next.fetch_add(1, std::memory_order_relaxed)) < shared.tasks;) {
        shared.task(shared.context, i);
      }
    };
    check_torch(torch_parallel_for(0, tasks, 1, draw, &work), "run its threads");
  }
};

}  // namespace

TorchTensor::TorchTensor(AtenTensorHandle handle) : handle_(handle) {
  // Only a tensor without dense storage fails here.
  check_torch(aoti_torch_get_dim(handle, &ndim_) | aoti_torch_get_sizes(handle, &shape_) |
                  aoti_torch_get_strides(handle, &strides_) |
                  aoti_torch_get_data_ptr(handle, &data_) |
                  aoti_torch_get_dtype(handle, &torch_dtype_) |
                  aoti_torch_get_device_type(handle, &device_.type),
              "give the elements of a tensor; it must be a plain, dense one");
  if (device_.type == aoti_torch_device_type_cpu()) {
    device_ = {BITKILN_CPU, 0};
  } else {
    device_.type = device_.type == aoti_torch_device_type_cuda() ? BITKILN_CUDA : 0;
    check_torch(aoti_torch_get_device_index(handle, &device_.index), "name a tensor's device");
  }
}

TorchTensor TorchTensor::take(StableIValue argument) {
  return TorchTensor(torch::stable::detail::to<AtenTensorHandle>(argument));
}

TorchTensor TorchTensor::take_optional(StableIValue argument) {
  const auto handle = torch::stable::detail::to<std::optional<AtenTensorHandle>>(argument);
  return handle ? TorchTensor(*handle) : TorchTensor();
}

TorchTensor TorchTensor::empty(std::span<const int64_t> shape, DType dtype, bitkiln_device device) {
  if (shape.size() > kMaxDimensions) {
    fail("a tensor has {} dimensions; the limit is {}", shape.size(), kMaxDimensions);
  }
  std::array<int64_t, kMaxDimensions> strides;
  int64_t elements = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = elements;
    elements *= std::max<int64_t>(shape[axis], 1);
  }
  const bool on_gpu = device.type == BITKILN_CUDA;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(
          static_cast<int64_t>(shape.size()), shape.data(), strides.data(), torch_dtype_of(dtype),
          on_gpu ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
          on_gpu ? device.index : -1, &handle) != AOTI_TORCH_SUCCESS) {
    // Tools that search for a batch size look for torch's own words.
    fail("{} out of memory. torch could not allocate {} bytes on {}", on_gpu ? "CUDA" : "CPU",
         elements * size_of(dtype), name_of_device(device));
  }
  return TorchTensor(handle);
}

StableIValue TorchTensor::release() { return torch::stable::detail::from(handle_.release()); }

DType TorchTensor::dtype() const {
  for (const auto& [ours, theirs] : dtype_table()) {
    if (theirs == torch_dtype_) return ours;
  }
  fail("a tensor of shape {} has a type that the operators do not take (torch's type {})",
       bitkiln::describe(Shape(shape_, shape_ + ndim_)), torch_dtype_);
}

int64_t TorchTensor::size() const {
  int64_t elements = 1;
  for (const int64_t extent : shape()) elements *= extent;
  return elements;
}

bool TorchTensor::is_contiguous() const {
  bool contiguous = false;
  check_torch(aoti_torch_is_contiguous(handle_.get(), &contiguous), "describe a tensor");
  return contiguous;
}

TorchTensor TorchTensor::copy_as(DType dtype, bitkiln_device device) const {
  TorchTensor copy = empty(shape(), dtype, device);
  copy.copy_from(*this);
  return copy;
}

void TorchTensor::copy_from(const TorchTensor& source) const {
  check_torch(aoti_torch_copy_(handle_.get(), source.handle_.get(), /*non_blocking=*/0),
              "copy a tensor");
}

TorchTensor TorchTensor::viewed_as(std::span<const int64_t> shape, std::span<const int64_t> strides,
                                   int64_t first) const {
  AtenTensorHandle view = nullptr;
  check_torch(aoti_torch__reinterpret_tensor(handle_.get(), std::ssize(shape), shape.data(),
                                             strides.data(), first, &view),
              "view a tensor");
  return TorchTensor(view);
}

TorchTensor TorchTensor::transposed() const {
  return viewed_as(std::array{shape_[1], shape_[0]}, std::array{strides_[1], strides_[0]});
}

TorchTensor TorchTensor::narrowed(size_t axis, int64_t first, int64_t count) const {
  Shape narrow(shape_, shape_ + ndim_);
  narrow[axis] = count;
  return viewed_as(narrow, {strides_, narrow.size()}, first * strides_[axis]);
}

StableIValue TorchTensor::share() const {
  AtenTensorHandle self = nullptr;
  check_torch(aoti_torch_new_tensor_handle(handle_.get(), &self), "share a tensor");
  return boxing::from(self);
}

TorchTensor TorchTensor::times(const TorchTensor& other) const {
  std::array stack{share(), other.share()};
  check_torch(torch_call_dispatcher("aten::mul", "Tensor", stack.data(), TORCH_ABI_VERSION),
              "multiply");
  return take(stack[0]);
}

TorchTensor TorchTensor::summed(int64_t axis) const {
  std::array stack{share(), boxing::from(std::optional(std::vector{axis})),
                   /*keepdim=*/boxing::from(false), /*dtype=*/boxing::from(std::nullopt)};
  check_torch(torch_call_dispatcher("aten::sum", "dim_IntList", stack.data(), TORCH_ABI_VERSION),
              "sum");
  return take(stack[0]);
}

TorchTensor TorchTensor::with_infinities_replaced_by(const TorchTensor& other) const {
  std::array mask{share()};
  check_torch(torch_call_dispatcher("aten::isinf", "", mask.data(), TORCH_ABI_VERSION),
              "find infinities");
  std::array stack{mask[0], other.share(), share()};
  check_torch(torch_call_dispatcher("aten::where", "self", stack.data(), TORCH_ABI_VERSION),
              "select");
  return take(stack[0]);
}

TorchTensor TorchTensor::select_rows(std::span<const int64_t> rows) const {
  TorchTensor index = empty(std::array{std::ssize(rows)}, DType::kI64, {BITKILN_CPU, 0});
  std::copy(rows.begin(), rows.end(), static_cast<int64_t*>(index.data()));
  if (device_.type != BITKILN_CPU) index = index.copy_to(device_);
  std::array<StableIValue, 3> stack{share(), boxing::from(int64_t{0}), index.release()};
  check_torch(torch_call_dispatcher("aten::index_select", "", stack.data(), TORCH_ABI_VERSION),
              "gather rows");
  return take(stack[0]);
}

void TorchTensor::fill_with_zeros() {
  check_torch(aoti_torch_zero_(handle_.get()), "clear a tensor");
}

std::string TorchTensor::describe() const {
  return text("{} {} on {}", name_of(dtype()), bitkiln::describe(Shape(shape_, shape_ + ndim_)),
              name_of_device(device_));
}

std::string name_of_device(bitkiln_device device) {
  if (device.type == BITKILN_CPU) return "cpu";
  return device.type == BITKILN_CUDA ? text("cuda:{}", device.index) : "another kind of device";
}

void* current_stream(int device) {
  // Looked up rather than linked, so that the library also loads into a torch without CUDA.
  using Query = AOTITorchError (*)(int32_t, void**);
  static const auto query = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (symbol == nullptr) fail("this build of torch does not use NVIDIA's CUDA");
    return reinterpret_cast<Query>(symbol);
  }();
  void* stream = nullptr;
  check_torch(query(device, &stream), "give its current stream");
  return stream;
}

const Threads& torch_threads() {
  static const TorchThreads threads;
  return threads;
}

}  // namespace bitkiln::torch_ops
