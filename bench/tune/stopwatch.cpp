#include "stopwatch.hpp"

#include <algorithm>
#include <array>

namespace bitkiln::tune {

using cuda::DriverFunction;
using cuda::Handle;

Stopwatch::Stopwatch() {
  constexpr unsigned kNonBlocking = 1;
  DriverFunction<Handle*, unsigned>("cuStreamCreate")(&stream_, kNonBlocking);
}

double Stopwatch::microseconds_per_call(int calls,
                                        const std::function<void(int, void*)>& enqueue) const {
  Handle graph = nullptr;
  Handle runnable = nullptr;
  DriverFunction<Handle, int>("cuStreamBeginCapture_v2")(stream_, 0);
  for (int i = 0; i < calls; ++i) enqueue(i, stream_);
  DriverFunction<Handle, Handle*>("cuStreamEndCapture")(stream_, &graph);
  DriverFunction<Handle*, Handle, uint64_t>("cuGraphInstantiateWithFlags")(&runnable, graph, 0);

  // The replay before the first event warms up.
  std::array<Handle, 4> events{};
  for (Handle& event : events) DriverFunction<Handle*, unsigned>("cuEventCreate")(&event, 0);
  for (Handle event : events) {
    DriverFunction<Handle, Handle>("cuGraphLaunch")(runnable, stream_);
    DriverFunction<Handle, Handle>("cuEventRecord")(event, stream_);
  }
  DriverFunction<Handle>("cuStreamSynchronize")(stream_);
  std::array<float, events.size() - 1> milliseconds{};
  for (size_t i = 0; i < milliseconds.size(); ++i) {
    DriverFunction<float*, Handle, Handle>("cuEventElapsedTime")(&milliseconds[i], events[i],
                                                                 events[i + 1]);
  }
  for (Handle event : events) DriverFunction<Handle>("cuEventDestroy_v2")(event);
  DriverFunction<Handle>("cuGraphExecDestroy")(runnable);
  DriverFunction<Handle>("cuGraphDestroy")(graph);
  std::ranges::sort(milliseconds);
  return 1000.0 * milliseconds[milliseconds.size() / 2] / calls;
}

}  // namespace bitkiln::tune
