#pragma once

#include <array>
#include <string>
#include <vector>

#include "cuda/linear/routing.hpp"
#include "cuda/linear/row_steps.hpp"

namespace bitkiln::cuda {

// At most kMaxLaunchRows rows of a call, on their way through the stages.
struct Run {
  const Call& call;
  const Fusion& fusion;
  ScheduleTable::Choice choice;
  MultiplyArguments arguments;  // the stages before the product point these at what they make
  RowRouting routing = {};

  const KernelShape& shape() const { return choice.schedule.shape; }
};

// One kernel launch of a layer's call.
class Stage {
 public:
  virtual ~Stage() = default;

  // Every kernel that it may launch for calls with, or without, routes.
  virtual std::vector<KernelSource> sources(bool routed) const = 0;
  // It does not depend on the schedule, and is no larger for a later run of the same call.
  virtual int64_t workspace_bytes(const Call& call) const = 0;
  virtual bool is_needed(const Run& run) const = 0;
  virtual void launch(Run& run, std::byte* workspace, const LaunchOrder& order) const = 0;

  // Comes before a launch. It compiles nothing.
  void bind(int device) {
    device_ = device;
    for (const bool routed : {false, true}) {
      for (const KernelSource& source : sources(routed))
        kernels_[routed ? 1 : 0].push_back(&Kernel::of(source, device));
    }
  }

  // In the order of sources().
  const std::vector<const Kernel*>& kernels(bool routed) const { return kernels_[routed ? 1 : 0]; }

 protected:
  int device() const { return device_; }
  const Kernel& only_kernel(const Run& run) const { return *kernels(run.shape().routed).front(); }

 private:
  std::array<std::vector<const Kernel*>, 2> kernels_;
  int device_ = 0;
};

}  // namespace bitkiln::cuda
