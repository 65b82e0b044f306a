#pragma once

#include "base/threads.hpp"

namespace bitkiln {

// Where a call runs: on a stream of a GPU, or on the host's threads. All are the caller's.
struct Context {
  static constexpr int kHost = -1;

  int device = kHost;
  void* stream = nullptr;  // a CUstream
  const Threads* threads = &one_thread();

  bool is_host() const { return device == kHost; }
};

}  // namespace bitkiln
