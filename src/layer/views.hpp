#pragma once

#include <span>
#include <string>
#include <string_view>

#include "backend/backend.hpp"
#include "base/error.hpp"
#include "bitkiln/bitkiln.h"

// The structures of the C API, checked and turned into the library's own.
namespace bitkiln {

// *pointer, unless it is null. `name` is the argument's.
template <class T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail("{} is NULL", name);
  return *pointer;
}

DType dtype_of(bitkiln_dtype dtype);
LayerOptions options_of(const bitkiln_options* options);

// For messages: "cpu", "cuda:1".
std::string describe(bitkiln_device device);

// Checks the view's rank, sizes and pointers.
std::span<const int64_t> sizes_of(const bitkiln_tensor& tensor, std::string_view name);
Shape shape_of(const bitkiln_tensor& tensor, std::string_view name);

bool is_contiguous(const bitkiln_tensor& tensor);
void check_aligned(const bitkiln_tensor& tensor, std::string_view name);

// Refers to a contiguous tensor in host memory, which the caller keeps alive.
Tensor host_view(const bitkiln_tensor& tensor, std::string_view name);

// A view of `tensor`, which must outlive it.
bitkiln_tensor view_of(const Tensor& tensor);

// The caller's pool, or the library's own for null.
class CallerThreads final : public Threads {
 public:
  explicit CallerThreads(const bitkiln_threads* pool);

  int count() const override;
  void run(int64_t tasks, Task task, const void* context) const override;

 private:
  const bitkiln_threads* pool_;
};

}  // namespace bitkiln
