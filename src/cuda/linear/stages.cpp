#include "cuda/linear/stages.hpp"

#include "cuda/linear/rounding.hpp"

namespace bitkiln::cuda {

std::vector<KernelSource> SortStage::sources(bool routed) const {
  return routed ? std::vector{route_source()} : std::vector<KernelSource>{};
}

void SortStage::launch(Run& run, std::byte* workspace, const LaunchOrder& order) const {
  const RouteTables tables(run.call, workspace);
  RoutedTiles& routed = run.arguments.routed;
  routed.settled = run.fusion.known.heights == run.shape().heights();
  if (!routed.settled) tables.launch_sort(only_kernel(run), run.call, run.shape(), order);
  tables.add_to(routed);
  run.routing.sorted = tables.sorted();
}

int64_t InputStage::workspace_bytes(const Call& call) const {
  return steps_.can_skip(call) ? 0 : call.rows * problem_.blocks * kBlockSlots * 2;
}

void InputStage::launch(Run& run, std::byte* workspace, const LaunchOrder& order) const {
  steps_.launch(only_kernel(run), run.call, workspace, run.routing, order);
  MultiplyArguments& arguments = run.arguments;
  arguments.x = reinterpret_cast<const char*>(workspace);
  arguments.x_lines = 2 * problem_.blocks;
  arguments.x_pitch = i64{arguments.x_lines} * kLineBytes;
  // The rows now lie in the order of the sorted routes.
  arguments.routed.first_route = arguments.routed.routes_per_row = 0;
}

std::vector<KernelSource> RoundingStage::sources(bool /*routed*/) const {
  if (!problem_.rounds_activations) return {};
  return {rounding_source(problem_.format)};
}

int64_t RoundingStage::workspace_bytes(const Call& call) const {
  return rounding_bytes(problem_, call.rows);
}

void RoundingStage::launch(Run& run, std::byte* workspace, const LaunchOrder& order) const {
  launch_rounding(only_kernel(run), problem_, run.arguments, workspace, order);
}

ScheduleTable::Choice ProductStage::choose(const Call& call, const Fusion& fusion,
                                           bool is_direct) const {
  const auto rows = static_cast<int>(call.rows);
  if (call.routing == nullptr) return table_.choose(rows);
  const auto experts = static_cast<int>(call.routing->experts);
  if (fusion.picked.logits == nullptr) {
    return is_direct && routed_table_.may_leave_unsorted(rows, experts)
               ? routed_table_.choose_unsorted(rows)
               : routed_table_.choose(rows, experts);
  }
  const std::pair key{experts, fusion.picked.top_k};
  const std::scoped_lock lock(fusing_);
  if (!picking_schedules_.contains(key))
    picking_schedules_[key] = schedule_for_picked_experts(table_.problem(), experts, key.second);
  return {picking_schedules_[key]};
}

std::vector<KernelSource> ProductStage::sources(bool routed, const Epilogue& epilogue) const {
  std::vector<KernelSource> all;
  for (const KernelShape& shape : routed ? routed_table_.shapes() : table_.shapes())
    all.push_back(multiply_source(table_.problem().format, shape, epilogue));
  return all;
}

int64_t ProductStage::workspace_bytes(const Call& call) const {
  return output_.can_skip(call) ? 0 : call.rows * output_.staged_stride() * 2;
}

const Kernel& ProductStage::kernel_for(const Run& run) const {
  const KernelShape& shape = run.shape();
  const Epilogue& epilogue = run.fusion.epilogue;
  if (shape.picks_among == 0 && epilogue == Epilogue{})
    return *kernels(shape.has_experts())[run.choice.shape];
  const std::scoped_lock lock(fusing_);
  for (const FusedKernel& known : fused_kernels_) {
    if (known.shape == shape && known.epilogue == epilogue) return *known.kernel;
  }
  const Kernel& kernel =
      Kernel::of(multiply_source(table_.problem().format, shape, epilogue), device());
  fused_kernels_.push_back({shape, epilogue, &kernel});
  return kernel;
}

void ProductStage::launch(Run& run, std::byte* workspace, const LaunchOrder& order) const {
  if (!output_.can_skip(run.call)) {
    run.arguments.y = reinterpret_cast<char*>(workspace);
    run.arguments.y_pitch = 2 * output_.staged_stride();
  }
  launch_multiply(kernel_for(run), table_.problem(), run.choice.schedule, run.arguments, order);
}

void OutputStage::launch(Run& run, std::byte* /*workspace*/, const LaunchOrder& order) const {
  steps_.launch(only_kernel(run), run.call, run.arguments.y, run.routing, order);
}

}  // namespace bitkiln::cuda
