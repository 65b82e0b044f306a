#pragma once

#include <algorithm>
#include <bit>
#include <string_view>
#include <vector>

#include "base/context.hpp"
#include "cuda/runtime/kernel.hpp"
#include "weight/trellis.hpp"

#define BITKILN_INLINE inline
#define BITKILN_UNROLL
#define BITKILN_ROLLED

#include "gptqmodel/kernels/foreign_jobs.hpp"
#include "gptqmodel/kernels/trellis_search.hpp"

// Runs the jobs of kernels/foreign_jobs.hpp: on a GPU or, so that their arithmetic can be checked
// without one, on the host.
namespace bitkiln::cuda {

// The twin of foreign.cuh's BlockTeam.
class HostTeam {
 public:
  HostTeam(Element element, int near_bytes) : element_(element), near_(near_bytes) {}

  template <class Body>
  void for_each(int count, const Body& body) const {
    for (int i = 0; i < count; ++i) body(i);
  }

  void sync() const {}
  void* near_memory() const { return near_.data(); }
  void raise(u32* peak, u32 value) const { *peak = std::max(*peak, value); }
  u32 bits_of(float value) const { return std::bit_cast<u32>(value); }
  float from_bits(u32 bits) const { return std::bit_cast<float>(bits); }
  float trellis_value(u32 state) const { return trellis::value(element_, state); }

  static float load(const void* array, Real type, i64 index) {
    return load_float(dtype_of(type), array, index);
  }
  static void store(void* array, Real type, i64 index, float value) {
    store_float(dtype_of(type), array, index, value);
  }

 private:
  static DType dtype_of(Real type) {
    return type == Real::kF16 ? DType::kF16 : type == Real::kBF16 ? DType::kBF16 : DType::kF32;
  }

  Element element_;
  mutable std::vector<std::byte> near_;
};

// The device code of the jobs, embedded by the build.
std::span<const jit::SourceFile> job_headers();

KernelSource job_source(std::string_view job, const ForeignFormat& format);

// `job` is a job's kName.
const Kernel& job_kernel(std::string_view job, const ForeignFormat& format, int device);

// A job that `overlaps` reads nothing before the previous kernel ends, so it may always start
// early.
template <class Job>
void run_job(const ForeignFormat& format, const JobArguments<Job>& arguments,
             const Context& context) {
  const Job& job = arguments.job;
  if (job.tasks() == 0) return;
  if (context.is_host()) {
    context.threads->for_each(job.tasks(), [&](int64_t task) {
      job.run(format, HostTeam(format.record.element, job.near_bytes()), static_cast<int>(task));
    });
    return;
  }
  const Kernel& kernel = job_kernel(Job::kName, format, context.device);
  const OnDevice on_device(context.device);
  kernel.launch({.blocks_x = job.tasks(),
                 .threads = job.threads(),
                 .shared_bytes = job.near_bytes(),
                 .overlaps_previous = arguments.overlaps,
                 .stream = context.stream},
                &arguments);
}

}  // namespace bitkiln::cuda
