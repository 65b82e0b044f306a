#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/dtype.hpp"

namespace bitkiln {

using Shape = std::vector<int64_t>;

// A contiguous, row-major array in host memory. Copies share the elements. A default Tensor is
// absent, and tests false.
class Tensor {
 public:
  Tensor() = default;

  static Tensor zeros(DType dtype, Shape shape);

  // Refers to `data`, which `owner` (or else the caller) keeps alive. Data that is not aligned to
  // its element size is copied.
  static Tensor view(DType dtype, Shape shape, const void* data,
                     const std::shared_ptr<const void>& owner = nullptr);

  // A type and a shape without elements.
  static Tensor outline(DType dtype, Shape shape);

  template <class T>
  static Tensor of(DType dtype, const std::vector<T>& elements) {
    return view(dtype, {static_cast<int64_t>(elements.size())}, elements.data()).clone();
  }

  explicit operator bool() const { return present_; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t dim(size_t axis) const { return shape_.at(axis); }
  int64_t size() const;
  int64_t bytes() const { return size() * size_of(dtype_); }

  template <class T = std::byte>
  const T* data() const {
    return static_cast<const T*>(data_.get());
  }

  // For filling a tensor that zeros() or clone() made.
  template <class T = std::byte>
  T* mutable_data() {
    return const_cast<T*>(data<T>());
  }

  float float_at(int64_t index) const { return load_float(dtype_, data(), index); }
  int64_t integer_at(int64_t index) const { return load_integer(dtype_, data(), index); }

  Tensor clone() const;
  Tensor to_float() const;

  // The same bytes under another type or shape.
  Tensor reinterpret(DType dtype, Shape shape) const;

  // For messages: "int32 [512, 64]".
  std::string describe() const;

  // Equal in type, shape and bits.
  bool operator==(const Tensor& other) const;

 private:
  bool present_ = false;
  DType dtype_ = DType::kU8;
  Shape shape_;
  std::shared_ptr<const void> data_;
};

// For messages: "[512, 64]".
std::string describe(const Shape& shape);

}  // namespace bitkiln
