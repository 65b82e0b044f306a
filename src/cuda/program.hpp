#pragma once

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
  void multiply(const Call& call, bool overlap) const;
  std::string explain(const Call& call) const;

 private:
  struct Workspace;

  Workspace workspace_of(const Call& run) const;
  void multiply_run(const Call& run, int first_route, bool overlap) const;

  const Blueprint& blueprint_;
  const PackedMatrix& matrix_;
  Planner planner_;
  RoutedPlanner routed_planner_;
  InputSteps input_;
  OutputSteps output_;
  std::vector<const Kernel*> kernels_;  // in the order of sources()
  std::vector<const Kernel*> routed_kernels_;
};

}  // namespace bitkiln::cuda
