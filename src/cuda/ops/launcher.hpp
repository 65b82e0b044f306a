#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "backend/step_ops.hpp"
#include "cuda/kernels/ops/config.hpp"
#include "cuda/linear/backend.hpp"
#include "cuda/linear/launch_sequence.hpp"

// Each operation of a step as kernel launches.
namespace bitkiln::cuda {

// Memory whose size a dry run finds out.
struct Scratch {
  // A dry run works out addresses that it never reads, and C++ forbids an offset from null.
  alignas(256) static inline std::byte placeholder;

  std::byte* start = &placeholder;
  int64_t bytes = 0;

  template <class T>
  T* take(int64_t count) {
    bytes = std::max<int64_t>(bytes, count * sizeof(T));
    return reinterpret_cast<T*>(start);
  }
};

struct StepScratch {
  Scratch within_op;
  Scratch squares;    // of the residual stream, from one multiplication to the next ones
  Scratch maxima;     // of the scores' chunks
  Scratch arrivals;   // attention's counters, which start as zeros
  Scratch stack_ids;  // of a MultiplyMixed's routes, in each of its stacks
};

// What the operations of one pass over a step share.
class Launcher {
 public:
  Launcher(const ops::Step& step, const Target& target, StepScratch& scratch, Stream stream)
      : step(step), target(target), scratch(scratch), stream_(stream) {}

  const ops::Step& step;
  const Target& target;
  StepScratch& scratch;
  KnownRoutes known_routes;  // that the latest multiplication left

  Real type() const { return real_of(step.dtype); }
  SequenceArguments sequences() const;

  // The step's first kernel waits for all earlier work, so later ones may read the lengths, the
  // caches and the weights before their predecessor has ended.
  LaunchOrder next_order() {
    return {stream_, std::exchange(has_begun_, true) && target.overlaps, target.overlaps};
  }

  // Launches kernels/ops/`name`.cuh, after `constants` and that of kType.
  void launch(const char* name, const std::string& constants, Launch grid, const void* arguments);

 private:
  Stream stream_;
  bool has_begun_ = false;
};

NormWeights weights_of(const ops::RmsNorm& norm);
HalfColumns columns_of(const ops::Columns& columns);

// It must be the first of its step.
void launch(Launcher& launcher, const ops::Embed& op);
void launch(Launcher& launcher, const ops::AddAndNorm& op);
void launch(Launcher& launcher, const ops::Activate& op);
void launch(Launcher& launcher, const ops::ChooseExperts& op);
void launch(Launcher& launcher, const ops::MultiplyMixed& op);
void launch(Launcher& launcher, const ops::Advance& op);
void launch(Launcher& launcher, const ops::Attend& op);
void launch(Launcher& launcher, const ops::DeltaRule& op);
void launch(Launcher& launcher, const ops::Score& op);
// Score leaves the maxima that this needs. Without a Score before it, it makes them itself.
void launch(Launcher& launcher, const ops::Sample& op, bool follows_score);

}  // namespace bitkiln::cuda
