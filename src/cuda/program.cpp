#include "cuda/program.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"     // TUNE
#include "core/settings.hpp"  // TUNE
#include "core/text.hpp"
#include "cuda/candidates.hpp"  // TUNE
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
  device_ = device;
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

bool Program::can_fuse(const Call& call, const Fusion& fusion) const {
  const Problem& problem = planner_.problem();
  const Epilogue& epilogue = fusion.epilogue;
  const bool picks = fusion.picked.logits != nullptr;
  if (problem.batch_invariant || !output_.can_skip(call)) return false;
  if (picks && !input_.can_skip(call)) return false;
  if (epilogue.scales_rows && input_.changes_values()) return false;
  if ((epilogue.scales_rows || epilogue.adds_residual) && !picks &&
      (call.routing != nullptr || call.rows > kMostFusedRows)) {
    return false;
  }
  if (epilogue.activates && epilogue.alternates == matrix_.pairs_gates()) return false;
  return !(epilogue.activates || epilogue.adds_residual) ||
         blueprint_.out_features() == int64_t{matrix_.strips()} * kStripChannels;
}

Prefetch Program::prefetch_of(const Call& call, const Fusion& fusion, int64_t begin,
                              int64_t bytes) const {
  constexpr int64_t kGrain = 32;
  const RecordFormat& record = matrix_.records().front();
  const int64_t block_bytes = int64_t{matrix_.strips()} * record.bytes();
  const int64_t total = record.dense() ? 2 * blueprint_.in_features() * blueprint_.out_features()
                                       : matrix_.normalizers_offset();
  // The first rows of a dense matrix would speed up only the first thread blocks.
  if (record.dense() && total - begin > bytes) return {};
  const bool in_halves = !record.dense() && matrix_.records().size() == 1 &&
                         choice_for(call, fusion).plan.shape.cluster == 2;
  const int parts = in_halves ? 2 : 1;
  const int64_t part_bytes = std::min(bytes, total - begin) / kGrain * kGrain / parts;
  return {reinterpret_cast<const char*>(call.packed) + blueprint_.matrix_offset + begin / parts,
          call.routing != nullptr ? call.routing->expert_stride : 0,
          matrix_.blocks(0) / 2 * block_bytes, static_cast<u32>(std::max<int64_t>(part_bytes, 0)),
          parts / 2};
}

Planner::Choice Program::choice_for(const Call& run, const Fusion& fusion) const {
  const auto rows = static_cast<int>(run.rows);
  if (run.routing == nullptr) return planner_.choose(rows);
  const auto experts = static_cast<int>(run.routing->experts);
  if (fusion.picked.logits == nullptr) return routed_planner_.choose(rows, experts);
  const std::pair key{experts, fusion.picked.top_k};
  const std::scoped_lock lock(fusing_);
  if (!picking_plans_.contains(key))
    picking_plans_[key] = plan_for_picked_experts(planner_.problem(), experts, key.second);
  return {picking_plans_[key]};
}

const Kernel& Program::fused_kernel(const KernelShape& shape, const Epilogue& epilogue) const {
  const std::scoped_lock lock(fusing_);
  for (const FusedKernel& known : fused_kernels_) {
    if (known.shape == shape && known.epilogue == epilogue) return *known.kernel;
  }
  const Kernel& kernel =
      Kernel::of(multiply_source(planner_.problem().format, shape, epilogue), device_);
  fused_kernels_.push_back({shape, epilogue, &kernel});
  return kernel;
}

void Program::multiply(const Call& call, Turn turn, const Fusion& fusion) const {
  if (planner_.problem().portable) turn = {turn.stream};
  const int64_t y_bytes = 2 * blueprint_.out_features() / (fusion.epilogue.activates ? 2 : 1);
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
    run.y = static_cast<char*>(call.y) + row * y_bytes;
    multiply_run(run, static_cast<int>(row % routing.routes_per_row), turn, fusion);
  }
}

void Program::multiply_run(const Call& run, int first_route, Turn turn,
                           const Fusion& fusion) const {
  const Problem& problem = planner_.problem();
  const bool picks = fusion.picked.logits != nullptr;
  const bool routed = run.routing != nullptr && !picks;
  const std::vector<const Kernel*>& kernels = routed ? routed_kernels_ : kernels_;
  const Workspace workspace = workspace_of(run);
  MultiplyArguments arguments = weight_arguments(blueprint_, matrix_, run.packed);
  if (run.codes != nullptr) {
    arguments.tails = std::exchange(arguments.records, reinterpret_cast<const char*>(run.codes));
  }
  arguments.rows = static_cast<int>(run.rows);
  arguments.picked = fusion.picked;
  arguments.epilogue = fusion.arguments;
  arguments.prefetch = fusion.prefetch;
  Planner::Choice choice = choice_for(run, fusion);
  if (fusion.epilogue.activates) choice.plan.shape.stages_outputs = false;
  const auto outputs =
      static_cast<int>(blueprint_.out_features() / (fusion.epilogue.activates ? 2 : 1));

  // Only the first kernel can meet one that writes the weights; the others follow ours.
  const auto next_turn = [&] {
    return std::exchange(turn, Turn{turn.stream, turn.overlaps_next, turn.overlaps_next});
  };

  RowRouting routing{};
  if (routed) {
    const RouteTables tables(run, run.workspace + workspace.routes);
    tables.launch_sort(*kernels.back(), run, choice.plan.shape.rows, next_turn());
    arguments.routed = tables.for_multiply(run, outputs);
    routing = {tables.sorted(), run.routing->expert_stride, first_route,
               static_cast<int>(run.routing->routes_per_row)};
  } else if (picks) {
    arguments.routed.expert_stride = run.routing->expert_stride;
    routing.routes_per_row = static_cast<int>(run.routing->routes_per_row);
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
  arguments.y_pitch = 2 * (direct ? outputs : output_.staged_stride());
  arguments.channels = static_cast<int>(output_.transforms() ? blueprint_.matrix.channels
                                                             : blueprint_.out_features());
  arguments.bias = output_.transforms() ? nullptr : run.bias;
  arguments.bias_type = real_of(run.bias_dtype);
  // TUNE{
  if (const int wanted =
          number_variable(text("TUNE_PLAN_{}_{}", problem.strips, problem.blocks).c_str(), 1e6);
      wanted < 1e6) {
    Problem share = problem;
    if (picks) share.device.multiprocessors /= fusion.picked.top_k;
    std::vector<Plan> plans = candidate_plans(share, picks ? 1 : arguments.rows);
    if (wanted >= std::ssize(plans)) fail("no such plan");
    const bool all = flag_variable("TUNE_ALL") && !turn.stream.needs_arguments();
    for (int i = all ? 0 : wanted; i < (all ? std::ssize(plans) : wanted + 1); ++i) {
      plans[i].shape.picks_among = choice.plan.shape.picks_among;
      if (fusion.epilogue.activates) plans[i].shape.stages_outputs = false;
      if (const int w = number_variable("TUNE_WINDOW", 0))
        plans[i].window = w < plans[i].shape.weight_stages ? w : 0;
      launch_multiply(fused_kernel(plans[i].shape, fusion.epilogue), problem, plans[i], arguments,
                      next_turn());
    }
    return;
  }
  // }TUNE
  const Kernel& kernel = picks || fusion.epilogue != Epilogue{}
                             ? fused_kernel(choice.plan.shape, fusion.epilogue)
                             : *kernels[kFirstShape + choice.shape];
  launch_multiply(kernel, problem, choice.plan, arguments, next_turn());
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
