#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace bitkiln::jit {

// MAX_JOBS, or else as many as this process's CPUs and free memory allow.
int job_limit(int64_t bytes_per_job);

// Runs the jobs in order, `limit` at a time. After a failure it starts no more, waits for those
// under way, whose results are worth keeping, and rethrows.
void run_jobs(const std::vector<std::function<void()>>& jobs, int limit);

}  // namespace bitkiln::jit
