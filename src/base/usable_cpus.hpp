#pragma once

#include <filesystem>
#include <optional>

namespace bitkiln {

// The CPUs' worth of time that this process's control groups allow, rounded up, if they limit it.
// Tests give another `root` for /proc and /sys.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

// The CPUs in the calling thread's affinity mask, or the quota if that is less.
int usable_cpus();

}  // namespace bitkiln
