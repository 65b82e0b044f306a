#include "base/usable_cpus.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdint>
#include <fstream>
#include <string>
#include <thread>

namespace bitkiln {
namespace {

namespace fs = std::filesystem;

// INT_MAX if the group has no limit, which cgroup v2 writes as "max" and v1 as -1.
int quota_of(const fs::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return INT_MAX;
  return static_cast<int>(std::min<int64_t>((quota - 1) / period + 1, INT_MAX));
}

int cpus_in_affinity_mask() {
  std::array<cpu_set_t, 8> allowed;  // Linux is built for up to 8192 CPUs, and one set holds 1024
  if (sched_getaffinity(0, sizeof(allowed), allowed.data()) == 0) {
    return CPU_COUNT_S(sizeof(allowed), allowed.data());
  }
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

}  // namespace

std::optional<int> cpu_quota(const fs::path& root) {
  int least = INT_MAX;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    const bool is_v2 = controllers.empty();
    if (!is_v2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // Every ancestor's limit applies. A container may see its own group at the top of the mount,
    // and none of the directories that its path names.
    fs::path group = root / (is_v2 ? "sys/fs/cgroup" : "sys/fs/cgroup/cpu");
    least = std::min(least, quota_of(group));
    for (const fs::path& name : fs::path(path).relative_path()) {
      least = std::min(least, quota_of(group /= name));
    }
  }
  return least < INT_MAX ? std::optional(least) : std::nullopt;
}

int usable_cpus() { return std::min(cpus_in_affinity_mask(), cpu_quota().value_or(INT_MAX)); }

}  // namespace bitkiln
