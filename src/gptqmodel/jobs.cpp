#include "gptqmodel/jobs.hpp"

#include <map>
#include <mutex>
#include <tuple>

#include "base/text.hpp"

namespace bitkiln::cuda {

KernelSource job_source(std::string_view job, const ForeignFormat& format) {
  return {"bitkiln_job", text("{} for {}-bit codes", job, format.record.bits),
          specialised(text("#define BITKILN_JOB {}\n"
                           "constexpr int kOrder = {};\n"
                           "constexpr RecordFormat kRecord{};\n",
                           job, static_cast<int>(format.order), initializer_of(format.record)),
                      "gptqmodel/kernels/foreign"),
          job_headers()};
}

const Kernel& job_kernel(std::string_view job, const ForeignFormat& format, int device) {
  static std::mutex mutex;
  static auto& kernels = *new std::map<std::tuple<int, std::string_view, u64>, const Kernel*>;
  const std::scoped_lock lock(mutex);
  const Kernel*& kernel = kernels[{device, job, format.key()}];
  if (kernel == nullptr) kernel = &Kernel::of(job_source(job, format), device);
  return *kernel;
}

}  // namespace bitkiln::cuda
