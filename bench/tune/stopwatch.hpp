#pragma once

#include <functional>

#include "cuda/runtime/driver.hpp"

namespace bitkiln::tune {

// Times launches on GPU 0, as one CUDA graph.
class Stopwatch {
 public:
  Stopwatch();

  // The median time of enqueue(i, stream), over replays of the calls with i below `calls`.
  double microseconds_per_call(int calls, const std::function<void(int, void*)>& enqueue) const;

 private:
  cuda::OnDevice on_device_{0};
  cuda::Handle stream_ = nullptr;
};

}  // namespace bitkiln::tune
