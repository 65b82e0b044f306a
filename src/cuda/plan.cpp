#include "cuda/plan.hpp"

#include <algorithm>
#include <array>

namespace bitkiln::cuda {
namespace {

bool fits(const Problem& problem, const KernelShape& shape) {
  return SharedLayout(shape, problem.format.largest_record()).bytes <= problem.device.shared_memory;
}

// A scheduler's registers are shared by a quarter of the warps.
int register_limit(const KernelShape& shape) {
  if (shape.borrowed_registers() > 0) return shape.borrowed_registers();
  return std::min(248, 512 / pieces(shape.threads(), 4 * kLanes) / 8 * 8);
}

bool has_registers(const Problem& problem, const KernelShape& shape) {
  int record_words = 0;
  for (const RecordFormat& format : problem.format.segments) {
    const int tables = format.table_bytes(format.scale_bits() + format.zero_bits()) / 32;
    const int history = is_trellis(format.element) ? format.lane_words() : 0;
    record_words = std::max(record_words, format.lane_words() + history + tables);
  }
  const int beyond_four_bits = shape.warp_strips * std::max(0, record_words - 9);
  if (shape.engine == Engine::kWarpgroups) {
    const int slack = shape.borrowed_registers() > 0 ? 4 : 0;
    return shape.needed_registers() + beyond_four_bits + slack <= register_limit(shape);
  }
  const int sums = 4 * shape.warp_fragments() * (shape.scaling == Scaling::kSums ? 2 : 1);
  return sums + 4 * shape.row_groups() + 12 * shape.warp_strips + beyond_four_bits + 28 <=
         register_limit(shape);
}

// Tiles of fewer rows than the call has are for filling more SMs; of more, for the next size up.
std::vector<int> tile_heights(Engine engine, int rows) {
  if (rows <= 16) return {rows == 1 && engine != Engine::kWarpgroups ? 1 : aligned(rows, 8)};
  const std::vector<int> all = engine == Engine::kWarpgroups ? std::vector{32, 48, 64, 96, 128, 192}
                               : engine == Engine::kWarps    ? std::vector{16, 32}
                                                             : std::vector{16, 32, 48, 64};
  std::vector<int> heights;
  for (const int height : all) {
    if (4 * height >= std::min(rows, 256)) heights.push_back(height);
    if (height >= rows) break;
  }
  return heights;
}

void add_plans(const Problem& problem, const KernelShape& shape, int rows,
               std::vector<Plan>& plans) {
  if (shape.teams * shape.cluster > problem.blocks) return;
  Plan plan{shape};
  // With 128 rows the tensor cores hide the decoding anyway, and fp16 would compile two loops.
  const bool folds = std::ranges::all_of(problem.format.segments, &RecordFormat::can_fold) &&
                     (shape.rows < 128 || problem.format.operand == Real::kBF16);
  const bool few_sums = shape.engine != Engine::kWarpgroups && shape.rows <= 16;
  plan.shape.scaling = few_sums ? Scaling::kSums : folds ? Scaling::kFolded : Scaling::kWeights;
  if (problem.batch_invariant) plan.shape.scaling = Scaling::kWeights;
  if (shape.engine == Engine::kWarpgroups && !has_registers(problem, plan.shape)) {
    plan.shape.batch_steps = 2;
  }
  if (!has_registers(problem, plan.shape) || !fit_rings(problem, plan)) return;
  for (const Plan& tiled : tilings_of(problem, plan, rows)) plans.push_back(tiled);
}

void add_warp_plans(const Problem& problem, Engine engine, int rows, std::vector<Plan>& plans) {
  for (const int height : tile_heights(engine, rows)) {
    for (int cluster = 1; cluster <= (engine == Engine::kWarps ? 2 : 1); ++cluster) {
      const int places =
          std::max(1, problem.device.multiprocessors / cluster / pieces(rows, height));
      for (int warp_strips = 1; warp_strips <= 4; ++warp_strips) {
        // As few waves as 16 warps allow, or else full teams of a usual size.
        const int waves = pieces(problem.strips, places * 16 * warp_strips);
        const int even_warps = pieces(problem.strips, waves * places * warp_strips);
        std::vector<int> sizes{even_warps};
        for (const int usual : {1, 2, 4, 8, 12}) {
          if (usual < even_warps && (problem.portable || (rows > 16 && usual > 2)))
            sizes.push_back(usual);
        }
        for (const int team_warps : sizes) {
          for (const int teams : {1, 2, 3, 4, 6, 8, 12, 16}) {
            const int warps = teams * team_warps;
            if (warps > 16 || (warps < 4 && 2 * teams * cluster <= problem.blocks)) continue;
            add_plans(
                problem,
                {engine, Scaling::kWeights, height, warp_strips, team_warps, teams, cluster, teams},
                rows, plans);
            if (teams % 2 != 0 || problem.format.segments.size() > 1) continue;
            add_plans(problem,
                      {engine, Scaling::kWeights, height, warp_strips, team_warps, teams, cluster,
                       teams / 2},
                      rows, plans);
          }
        }
      }
    }
  }
}

void add_warpgroup_plans(const Problem& problem, int rows, std::vector<Plan>& plans) {
  const bool one_segment = problem.format.segments.size() == 1;
  for (const int height : tile_heights(Engine::kWarpgroups, rows)) {
    for (int warp_strips = 1; warp_strips <= 3; ++warp_strips) {
      for (int warpgroups = 1; warpgroups <= 4; ++warpgroups) {
        for (int teams = 1; teams * warpgroups <= 4 && (teams == 1 || one_segment); ++teams) {
          for (const int cluster : {1, 2, 4}) {
            add_plans(problem,
                      {Engine::kWarpgroups, Scaling::kWeights, height, warp_strips, 4 * warpgroups,
                       teams, cluster},
                      rows, plans);
            if (teams * cluster > 1 || warp_strips > 2 || height < 96) continue;
            add_plans(problem,
                      {.engine = Engine::kWarpgroups,
                       .rows = height,
                       .warp_strips = warp_strips,
                       .team_warps = 4 * warpgroups,
                       .stages_outputs = true},
                      rows, plans);
          }
        }
      }
    }
  }
}

}  // namespace

Tiling Plan::tiling(int strips, int rows) const {
  const int granules = pieces(strips, granule);
  return {channel_tiles,
          pieces(rows, shape.rows),
          granules / channel_tiles * granule,
          granules % channel_tiles,
          granule,
          band};
}

bool fit_rings(const Problem& problem, Plan& plan) {
  KernelShape& shape = plan.shape;
  const SharedLayout layout(shape, problem.format.largest_record());
  // Enough to cover DRAM's latency at an SM's share of its bandwidth.
  constexpr int kBytesInFlight = 30 * 1024;
  const int stride = shape.teams / shape.stage_blocks;
  const int in_flight = std::max(2, pieces(kBytesInFlight, layout.weight_stage_bytes));
  const int least = std::max(2 * stride, shape.engine == Engine::kWarpgroups ? 3 : 2);
  shape.weight_stages = aligned(std::min(in_flight + 2 * stride, 16), stride);
  shape.x_stages = aligned(shape.engine == Engine::kWarpgroups ? 6 : 4, stride);
  shape.x_stages = std::max(shape.x_stages, aligned(least, stride));
  while (!fits(problem, shape)) {
    const bool x_is_larger =
        shape.x_stages * layout.x_stage_bytes > 2 * shape.weight_stages * layout.weight_stage_bytes;
    const bool x_can_shrink = shape.x_stages - stride >= least;
    if (x_can_shrink && (x_is_larger || shape.weight_stages - stride < least)) {
      shape.x_stages -= stride;
    } else if (shape.weight_stages - stride >= least) {
      shape.weight_stages -= stride;
    } else {
      return false;
    }
  }
  plan.window = in_flight < shape.weight_stages ? in_flight : 0;
  plan.head_start = shape.teams;
  return true;
}

std::vector<Plan> tilings_of(const Problem& problem, Plan plan, int rows) {
  const KernelShape& shape = plan.shape;
  const int sms = problem.device.multiprocessors;
  const int blocks_per_tile = pieces(rows, shape.rows) * shape.cluster;
  const int fewest = pieces(problem.strips, shape.strips());
  const int waves = pieces(fewest * blocks_per_tile, sms);
  const int filling = waves * sms / blocks_per_tile;

  // In one wave, more tiles of fewer strips put every SM's bandwidth to use. In several, a tile is
  // quicker only if it leaves whole warpgroups idle.
  const int warps_in_step = shape.engine == Engine::kWarpgroups ? 4 : 1;
  plan.granule = waves > 1              ? warps_in_step * shape.warp_strips
                 : shape.stages_outputs ? shape.warp_strips
                                        : 1;
  plan.channel_tiles = std::min(filling, pieces(problem.strips, plan.granule));
  std::vector<Plan> plans{plan};
  if (plan.channel_tiles != fewest && shape.rows > 16) {
    plan.granule = shape.strips();
    plan.channel_tiles = fewest;
    plans.push_back(plan);
  }
  return plans;
}

std::vector<Plan> candidate_plans(const Problem& problem, int rows) {
  std::vector<Plan> plans;
  if (problem.portable) {
    add_warp_plans(problem, Engine::kPortable, rows, plans);
    return plans;
  }
  if (rows <= 32 && !problem.batch_invariant) add_warp_plans(problem, Engine::kWarps, rows, plans);
  if (rows > 16 || problem.batch_invariant) add_warpgroup_plans(problem, rows, plans);
  return plans;
}

}  // namespace bitkiln::cuda
