#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "cuda/routing.hpp"
#include "cuda/row_steps.hpp"

namespace bitkiln::cuda {

// Everything that runs for one layer, type of x and model of GPU.
class Program {
 public:
  // Keeps references to the first two.
  Program(const Blueprint& blueprint, const PackedMatrix& matrix, const Problem& problem);

  // What calls with, or without, a Routing may launch.
  std::vector<KernelSource> sources(bool routed) const;

  // Comes before any of the rest. It compiles nothing.
  void bind(int device);

  void load_kernels(bool routed) const;
  int64_t workspace_bytes(const Call& call) const;
  // The turn takes the place of the call's stream.
  void multiply(const Call& call, Turn turn, const Fusion& fusion = {}) const;
  std::string explain(const Call& call) const;

  bool can_fuse(const Call& call, const Fusion& fusion) const;
  // Up to `bytes` of the call's weights, in the order in which it reads them, from `begin` on.
  Prefetch prefetch_of(const Call& call, const Fusion& fusion, int64_t begin, int64_t bytes) const;

 private:
  struct Workspace;

  Workspace workspace_of(const Call& run) const;
  Planner::Choice choice_for(const Call& run, const Fusion& fusion) const;
  const Kernel& fused_kernel(const KernelShape& shape, const Epilogue& epilogue) const;
  void multiply_run(const Call& run, int first_route, Turn turn, const Fusion& fusion) const;

  const Blueprint& blueprint_;
  const PackedMatrix& matrix_;
  Planner planner_;
  RoutedPlanner routed_planner_;
  InputSteps input_;
  OutputSteps output_;
  std::vector<const Kernel*> kernels_;  // in the order of sources()
  std::vector<const Kernel*> routed_kernels_;
  int device_ = 0;

  struct FusedKernel {
    KernelShape shape;
    Epilogue epilogue;
    const Kernel* kernel;
  };

  mutable std::mutex fusing_;  // guards the next two
  mutable std::vector<FusedKernel> fused_kernels_;
  mutable std::map<std::pair<int, int>, Plan> picking_plans_;  // by experts and top_k
};

}  // namespace bitkiln::cuda
