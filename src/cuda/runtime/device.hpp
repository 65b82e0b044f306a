#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

// GPUs and their memory, through the driver, which is loaded on first use. Nothing here leaves the
// calling thread's current device changed.
namespace bitkiln::cuda {

struct Device {
  std::string name;
  int capability = 0;  // 90 for compute capability 9.0
  int multiprocessors = 0;
  int shared_memory = 0;  // the most bytes one block can have

  // What kernels are compiled for: "sm_90a", "sm_86".
  std::string arch() const;

  // TMA, clusters and PDL came with Hopper, and later GPUs keep them.
  bool has_tma() const { return capability >= 90; }
  bool has_wgmma() const { return capability == 90; }
  // Data-centre Blackwell emulates these forms of mma.sync with 16-bit ones.
  bool has_fast_fp8() const { return capability == 89 || capability == 90 || capability >= 120; }

  bool operator==(const Device&) const = default;
};

// Why no GPU can be used (no driver, no device), or an empty string if one can.
std::string why_unavailable();

int device_count();    // 0 if unavailable
int driver_version();  // 13000 for CUDA 13.0
const Device& device(int index);

// Throws if it is older than the kernels.
void check_supported(const Device& device);

// BITKILN_PDL, read at each call so that one process can compare.
bool kernels_may_overlap();

// For planning without a GPU: the common models of an architecture ("sm_89"), or the one with a
// number of SMs ("sm_89:76"). Throws if the architecture is unknown.
std::vector<Device> usual_devices(const std::string& target);

// For callers without an allocator of their own. The copies wait for the device.
using DeviceMemory = std::shared_ptr<std::byte>;
DeviceMemory allocate(int device, int64_t bytes);
void copy_to_device(int device, void* destination, const void* source, int64_t bytes);
void copy_to_host(int device, void* destination, const void* source, int64_t bytes);

}  // namespace bitkiln::cuda
