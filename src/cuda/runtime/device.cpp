#include "cuda/runtime/device.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <vector>

#include "base/environment.hpp"
#include "base/error.hpp"
#include "cuda/runtime/driver.hpp"

namespace bitkiln::cuda {
namespace {

// CUdevice_attribute
enum Attribute : int {
  kMultiprocessors = 16,
  kMajor = 75,
  kMinor = 76,
  kSharedMemoryPerBlock = 97,
};

Device query(int index) {
  const DriverFunction<int*, int, int> get_attribute("cuDeviceGetAttribute");
  const auto attribute = [&](Attribute which) {
    int value = 0;
    get_attribute(&value, which, index);
    return value;
  };
  std::array<char, 256> name{};
  DriverFunction<char*, int, int>("cuDeviceGetName")(name.data(), name.size() - 1, index);
  return {name.data(), 10 * attribute(kMajor) + attribute(kMinor), attribute(kMultiprocessors),
          attribute(kSharedMemoryPerBlock)};
}

const std::vector<Device>& devices() {
  static const std::vector<Device> all = [] {
    int count = 0;
    DriverFunction<int*>("cuDeviceGetCount")(&count);
    std::vector<Device> found;
    for (int i = 0; i < std::min(count, kMaxDevices); ++i) found.push_back(query(i));
    return found;
  }();
  return all;
}

}  // namespace

std::string Device::arch() const {
  return text("sm_{}{}", capability, capability == 90 ? "a" : "");
}

int device_count() { return why_unavailable().empty() ? static_cast<int>(devices().size()) : 0; }

int driver_version() {
  static const DriverFunction<int*> get_version("cuDriverGetVersion");
  int version = 0;
  get_version(&version);
  return version;
}

const Device& device(int index) {
  if (index < 0 || index >= std::ssize(devices())) {
    fail("there is no GPU {}: this process sees {}", index, devices().size());
  }
  return devices()[index];
}

void check_supported(const Device& device) {
  constexpr int kOldestCapability = 80;
  if (device.capability < kOldestCapability) {
    fail("{} is {}; the kernels need sm_{} or later", device.name, device.arch(),
         kOldestCapability);
  }
}

bool kernels_may_overlap() { return flag_variable("BITKILN_PDL", true); }

std::vector<Device> usual_devices(const std::string& target) {
  constexpr int kKiB = 1024;
  const std::vector<Device> known = {
      {"A100", 80, 108, 163 * kKiB},      {"A30", 80, 56, 163 * kKiB},
      {"A40", 86, 84, 99 * kKiB},         {"RTX 3090", 86, 82, 99 * kKiB},
      {"A10G", 86, 80, 99 * kKiB},        {"A10", 86, 72, 99 * kKiB},
      {"L40S", 89, 142, 99 * kKiB},       {"RTX 4090", 89, 128, 99 * kKiB},
      {"L4", 89, 58, 99 * kKiB},          {"H100 SXM", 90, 132, 227 * kKiB},
      {"H100 PCIe", 90, 114, 227 * kKiB}, {"H20", 90, 78, 227 * kKiB},
      {"B200", 100, 148, 227 * kKiB},     {"RTX PRO 6000", 120, 188, 99 * kKiB},
      {"RTX 5090", 120, 170, 99 * kKiB},  {"AGX Orin", 87, 16, 163 * kKiB},
      {"B300", 103, 148, 227 * kKiB},     {"AGX Thor", 110, 20, 227 * kKiB},
      {"GB10", 121, 48, 99 * kKiB},
  };
  const size_t colon = target.find(':');
  const std::string arch = target.substr(0, colon);
  std::vector<Device> matching;
  for (const Device& model : known) {
    if (model.arch() == arch || model.arch() == arch + "a") matching.push_back(model);
  }
  if (matching.empty()) {
    fail(
        "unknown architecture '{}': expected sm_80, sm_86, sm_87, sm_89, sm_90a, sm_100, sm_103, "
        "sm_110, sm_120 or sm_121",
        arch);
  }
  if (colon == std::string::npos) return matching;

  constexpr int kMostMultiprocessors = 1024;
  int count = 0;
  const char* end = target.data() + target.size();
  if (std::from_chars(target.data() + colon + 1, end, count).ptr != end || count < 1 ||
      count > kMostMultiprocessors) {
    fail("'{}' must end in a number of SMs from 1 to {}, as sm_89:76 does", target,
         kMostMultiprocessors);
  }
  return {{target, matching.front().capability, count, matching.front().shared_memory}};
}

DeviceMemory allocate(int device, int64_t bytes) {
  static const DriverFunction<std::byte**, size_t> allocate_bytes("cuMemAlloc_v2");
  static const DriverFunction<std::byte*> free_bytes("cuMemFree_v2");
  const OnDevice on_device(device);
  std::byte* memory = nullptr;
  allocate_bytes(&memory, std::max<int64_t>(bytes, 1));
  return {memory, [device](std::byte* owned) {
            try {
              const OnDevice on_owner(device);
              free_bytes(owned);
            } catch (const Error&) {
              // The driver has shut down or the context has failed, and the memory went with it.
            }
          }};
}

void copy_to_device(int device, void* destination, const void* source, int64_t bytes) {
  static const DriverFunction<void*, const void*, size_t> copy("cuMemcpyHtoD_v2");
  static const DriverFunction<> synchronize("cuCtxSynchronize");
  const OnDevice on_device(device);
  synchronize();
  copy(destination, source, bytes);
  synchronize();  // a copy from pageable memory may return before it has landed
}

void copy_to_host(int device, void* destination, const void* source, int64_t bytes) {
  static const DriverFunction<void*, const void*, size_t> copy("cuMemcpyDtoH_v2");
  static const DriverFunction<> synchronize("cuCtxSynchronize");
  const OnDevice on_device(device);
  synchronize();
  copy(destination, source, bytes);
}

}  // namespace bitkiln::cuda
