#include "cuda/runtime/driver.hpp"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <string>

#include "base/error.hpp"
#include "cuda/runtime/device.hpp"

namespace bitkiln::cuda {
namespace {

std::string describe_status(void* library, int status) {
  const char* description = "unknown error";
  using Describe = int (*)(int, const char**);
  const char* known = nullptr;
  if (reinterpret_cast<Describe>(dlsym(library, "cuGetErrorString"))(status, &known) == 0) {
    description = known;
  }
  return text("{} (CUDA error {})", description, status);
}

struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  std::string failure;

  Driver() {
    if (library == nullptr) {
      failure = "no NVIDIA driver is installed (libcuda.so.1 was not found)";
    } else if (const int status =
                   reinterpret_cast<int (*)(unsigned)>(dlsym(library, "cuInit"))(0)) {
      failure = "the NVIDIA driver did not start: " + describe_status(library, status);
    }
  }
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

Handle primary_context(int index) {
  static std::array<std::atomic<Handle>, kMaxDevices> contexts{};
  static const DriverFunction<Handle*, int> retain("cuDevicePrimaryCtxRetain");
  device(index);  // checks the index
  Handle context = contexts[index].load(std::memory_order_acquire);
  if (context == nullptr) {
    retain(&context, index);
    contexts[index].store(context, std::memory_order_release);
  }
  return context;
}

}  // namespace

std::string why_unavailable() { return driver().failure; }

void* driver_symbol(const char* name) {
  if (!driver().failure.empty()) fail("cannot use a GPU: {}", driver().failure);
  void* symbol = dlsym(driver().library, name);
  if (symbol == nullptr)
    fail("the NVIDIA driver lacks {}; one for CUDA 12 or later is needed", name);
  return symbol;
}

void throw_driver_error(std::string_view function, int status) {
  fail("{} failed: {}", function, describe_status(driver().library, status));
}

OnDevice::OnDevice(int device) {
  static const DriverFunction<Handle*> get_current("cuCtxGetCurrent");
  static const DriverFunction<int*> get_device("cuCtxGetDevice");
  static const DriverFunction<Handle> push("cuCtxPushCurrent_v2");
  Handle current = nullptr;
  get_current(&current);
  if (current != nullptr) {
    int current_device = 0;
    get_device(&current_device);
    if (current_device == device) return;
  }
  push(primary_context(device));
  pushed_ = true;
}

OnDevice::~OnDevice() {
  if (!pushed_) return;
  static const DriverFunction<Handle*> pop("cuCtxPopCurrent_v2");
  Handle popped = nullptr;
  pop.ignoring_failure(&popped);
}

}  // namespace bitkiln::cuda
