#pragma once

#include "base/cpuid.hpp"

// For code outside the backends, whose results are the same on every instruction set.
#if defined(__x86_64__)
#define BITKILN_AVX2 gnu::target("avx2,f16c")
#endif

namespace bitkiln {

#ifdef BITKILN_AVX2
inline bool has_avx2() { return x86_features().avx2; }

template <class Body>
[[BITKILN_AVX2, gnu::flatten]] void run_with_avx2(const Body& body) {
  const Body local = body;  // stores of bytes could alias the original's captures
  local();
}
#endif

// Runs plain loops, and all that they call inline, compiled for 256-bit vectors if the CPU has
// them.
template <class Body>
void run_vectorized(const Body& body) {
#ifdef BITKILN_AVX2
  if (has_avx2()) return run_with_avx2(body);
#endif
  body();
}

}  // namespace bitkiln
