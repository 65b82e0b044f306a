#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

// The CUDA driver, loaded at run time and declared here so that building needs no toolkit.
namespace bitkiln::cuda {

using Handle = void*;  // a context, module, function, stream, event or graph

// Loads and initialises the driver. Throws an Error that says why if it cannot.
void* driver_symbol(const char* name);

[[noreturn]] void throw_driver_error(std::string_view function, int status);

// A function of the driver, which throws where the original returns a failure.
template <class... Args>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Args...)>(driver_symbol(name))) {}

  void operator()(Args... args) const {
    const int status = function_(args...);
    if (status != 0) throw_driver_error(name_, status);
  }

  // For destructors.
  void ignoring_failure(Args... args) const { function_(args...); }

 private:
  const char* name_;
  int (*function_)(Args...);
};

// Until the end of the scope, this thread has a context on the device: the caller's own if one is
// current, such as a green context, and otherwise the primary one.
class OnDevice {
 public:
  explicit OnDevice(int device);
  ~OnDevice();
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  bool pushed_ = false;
};

constexpr int kMaxDevices = 64;

}  // namespace bitkiln::cuda
