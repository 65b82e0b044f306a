#include "builder/jobs.hpp"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <thread>

#include "base/environment.hpp"
#include "builder/words.hpp"

namespace bitkiln::jit {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();
constexpr double kMaxJobs = 1024;

// The number after the first `marker` in a file of the kernel's. "max" is no limit.
double number_in(const char* path, std::string_view marker = "") {
  const std::string content = read_file(path).value_or("");
  const size_t position = content.find(marker);
  if (position == std::string::npos) return kUnlimited;
  const double number = std::strtod(content.c_str() + position + marker.size(), nullptr);
  return number > 0 ? number : kUnlimited;
}

double usable_cpus() {
  cpu_set_t allowed;
  const double cpus = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0
                          ? CPU_COUNT(&allowed)
                          : std::thread::hardware_concurrency();
  const char* quota_file = "/sys/fs/cgroup/cpu.max";  // "<quota> <period>"
  const double quota = number_in(quota_file);
  return quota == kUnlimited ? cpus : std::min(cpus, std::ceil(quota / number_in(quota_file, " ")));
}

double usable_bytes() {
  // Of what a container has in use, the page cache gives way; anonymous memory does not.
  const double used = number_in("/sys/fs/cgroup/memory.stat", "anon ");
  return std::min({number_in("/proc/meminfo", "MemAvailable:") * 1024,
                   number_in("/sys/fs/cgroup/memory.max") - (used == kUnlimited ? 0 : used),
                   number_in("/sys/fs/cgroup/memory/memory.limit_in_bytes")});
}

}  // namespace

int job_limit(int64_t bytes_per_job) {
  double limit = number_variable("MAX_JOBS", 0);
  if (limit == 0) {
    limit = std::min(usable_cpus(), usable_bytes() / static_cast<double>(bytes_per_job));
  }
  return static_cast<int>(std::clamp(limit, 1.0, kMaxJobs));
}

void run_jobs(const std::vector<std::function<void()>>& jobs, int limit) {
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr first_failure;
  const auto work = [&] {
    for (size_t index = next++; index < jobs.size(); index = next++) {
      try {
        jobs[index]();
      } catch (...) {
        const std::lock_guard guard(mutex);
        if (!first_failure) first_failure = std::current_exception();
        next = jobs.size();
      }
    }
  };
  {
    std::vector<std::jthread> workers;
    for (size_t i = 1; i < std::min<size_t>(limit, jobs.size()); ++i) workers.emplace_back(work);
    work();
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

}  // namespace bitkiln::jit
