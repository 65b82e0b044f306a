#pragma once

#include <cstdint>
#include <memory>

#include "base/arithmetic.hpp"

namespace bitkiln::cpu {

// Uninitialised arrays of floats that start on cache lines, the same number for each worker.
class WorkerFloats {
 public:
  WorkerFloats(int64_t workers, int64_t floats)
      : lines_each_(ceil_div(floats, kLineFloats)), lines_(new Line[workers * lines_each_]) {}

  float* of(int64_t worker) const {
    return reinterpret_cast<float*>(lines_.get() + worker * lines_each_);
  }

 private:
  static constexpr int64_t kLineFloats = 16;
  struct alignas(64) Line {
    float floats[kLineFloats];
  };

  int64_t lines_each_;
  std::unique_ptr<Line[]> lines_;
};

}  // namespace bitkiln::cpu
