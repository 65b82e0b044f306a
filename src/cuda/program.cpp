#include "cuda/program.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "cuda/rounding.hpp"

namespace bitkiln::cuda {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;

// Places in a list of kernels. The planner's shapes follow, then rounding and routing.
enum KernelIndex : size_t { kInputKernel, kOutputKernel, kFirstShape };

// No later run of a call needs more workspace, since each starts a multiple of 16 bytes on.
Call first_run(Call call) {
  call.rows = std::clamp<int64_t>(call.rows, 1, kMaxLaunchRows);
  return call;
}

}  // namespace

// Offsets. The staged input comes first.
struct Program::Workspace {
  int64_t output;
  int64_t rounded;
  int64_t routes;
  int64_t bytes;
};

Program::Program(const Blueprint& blueprint, const PackedMatrix& matrix, const Problem& problem)
    : blueprint_(blueprint),
      matrix_(matrix),
      planner_(problem),
      routed_planner_(problem),
      input_(blueprint, problem),
      output_(blueprint, problem) {}

std::vector<KernelSource> Program::sources(bool routed) const {
  std::vector<KernelSource> all{input_.source(), output_.source()};
  for (const KernelShape& shape : routed ? routed_planner_.shapes() : planner_.shapes()) {
    all.push_back(multiply_source(planner_.problem().format, shape));
  }
  if (planner_.problem().rounds_activations)
    all.push_back(rounding_source(planner_.problem().format));
  if (routed) all.push_back(route_source());
  return all;
}

void Program::bind(int device) {
  for (const bool routed : {false, true}) {
    for (const KernelSource& source : sources(routed)) {
      (routed ? routed_kernels_ : kernels_).push_back(&Kernel::of(source, device));
    }
  }
}

void Program::load_kernels(bool routed) const {
  Kernel::load_all(routed ? routed_kernels_ : kernels_);
}

Program::Workspace Program::workspace_of(const Call& run) const {
  const auto staged = [&](bool skipped, int64_t stride) {
    return skipped ? 0 : round_up(run.rows * stride * 2, kWorkspaceAlignment);
  };
  const int64_t output =
      staged(input_.can_skip(run), int64_t{planner_.problem().blocks} * kBlockSlots);
  const int64_t rounded = output + staged(output_.can_skip(run), output_.staged_stride());
  const int64_t routes =
      rounded + round_up(rounding_bytes(planner_.problem(), run.rows), kWorkspaceAlignment);
  return {output, rounded, routes, routes + RouteTables::bytes(run)};
}

int64_t Program::workspace_bytes(const Call& call) const {
  return workspace_of(first_run(call)).bytes;
}

void Program::multiply(const Call& call, bool overlap) const {
  for (int64_t row = 0; row < call.rows; row += kMaxLaunchRows) {
    Call run = call;
    run.rows = std::min<int64_t>(kMaxLaunchRows, call.rows - row);
    Routing routing;
    if (call.routing != nullptr) {
      routing = *call.routing;
      routing.ids = static_cast<const char*>(routing.ids) + row * size_of(routing.id_dtype);
      run.routing = &routing;
    }
    run.x = static_cast<const char*>(call.x) + row / routing.routes_per_row * call.x_stride * 2;
    run.y = static_cast<char*>(call.y) + row * blueprint_.out_features() * 2;
    multiply_run(run, static_cast<int>(row % routing.routes_per_row),
                 overlap && !planner_.problem().portable);
  }
}

void Program::multiply_run(const Call& run, int first_route, bool overlap) const {
  const Problem& problem = planner_.problem();
  const bool routed = run.routing != nullptr;
  const std::vector<const Kernel*>& kernels = routed ? routed_kernels_ : kernels_;
  const Workspace workspace = workspace_of(run);
  MultiplyArguments arguments = weight_arguments(blueprint_, matrix_, run.packed);
  if (run.codes != nullptr) {
    arguments.tails = std::exchange(arguments.records, reinterpret_cast<const char*>(run.codes));
  }
  arguments.rows = static_cast<int>(run.rows);
  const Planner::Choice choice =
      routed ? routed_planner_.choose(arguments.rows, static_cast<int>(run.routing->experts))
             : planner_.choose(arguments.rows);

  // Only the first kernel can meet one that writes the weights; the others follow ours.
  bool settled = run.weights_settled;
  const auto next_turn = [&] {
    return Turn{run.stream, std::exchange(settled, true) && overlap, overlap};
  };

  RowRouting routing{};
  if (routed) {
    const RouteTables tables(run, run.workspace + workspace.routes);
    tables.launch_sort(*kernels.back(), run, choice.plan.shape.rows, next_turn());
    arguments.routed = tables.for_multiply(run, static_cast<int>(blueprint_.out_features()));
    routing = {tables.sorted(), run.routing->expert_stride, first_route,
               static_cast<int>(run.routing->routes_per_row)};
  }

  if (input_.can_skip(run)) {
    arguments.routed.first_route = routing.first_route;
    arguments.routed.routes_per_row = routing.routes_per_row;
    arguments.x = static_cast<const char*>(run.x);
    arguments.x_lines = static_cast<int>(2 * blueprint_.in_features() / kLineBytes);
    arguments.x_pitch = 2 * (run.rows == 1 ? blueprint_.in_features() : run.x_stride);
  } else {
    input_.launch(*kernels[kInputKernel], run, run.workspace, routing, next_turn());
    arguments.x = reinterpret_cast<const char*>(run.workspace);
    arguments.x_lines = 2 * problem.blocks;
    arguments.x_pitch = i64{arguments.x_lines} * kLineBytes;
  }
  if (choice.plan.shape.byte_operands) {
    launch_rounding(*kernels[kernels.size() - (routed ? 2 : 1)], problem, arguments,
                    run.workspace + workspace.rounded, next_turn());
  }

  const bool direct = output_.can_skip(run);
  void* y = direct ? run.y : run.workspace + workspace.output;
  arguments.y = static_cast<char*>(y);
  arguments.y_pitch = 2 * (direct ? blueprint_.out_features() : output_.staged_stride());
  arguments.channels = static_cast<int>(output_.transforms() ? blueprint_.matrix.channels
                                                             : blueprint_.out_features());
  arguments.bias = output_.transforms() ? nullptr : run.bias;
  arguments.bias_type = real_of(run.bias_dtype);
  launch_multiply(*kernels[kFirstShape + choice.shape], problem, choice.plan, arguments,
                  next_turn());
  if (!direct) output_.launch(*kernels[kOutputKernel], run, y, routing, next_turn());
}

std::string Program::explain(const Call& call) const {
  const Call run = first_run(call);
  const Plan plan = planner_.choose(static_cast<int>(run.rows)).plan;
  const Tiling tiling = plan.tiling(matrix_.strips(), static_cast<int>(run.rows));
  std::string steps =
      text("{} {}, {} x {} tiles; {}", planner_.problem().device.arch(), describe(plan.shape),
           tiling.row_tiles, tiling.channel_tiles, blueprint_.matrix.describe());
  if (!input_.can_skip(run)) steps += "; before it: " + input_.source().label;
  if (plan.shape.byte_operands)
    steps += "; before it: " + rounding_source(planner_.problem().format).label;
  if (!output_.can_skip(run)) steps += "; after it: " + output_.source().label;
  return steps;
}

}  // namespace bitkiln::cuda
