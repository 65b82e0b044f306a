#pragma once

#include <string>
#include <string_view>

#include "bitkiln/bitkiln.h"
#include "core/backend.hpp"
#include "core/error.hpp"
#include "core/threads.hpp"
#include "core/weight.hpp"

// What every function of the C API uses to check its arguments and report its result.

// Begins the definition of a function that only the Python package calls. Such a function is named
// bitkiln_private_*, has no declaration in include/, and may change with any release.
#define BITKILN_PRIVATE extern "C" BITKILN_API

struct bitkiln_weight {
  bitkiln::Weight value;
};

namespace bitkiln::api {

// Records the exception in flight for bitkiln_last_error(), and returns its status.
bitkiln_status report_current_exception() noexcept;

template <class Body>
bitkiln_status guard(const Body& body) noexcept {
  try {
    body();
    return BITKILN_OK;
  } catch (...) {
    return report_current_exception();
  }
}

// *pointer, unless it is null. `name` is the argument's.
template <class T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail("{} is NULL", name);
  return *pointer;
}

inline std::string required_text(const char* value, std::string_view name) {
  return &required(value, name);
}

// Points *result at a copy of `value` that lives until the calling thread next returns text.
void return_text(std::string value, const char** result);

void return_weight(Weight value, bitkiln_weight** result);

DType dtype_of(bitkiln_dtype dtype);
LayerOptions options_of(const bitkiln_options* options);

using bitkiln::describe;

// For messages: "cpu", "cuda:1".
std::string describe(bitkiln_device device);

// Checks the view's rank, sizes and pointers.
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

}  // namespace bitkiln::api
