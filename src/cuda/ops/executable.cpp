#include "cuda/ops/executable.hpp"

#include <array>
#include <optional>
#include <set>

#include "base/error.hpp"
#include "cuda/ops/fusion.hpp"
#include "cuda/runtime/graph.hpp"

namespace bitkiln::cuda {
namespace {

constexpr int64_t kScratchAlignment = 256;

void clear_async(std::byte* memory, int64_t bytes, void* stream) {
  static const DriverFunction<std::byte*, unsigned char, size_t, void*> fill("cuMemsetD8Async");
  if (bytes > 0) fill(memory, 0, bytes, stream);
}

// Notes the kernels that a pass would launch.
class DryRun final : public LaunchSink {
 public:
  bool needs_arguments() const override { return false; }

  void add(const Kernel& kernel, const Launch& launch, const void* /*arguments*/) override {
    kernels.push_back(&kernel);
    grids.push_back(launch);
  }

  std::vector<const Kernel*> kernels;
  std::vector<Launch> grids;
};

class GpuStep final : public ops::Executable {
 public:
  GpuStep(ops::Step step, Target target) : step_(std::move(step)), target_(std::move(target)) {
    if (step_.dtype != DType::kF16 && step_.dtype != DType::kBF16)
      fail("on a GPU the decoder takes float16 or bfloat16, not {}", name_of(step_.dtype));
    check_supported(target_.device);
    ops_ = fuse(step_, target_);
    launch_all(&dry_run_);
  }

  const std::vector<const Kernel*>& kernels() const { return dry_run_.kernels; }

  void allocate_scratch(const ops::Allocate& allocate) {
    const std::array parts{&scratch_.within_op, &scratch_.squares, &scratch_.maxima,
                           &scratch_.arrivals, &scratch_.stack_ids};
    int64_t total = 0;
    for (const Scratch* part : parts) total += round_up(part->bytes, kScratchAlignment);
    std::byte* next = allocate(total);
    for (Scratch* part : parts) {
      part->start = next;
      next += round_up(part->bytes, kScratchAlignment);
    }
  }

  void run(const Threads& /*threads*/, void* stream) override {
    const OnDevice on_device(target_.index);
    // A step that runs only once, as a prompt's does, is not worth a graph.
    if (!has_run_ || is_capturing(stream)) {
      if (!has_run_) clear_async(scratch_.arrivals.start, scratch_.arrivals.bytes, stream);
      launch_all(stream);
      has_run_ = true;
      return;
    }
    if (!graph_) {
      GraphBuilder builder;
      launch_all(&builder);
      graph_.emplace(builder);
    }
    graph_->launch(stream);
  }

  std::string describe() const override {
    std::string lines;
    for (size_t i = 0; i < kernels().size(); ++i) {
      const Launch& grid = dry_run_.grids[i];
      lines += text("{}: {} x {} thread blocks of {}\n", kernels()[i]->source().label,
                    grid.blocks_x, grid.blocks_y, grid.threads);
    }
    return lines;
  }

 private:
  void launch_all(Stream stream) {
    Launcher launcher(step_, target_, scratch_, stream);
    for (const FusedOp& fused : ops_) {
      std::visit(
          [&]<class Op>(const Op& op) {
            if constexpr (std::is_same_v<Op, ops::Multiply>) {
              launch_multiply(launcher, fused);
            } else if constexpr (std::is_same_v<Op, ops::Sample>) {
              launch(launcher, op, ops_.size() > 1);
            } else {
              launch(launcher, op);
            }
          },
          fused.op);
    }
  }

  ops::Step step_;
  Target target_;
  std::vector<FusedOp> ops_;
  StepScratch scratch_;
  DryRun dry_run_;
  bool has_run_ = false;
  std::optional<Graph> graph_;
};

}  // namespace

std::unique_ptr<ops::Executable> make_executable(const ops::Step& step, int device,
                                                 const ops::Allocate& allocate) {
  auto executable = std::make_unique<GpuStep>(step, target_for(device));
  executable->allocate_scratch(allocate);
  Kernel::load_all(executable->kernels());
  return executable;
}

std::vector<KernelSource> kernels_of(std::span<const ops::Step> steps, const Target& target) {
  std::set<const Kernel*> seen;
  std::vector<KernelSource> sources;
  for (const ops::Step& step : steps) {
    const GpuStep planned(step, target);
    for (const Kernel* kernel : planned.kernels()) {
      if (seen.insert(kernel).second) sources.push_back(kernel->source());
    }
  }
  return sources;
}

}  // namespace bitkiln::cuda
