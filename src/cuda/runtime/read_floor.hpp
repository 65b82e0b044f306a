#pragma once

#include <cstdint>

namespace bitkiln::cuda {

// Launches a kernel that only reads `count` bytes, for benchmarks. It may write four at `sink`.
void launch_read(const void* bytes, int64_t count, void* sink, int blocks_per_sm, int index,
                 void* stream);

}  // namespace bitkiln::cuda
