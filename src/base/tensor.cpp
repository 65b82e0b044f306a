#include "base/tensor.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/error.hpp"

namespace bitkiln {

Tensor Tensor::outline(DType dtype, Shape shape) {
  int64_t bytes = size_of(dtype);
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) {
      fail<FormatError>("no tensor can have the shape {}", bitkiln::describe(shape));
    }
  }
  Tensor tensor;
  tensor.present_ = true;
  tensor.dtype_ = dtype;
  tensor.shape_ = std::move(shape);
  return tensor;
}

Tensor Tensor::zeros(DType dtype, Shape shape) {
  Tensor tensor = outline(dtype, std::move(shape));
  // calloc leaves large blocks untouched, so the threads that fill them also fault them in.
  void* block = std::calloc(std::max<int64_t>(tensor.bytes(), 1), 1);
  if (block == nullptr) fail("out of host memory for a tensor of {}", tensor.describe());
  tensor.data_ = std::shared_ptr<void>(block, std::free);
  return tensor;
}

Tensor Tensor::view(DType dtype, Shape shape, const void* data,
                    const std::shared_ptr<const void>& owner) {
  Tensor tensor = outline(dtype, std::move(shape));
  tensor.data_ = std::shared_ptr<const void>(owner, data);
  return reinterpret_cast<uintptr_t>(data) % size_of(dtype) == 0 ? tensor : tensor.clone();
}

int64_t Tensor::size() const {
  int64_t count = present_ ? 1 : 0;
  for (const int64_t extent : shape_) count *= extent;
  return count;
}

Tensor Tensor::clone() const {
  if (!present_) return {};
  Tensor copy = zeros(dtype_, shape_);
  std::copy_n(data(), bytes(), copy.mutable_data());
  return copy;
}

Tensor Tensor::to_float() const {
  if (!present_ || dtype_ == DType::kF32) return *this;
  Tensor floats = zeros(DType::kF32, shape_);
  for (int64_t i = 0, count = size(); i < count; ++i) floats.mutable_data<float>()[i] = float_at(i);
  return floats;
}

Tensor Tensor::reinterpret(DType dtype, Shape shape) const {
  const Tensor wanted = outline(dtype, shape);
  if (wanted.bytes() != bytes()) fail("cannot view {} as {}", describe(), wanted.describe());
  return view(dtype, std::move(shape), data_.get(), data_);
}

std::string Tensor::describe() const {
  return present_ ? text("{} {}", name_of(dtype_), bitkiln::describe(shape_)) : "none";
}

bool Tensor::operator==(const Tensor& other) const {
  if (present_ != other.present_ || dtype_ != other.dtype_ || shape_ != other.shape_) return false;
  if (data() == other.data() || bytes() == 0) return true;
  return data() != nullptr && other.data() != nullptr &&
         std::memcmp(data(), other.data(), bytes()) == 0;
}

std::string describe(const Shape& shape) {
  std::string list;
  for (const int64_t extent : shape) list += text("{}{}", list.empty() ? "" : ", ", extent);
  return "[" + list + "]";
}

}  // namespace bitkiln
