#include "cuda/kernel.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "core/threads.hpp"

namespace bitkiln::cuda {
namespace {

// CUlaunchAttribute and CUlaunchConfig
struct LaunchAttribute {
  enum : int { kClusterSize = 4, kProgrammaticSerialization = 6 } id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<int, 3> grid;
  std::array<int, 3> block;
  int shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  int attribute_count;
};

// CUfunction_attribute
constexpr int kStaticSharedBytes = 1;
constexpr int kMaxDynamicSharedBytes = 8;

// Lets this thread load a module although a graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { exchange_(&mode_); }
  ~RelaxedCapture() { exchange_.ignoring_failure(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  DriverFunction<int*> exchange_{"cuThreadExchangeStreamCaptureMode"};
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

Handle load(const KernelSource& source, int index) {
  const jit::Cubin cubin = compile(source, device(index), driver_version());
  const OnDevice on_device(index);
  const RelaxedCapture relaxed;
  Handle module = nullptr;
  Handle function = nullptr;
  int static_bytes = 0;
  DriverFunction<Handle*, const void*>("cuModuleLoadData")(&module, cubin.image.data());
  DriverFunction<Handle*, Handle, const char*>("cuModuleGetFunction")(&function, module,
                                                                      source.entry.c_str());
  DriverFunction<int*, int, Handle>("cuFuncGetAttribute")(&static_bytes, kStaticSharedBytes,
                                                          function);
  DriverFunction<Handle, int, int>("cuFuncSetAttribute")(
      function, kMaxDynamicSharedBytes, device(index).shared_memory - static_bytes);
  return function;
}

}  // namespace

jit::Cubin compile(const KernelSource& source, const Device& device, int driver) {
  return jit::compile_cubin({source.label, source.text, kernel_headers(), device.arch(), driver});
}

const Kernel& Kernel::of(const KernelSource& source, int device) {
  static std::mutex mutex;
  static auto& kernels = *new std::map<std::pair<int, std::string>, Kernel>;
  const std::scoped_lock lock(mutex);
  return kernels.try_emplace({device, source.text}, source, device).first->second;
}

void Kernel::load_all(const std::vector<const Kernel*>& kernels) {
  std::vector<const Kernel*> missing;
  for (const Kernel* kernel : kernels) {
    if (kernel->function_.load() == nullptr && std::ranges::count(missing, kernel) == 0) {
      missing.push_back(kernel);
    }
  }
  own_threads().for_each(std::ssize(missing), [&](int64_t i) { missing[i]->function(); });
}

Handle Kernel::function() const {
  if (Handle loaded = function_.load(std::memory_order_acquire)) return loaded;
  const std::scoped_lock lock(loading_);
  if (function_.load() == nullptr) function_.store(load(source_, device_));
  return function_.load();
}

void Kernel::launch(const Launch& launch, const void* arguments) const {
  static const DriverFunction<const LaunchConfig*, Handle, const void**, void**> launch_kernel(
      "cuLaunchKernelEx");
  std::array<LaunchAttribute, 2> attributes{};
  int count = 0;
  if (launch.cluster > 1)
    attributes[count++] = {LaunchAttribute::kClusterSize, {launch.cluster, 1, 1}};
  if (launch.overlaps_previous)
    attributes[count++] = {LaunchAttribute::kProgrammaticSerialization, {1}};
  const LaunchConfig config{{launch.blocks_x, launch.blocks_y, 1},
                            {launch.threads, 1, 1},
                            launch.shared_bytes,
                            launch.stream,
                            attributes.data(),
                            count};
  launch_kernel(&config, function(), &arguments, nullptr);
}

}  // namespace bitkiln::cuda
