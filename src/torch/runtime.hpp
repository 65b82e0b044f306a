#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/dtype.hpp"
#include "base/threads.hpp"
#include "bitkiln/bitkiln.h"

// What every operator takes from torch: tensors, memory, the stream and the threads. This uses the
// C shim directly, since torch::stable::Tensor allocates twice for each argument of each call.
namespace bitkiln::torch_ops {

// Owns a reference to a tensor, and has read all that describes it.
class TorchTensor {
 public:
  TorchTensor() = default;  // absent, and tests false

  // These take over a `Tensor` or `Tensor?` argument of a boxed kernel.
  static TorchTensor take(StableIValue argument);
  static TorchTensor take_optional(StableIValue argument);

  // Contiguous, uninitialised and from torch's allocator.
  static TorchTensor empty(std::span<const int64_t> shape, DType dtype, bitkiln_device device);

  // As a boxed kernel's result.
  StableIValue release();

  explicit operator bool() const { return handle_ != nullptr; }
  DType dtype() const;  // throws for a type that the library does not know
  bitkiln_device device() const { return device_; }
  std::span<const int64_t> shape() const { return {shape_, static_cast<size_t>(ndim_)}; }
  const int64_t* strides() const { return strides_; }
  int64_t size() const;
  bool is_contiguous() const;
  void* data() const { return data_; }

  // A contiguous copy.
  TorchTensor copy_to(bitkiln_device device) const { return copy_as(dtype(), device); }
  TorchTensor converted_to(DType dtype) const { return copy_as(dtype, device_); }

  // The same elements, from `first` on, under another shape.
  TorchTensor viewed_as(std::span<const int64_t> shape, std::span<const int64_t> strides,
                        int64_t first = 0) const;

  TorchTensor transposed() const;                                         // a view of a matrix
  TorchTensor narrowed(size_t axis, int64_t first, int64_t count) const;  // a view too

  // As torch computes them.
  TorchTensor times(const TorchTensor& other) const;
  TorchTensor summed(int64_t axis) const;
  TorchTensor with_infinities_replaced_by(const TorchTensor& other) const;
  void copy_from(const TorchTensor& source) const;

  // A contiguous copy of these entries of the first dimension.
  TorchTensor select_rows(std::span<const int64_t> rows) const;

  void fill_with_zeros();

  // For messages: "float16 [7, 512] on cuda:0".
  std::string describe() const;

 private:
  struct Release {
    void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
  };

  explicit TorchTensor(AtenTensorHandle handle);

  TorchTensor copy_as(DType dtype, bitkiln_device device) const;
  StableIValue share() const;  // as an argument of the dispatcher

  std::unique_ptr<AtenTensorOpaque, Release> handle_;
  void* data_ = nullptr;
  int64_t ndim_ = 0;
  int64_t* shape_ = nullptr;
  int64_t* strides_ = nullptr;
  int32_t torch_dtype_ = 0;
  bitkiln_device device_{};
};

inline bool same_device(bitkiln_device a, bitkiln_device b) {
  return a.type == b.type && a.index == b.index;
}

std::string name_of_device(bitkiln_device device);

void* current_stream(int device);

const Threads& torch_threads();

}  // namespace bitkiln::torch_ops
