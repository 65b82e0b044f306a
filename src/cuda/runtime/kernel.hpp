#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "cuda/runtime/device.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/kernel_source.hpp"

namespace bitkiln::cuda {

// From the store, or else compiled. `driver` is 0 where there is none.
jit::Cubin compile(const KernelSource& source, const Device& device, int driver);

// Graphs have edges for programmatic dependent launch (PDL) only from this driver on.
constexpr int kOldestDriverWithPdlInGraphs = 12030;

class Kernel;
struct Launch;

// Takes launches in a stream's place, to build a graph or only to learn what they are.
class LaunchSink {
 public:
  virtual ~LaunchSink() = default;

  // If not, nothing may call the driver.
  virtual bool needs_arguments() const = 0;
  virtual void add(const Kernel& kernel, const Launch& launch, const void* arguments) = 0;
};

// Where launches go.
struct Stream {
  void* handle = nullptr;  // a CUstream
  LaunchSink* sink = nullptr;

  Stream() = default;
  Stream(void* handle) : handle(handle) {}
  Stream(LaunchSink* sink) : sink(sink) {}

  bool needs_arguments() const { return sink == nullptr || sink->needs_arguments(); }
};

bool is_capturing(void* stream);

struct Launch {
  int blocks_x = 1;
  int blocks_y = 1;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  bool overlaps_previous = false;  // may start before the stream's previous kernel ends
  Stream stream = {};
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

  const KernelSource& source() const { return source_; }
  Handle handle() const;  // a CUkernel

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
