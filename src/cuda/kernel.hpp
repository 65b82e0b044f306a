#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "cuda/device.hpp"
#include "cuda/driver.hpp"
#include "cuda/kernel_source.hpp"

namespace bitkiln::cuda {

// From the store, or else compiled. `driver` is 0 where there is none.
jit::Cubin compile(const KernelSource& source, const Device& device, int driver);

struct Launch {
  int blocks_x = 1;
  int blocks_y = 1;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  bool overlaps_previous = false;  // may start before the stream's previous kernel ends
  void* stream = nullptr;
};

// One kernel on one device, in any of its contexts. It is compiled and loaded when first needed,
// and then kept for the life of the process, since a captured graph may refer to it.
class Kernel {
 public:
  // Equal sources give the same Kernel.
  static const Kernel& of(const KernelSource& source, int device);

  // Loads those that are not loaded yet, compiling them side by side.
  static void load_all(const std::vector<const Kernel*>& kernels);

  // A context of the device must be current.
  void launch(const Launch& launch, const void* arguments) const;

  Kernel(KernelSource source, int device) : source_(std::move(source)), device_(device) {}

 private:
  jit::Cubin cubin() const;
  Handle load(const jit::Cubin& cubin) const;

  KernelSource source_;
  int device_;
  mutable std::mutex loading_;
  mutable std::atomic<Handle> handle_ = nullptr;  // a CUkernel
};

}  // namespace bitkiln::cuda
