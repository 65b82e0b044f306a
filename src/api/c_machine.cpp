// What this machine offers.

#include "api/boundary.hpp"
#include "cpu/runtime/isa.hpp"
#include "cuda/runtime/device.hpp"
#include "jit/nvrtc.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

int32_t bitkiln_cuda_device_count(void) {
  int32_t count = 0;
  guard([&] { count = cuda::device_count(); });
  return count;
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_cpu_isa(const char** name) {
  return guard([&] { return_text(std::string(cpu::name_of(cpu::chosen_isa())), name); });
}

// Fails, saying why, if no GPU can be used.
BITKILN_PRIVATE bitkiln_status bitkiln_private_cuda_driver_version(int32_t* version) {
  return guard([&] {
    if (const std::string reason = cuda::why_unavailable(); !reason.empty()) fail("{}", reason);
    *version = cuda::driver_version();
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_cuda_device_name(int32_t index, const char** name) {
  return guard([&] { return_text(cuda::device(index).name, name); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_cuda_device_arch(int32_t index, const char** arch) {
  return guard([&] { return_text(cuda::device(index).arch(), arch); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_nvrtc_version(int32_t driver_version,
                                                             int32_t* version) {
  return guard([&] { *version = jit::nvrtc_version(driver_version); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_add_nvrtc_directory(const char* directory) {
  return guard([&] { jit::add_nvrtc_directory(directory); });
}
