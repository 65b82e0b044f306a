#pragma once

#include <map>
#include <mutex>

#include "cuda/linear/stage.hpp"

// The stages of a layer's call, in their order. Each keeps references to what it is made from.
namespace bitkiln::cuda {

// Sorts the routes by expert and cuts them into tiles, unless the previous multiplication has.
class SortStage final : public Stage {
 public:
  std::vector<KernelSource> sources(bool routed) const override;
  int64_t workspace_bytes(const Call& call) const override { return RouteTables::bytes(call); }
  bool is_needed(const Run& run) const override { return run.shape().routed; }
  void launch(Run& run, std::byte* workspace, const LaunchOrder& order) const override;
};

// Permutes, pads or transforms x into workspace.
class InputStage final : public Stage {
 public:
  InputStage(const InputSteps& steps, const Problem& problem) : steps_(steps), problem_(problem) {}

  std::vector<KernelSource> sources(bool /*routed*/) const override { return {steps_.source()}; }
  int64_t workspace_bytes(const Call& call) const override;
  bool is_needed(const Run& run) const override { return !steps_.can_skip(run.call); }
  void launch(Run& run, std::byte* workspace, const LaunchOrder& order) const override;

 private:
  const InputSteps& steps_;
  const Problem& problem_;
};

// Rounds x for the 8-bit tensor cores.
class RoundingStage final : public Stage {
 public:
  explicit RoundingStage(const Problem& problem) : problem_(problem) {}

  std::vector<KernelSource> sources(bool routed) const override;
  int64_t workspace_bytes(const Call& call) const override;
  bool is_needed(const Run& run) const override { return run.shape().byte_operands; }
  void launch(Run& run, std::byte* workspace, const LaunchOrder& order) const override;

 private:
  const Problem& problem_;
};

// The multiplication. It writes y or, if an output stage follows, its own workspace.
class ProductStage final : public Stage {
 public:
  ProductStage(const OutputSteps& output, const Problem& problem)
      : output_(output), table_(problem), routed_table_(problem) {}

  // A call is direct if it needs no stage for its input or output.
  ScheduleTable::Choice choose(const Call& call, const Fusion& fusion, bool is_direct) const;

  std::vector<KernelSource> sources(bool routed, const Epilogue& epilogue) const;

  std::vector<KernelSource> sources(bool routed) const override { return sources(routed, {}); }
  int64_t workspace_bytes(const Call& call) const override;
  bool is_needed(const Run& /*run*/) const override { return true; }
  void launch(Run& run, std::byte* workspace, const LaunchOrder& order) const override;

 private:
  struct FusedKernel {
    KernelShape shape;
    Epilogue epilogue;
    const Kernel* kernel;
  };

  const Kernel& kernel_for(const Run& run) const;

  const OutputSteps& output_;
  ScheduleTable table_;
  RoutedScheduleTable routed_table_;
  mutable std::mutex fusing_;  // guards the next two
  mutable std::vector<FusedKernel> fused_kernels_;
  mutable std::map<std::pair<int, int>, Schedule> picking_schedules_;  // by experts and top_k
};

// Transforms or copies the product into y.
class OutputStage final : public Stage {
 public:
  explicit OutputStage(const OutputSteps& steps) : steps_(steps) {}

  std::vector<KernelSource> sources(bool /*routed*/) const override { return {steps_.source()}; }
  int64_t workspace_bytes(const Call& /*call*/) const override { return 0; }
  bool is_needed(const Run& run) const override { return !steps_.can_skip(run.call); }
  void launch(Run& run, std::byte* workspace, const LaunchOrder& order) const override;

 private:
  const OutputSteps& steps_;
};

}  // namespace bitkiln::cuda
