#pragma once

#include <array>
#include <vector>

#include "cuda/linear/stages.hpp"

namespace bitkiln::cuda {

// Everything that runs for one layer, type of x and model of GPU.
class LaunchSequence {
 public:
  // Keeps references to the first two.
  LaunchSequence(const Blueprint& blueprint, const PackedMatrix& matrix, Problem problem);
  LaunchSequence(const LaunchSequence&) = delete;
  LaunchSequence& operator=(const LaunchSequence&) = delete;

  // What calls with, or without, a Routing may launch.
  std::vector<KernelSource> sources(bool routed) const;

  // The same for calls with this epilogue.
  std::vector<KernelSource> sources(bool routed, const Epilogue& epilogue) const;

  // Comes before any of the rest. It compiles nothing.
  void bind(int device);

  void load_kernels(bool routed) const;
  int64_t workspace_bytes(const Call& call) const;
  // The order's stream takes the place of the call's.
  KnownRoutes multiply(const Call& call, LaunchOrder order, const Fusion& fusion = {}) const;
  std::string explain(const Call& call) const;

  bool can_fuse(const Call& call, const Fusion& fusion) const;

 private:
  // The run of a call that needs no stage but the product.
  Run direct_run(const Call& call, int first_route, const Fusion& fusion) const;
  ScheduleTable::Choice choose(const Call& call, const Fusion& fusion) const;
  int64_t output_bytes(const Fusion& fusion) const;

  const Blueprint& blueprint_;
  const PackedMatrix& matrix_;
  Problem problem_;
  InputSteps input_steps_{blueprint_, problem_};
  OutputSteps output_steps_{blueprint_, problem_};

  SortStage sort_;
  InputStage input_{input_steps_, problem_};
  RoundingStage rounding_{problem_};
  ProductStage product_{output_steps_, problem_};
  OutputStage output_{output_steps_};
  std::array<Stage*, 5> stages_{&sort_, &input_, &rounding_, &product_, &output_};
};

}  // namespace bitkiln::cuda
