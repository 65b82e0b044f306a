#include "cuda/runtime/kernel.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "base/threads.hpp"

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

// Lets this thread load a kernel although a graph is being captured.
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

}  // namespace

bool is_capturing(void* stream) {
  static const DriverFunction<void*, int*> get_capture_status("cuStreamIsCapturing");
  int status = 0;
  get_capture_status(stream, &status);
  return status != 0;  // CU_STREAM_CAPTURE_STATUS_NONE
}

jit::Cubin compile(const KernelSource& source, const Device& device, int driver) {
  std::vector<jit::SourceFile> headers(kernel_headers().begin(), kernel_headers().end());
  headers.insert(headers.end(), source.own_headers.begin(), source.own_headers.end());
  return jit::compile_cubin({source.label, source.text, headers, device.arch(), driver});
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
    if (kernel->handle_.load() == nullptr && std::ranges::count(missing, kernel) == 0) {
      missing.push_back(kernel);
    }
  }
  std::vector<jit::Cubin> cubins(missing.size());
  own_threads().for_each(std::ssize(missing), [&](int64_t i) { cubins[i] = missing[i]->cubin(); });
  // Only this thread has the caller's context.
  for (size_t i = 0; i < missing.size(); ++i) missing[i]->load(cubins[i]);
}

jit::Cubin Kernel::cubin() const { return compile(source_, device(device_), driver_version()); }

// Unlike a module, a library belongs to no context: the driver loads it into each that launches it.
Handle Kernel::load(const jit::Cubin& cubin) const {
  const std::scoped_lock lock(loading_);
  if (Handle loaded = handle_.load()) return loaded;
  const OnDevice on_device(device_);
  const RelaxedCapture relaxed;
  Handle library = nullptr;
  Handle kernel = nullptr;
  Handle function = nullptr;
  int static_bytes = 0;
  DriverFunction<Handle*, const void*, void*, void*, unsigned, void*, void*, unsigned>(
      "cuLibraryLoadData")(&library, cubin.image.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  DriverFunction<Handle*, Handle, const char*>("cuLibraryGetKernel")(&kernel, library,
                                                                     source_.entry.c_str());
  // Loads the code into the current context now, so that the first launch does not wait for that.
  DriverFunction<Handle*, Handle>("cuKernelGetFunction")(&function, kernel);
  DriverFunction<int*, int, Handle, int>("cuKernelGetAttribute")(&static_bytes, kStaticSharedBytes,
                                                                 kernel, device_);
  DriverFunction<int, int, Handle, int>("cuKernelSetAttribute")(
      kMaxDynamicSharedBytes, device(device_).shared_memory - static_bytes, kernel, device_);
  handle_.store(kernel, std::memory_order_release);
  return kernel;
}

Handle Kernel::handle() const {
  Handle loaded = handle_.load(std::memory_order_acquire);
  return loaded != nullptr ? loaded : load(cubin());
}

void Kernel::launch(const Launch& launch, const void* arguments) const {
  if (launch.stream.sink != nullptr) return launch.stream.sink->add(*this, launch, arguments);
  static const DriverFunction<const LaunchConfig*, Handle, const void**, void**> launch_kernel(
      "cuLaunchKernelEx");
  std::array<LaunchAttribute, 2> attributes{};
  int count = 0;
  if (launch.cluster > 1)
    attributes[count++] = {LaunchAttribute::kClusterSize, {launch.cluster, 1, 1}};
  if (launch.overlaps_previous &&
      (driver_version() >= kOldestDriverWithPdlInGraphs || !is_capturing(launch.stream.handle)))
    attributes[count++] = {LaunchAttribute::kProgrammaticSerialization, {1}};
  const LaunchConfig config{{launch.blocks_x, launch.blocks_y, 1},
                            {launch.threads, 1, 1},
                            launch.shared_bytes,
                            launch.stream.handle,
                            attributes.data(),
                            count};
  launch_kernel(&config, handle(), &arguments, nullptr);
}

}  // namespace bitkiln::cuda
