#pragma once

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.hpp"

namespace bitkiln {

// The caller's threads. The library starts none of its own for a call unless given own_threads().
class Threads {
 public:
  using Task = void (*)(const void* context, int64_t index);

  virtual ~Threads() = default;

  virtual int count() const = 0;

  // Runs task(context, i) once for each i below `tasks`, in any order and on any of the threads,
  // and returns when all have ended. A task may not throw or wait for another.
  virtual void run(int64_t tasks, Task task, const void* context) const = 0;

  // Calls body(i) for each i below `tasks`, and rethrows the first exception. Allocates nothing.
  template <class Body>
  void for_each(int64_t tasks, const Body& body) const {
    run_catching(
        tasks, [](const void* context, int64_t i) { (*static_cast<const Body*>(context))(i); },
        &body);
  }

  // Calls body(begin, end) on consecutive ranges that cover [0, size), `grain` items to a range.
  template <class Body>
  void for_ranges(int64_t size, int64_t grain, const Body& body) const {
    for_each(ceil_div(size, grain),
             [&](int64_t i) { body(i * grain, std::min(size, (i + 1) * grain)); });
  }

 private:
  void run_catching(int64_t tasks, Task task, const void* context) const;
};

// The calling thread alone.
const Threads& one_thread();

// A pool with one thread per usable CPU, for callers that bring none. It survives fork, and runs
// the tasks on the calling thread while another caller has it.
const Threads& own_threads();

}  // namespace bitkiln
