#pragma once

namespace bitkiln {

#if defined(__x86_64__)
template <class Body>
[[gnu::target("avx2,f16c"), gnu::flatten]] void run_with_avx2(const Body& body) {
  body();
}
#endif

// Runs plain loops, and all that they call inline, compiled for 256-bit vectors if the CPU has them.
// The results are the same either way.
template <class Body>
void run_vectorized(const Body& body) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return run_with_avx2(body);
#endif
  body();
}

}  // namespace bitkiln
