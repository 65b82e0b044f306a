#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace bitkiln::cpu {

// Streaming weights misses the TLB at every page, which in a virtual machine costs a tenth of the
// bandwidth. This is only advice, best given before the memory is first written. The range is
// widened to whole pages, so that those of neighbours merge and the process gains few mappings.
inline void prefer_huge_pages(uintptr_t start, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < kHugePage) return;
  const uintptr_t lead = start % getpagesize();
  madvise(reinterpret_cast<void*>(start - lead), bytes + lead, MADV_HUGEPAGE);
}

}  // namespace bitkiln::cpu
