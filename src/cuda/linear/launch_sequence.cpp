#include "cuda/linear/launch_sequence.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace bitkiln::cuda {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;

// No later run of a call needs more workspace, since each starts a multiple of 16 bytes on.
Call first_run(Call call) {
  call.rows = std::clamp<int64_t>(call.rows, 1, kMaxLaunchRows);
  return call;
}

int64_t share_of_workspace(const Stage& stage, const Call& call) {
  return round_up(stage.workspace_bytes(call), kWorkspaceAlignment);
}

}  // namespace

LaunchSequence::LaunchSequence(const Blueprint& blueprint, const PackedMatrix& matrix,
                               Problem problem)
    : blueprint_(blueprint), matrix_(matrix), problem_(std::move(problem)) {}

std::vector<KernelSource> LaunchSequence::sources(bool routed) const {
  std::vector<KernelSource> all;
  for (const Stage* stage : stages_) std::ranges::move(stage->sources(routed), back_inserter(all));
  return all;
}

std::vector<KernelSource> LaunchSequence::sources(bool routed, const Epilogue& epilogue) const {
  std::vector<KernelSource> all = product_.sources(routed, epilogue);
  for (const Stage* stage : stages_) {
    if (stage != &product_) std::ranges::move(stage->sources(routed), back_inserter(all));
  }
  return all;
}

void LaunchSequence::bind(int device) {
  for (Stage* stage : stages_) stage->bind(device);
}

void LaunchSequence::load_kernels(bool routed) const {
  std::vector<const Kernel*> all;
  for (const Stage* stage : stages_) std::ranges::copy(stage->kernels(routed), back_inserter(all));
  Kernel::load_all(all);
}

int64_t LaunchSequence::workspace_bytes(const Call& call) const {
  const Call largest = first_run(call);
  int64_t bytes = 0;
  for (const Stage* stage : stages_) bytes += share_of_workspace(*stage, largest);
  return bytes;
}

bool LaunchSequence::can_fuse(const Call& call, const Fusion& fusion) const {
  const Epilogue& epilogue = fusion.epilogue;
  const bool picks = fusion.picked.logits != nullptr;
  if (problem_.batch_invariant || !output_steps_.can_skip(call)) return false;
  if (picks && !input_steps_.can_skip(call)) return false;
  if (epilogue.scales_rows && input_steps_.changes_values()) return false;
  if ((epilogue.scales_rows || epilogue.adds_residual) && !picks &&
      (call.routing != nullptr || call.rows > kMostFusedRows)) {
    return false;
  }
  if (epilogue.activates && epilogue.alternates == matrix_.pairs_gates()) return false;
  return !(epilogue.activates || epilogue.adds_residual) ||
         blueprint_.out_features() == int64_t{matrix_.strips()} * kStripChannels;
}

ScheduleTable::Choice LaunchSequence::choose(const Call& call, const Fusion& fusion) const {
  return product_.choose(
      call, fusion,
      call.routing != nullptr && input_steps_.can_skip(call) && output_steps_.can_skip(call));
}

// Of a row of y.
int64_t LaunchSequence::output_bytes(const Fusion& fusion) const {
  return 2 * (blueprint_.out_features() / (fusion.epilogue.activates ? 2 : 1));
}

Run LaunchSequence::direct_run(const Call& call, int first_route, const Fusion& fusion) const {
  Run run{call, fusion, choose(call, fusion), weight_arguments(blueprint_, matrix_, call.packed)};
  if (fusion.epilogue.activates) run.choice.schedule.shape.stages_outputs = false;
  MultiplyArguments& arguments = run.arguments;
  if (call.codes != nullptr)
    arguments.tails = std::exchange(arguments.records, reinterpret_cast<const char*>(call.codes));
  arguments.rows = static_cast<int>(call.rows);
  arguments.picked = fusion.picked;
  arguments.epilogue = fusion.arguments;
  arguments.x = static_cast<const char*>(call.x);
  arguments.x_lines = static_cast<int>(2 * blueprint_.in_features() / kLineBytes);
  arguments.x_pitch = 2 * (call.rows == 1 ? blueprint_.in_features() : call.x_stride);
  arguments.y = static_cast<char*>(call.y);
  arguments.y_pitch = output_bytes(fusion);
  const bool transforms = output_steps_.transforms();
  arguments.channels =
      static_cast<int>(transforms ? blueprint_.matrix.channels : blueprint_.out_features());
  arguments.bias = transforms ? nullptr : call.bias;
  arguments.bias_type = real_of(call.bias_dtype);
  if (call.routing != nullptr) {
    run.routing = {nullptr, call.routing->expert_stride, first_route,
                   static_cast<int>(call.routing->routes_per_row)};
    arguments.routed = {
        .counts = nullptr,
        .tiles = nullptr,
        .sorted = nullptr,
        .final_y = static_cast<unsigned short*>(call.y),
        .expert_stride = run.routing.expert_stride,
        .outputs = fusion.keeps_unrouted ? 0 : static_cast<int>(arguments.y_pitch / 2),
        .first_route = first_route,
        .routes_per_row = run.routing.routes_per_row,
        .settled = fusion.known.exist};
    arguments.listed = ids_of(*call.routing);
  }
  return run;
}

KnownRoutes LaunchSequence::multiply(const Call& call, LaunchOrder order,
                                     const Fusion& fusion) const {
  if (problem_.portable) order = {order.stream};
  KnownRoutes known;
  for (int64_t row = 0; row < call.rows; row += kMaxLaunchRows) {
    Call part = call;
    part.rows = std::min<int64_t>(kMaxLaunchRows, call.rows - row);
    Routing routing;
    if (call.routing != nullptr) {
      routing = *call.routing;
      routing.ids = static_cast<const char*>(routing.ids) + row * size_of(routing.id_dtype);
      part.routing = &routing;
    }
    part.x = static_cast<const char*>(call.x) + row / routing.routes_per_row * call.x_stride * 2;
    part.y = static_cast<char*>(call.y) + row * output_bytes(fusion);
    Run run = direct_run(part, static_cast<int>(row % routing.routes_per_row), fusion);
    std::byte* workspace = call.workspace;
    for (const Stage* stage : stages_) {
      if (!stage->is_needed(run)) continue;
      stage->launch(run, workspace, order);
      workspace += share_of_workspace(*stage, part);
      // Only the first kernel can follow one that writes the weights.
      order.overlaps_previous = order.overlaps_next;
    }
    // Later runs overwrite the tables of earlier ones.
    if (call.routing != nullptr && call.rows <= kMaxLaunchRows)
      known = {true, run.shape().routed ? run.shape().heights() : TileHeights{}};
  }
  return known;
}

std::string LaunchSequence::explain(const Call& call) const {
  const Call part = first_run(call);
  const Fusion none;
  const Run run{part, none, choose(part, none), {}};
  const Schedule& schedule = run.choice.schedule;
  const Tiling tiling = schedule.tiling(matrix_.strips(), static_cast<int>(part.rows));
  std::string steps =
      text("{} {}, {} x {} tiles; {}", problem_.device.arch(), describe(schedule.shape),
           tiling.row_tiles, tiling.channel_tiles, blueprint_.matrix.describe());
  const char* place = "before";
  for (const Stage* stage : stages_) {
    if (stage == &product_) {
      place = "after";
    } else if (stage->is_needed(run)) {
      steps += text("; {} it: {}", place, stage->sources(false).front().label);
    }
  }
  return steps;
}

}  // namespace bitkiln::cuda
