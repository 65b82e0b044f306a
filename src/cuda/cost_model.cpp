#include "cuda/cost_model.hpp"

#include <algorithm>
#include <cmath>

namespace bitkiln::cuda {

double estimated_microseconds(const Problem& problem, const Plan& plan, int rows) {
  const KernelShape& shape = plan.shape;
  const Tiling tiling = plan.tiling(problem.strips, rows);
  const int sms = shape.cluster > 2 ? 120 : problem.device.multiprocessors;
  const double record = problem.format.largest_record();
  const int tiles = tiling.channel_tiles * tiling.row_tiles * shape.cluster;
  const int waves = pieces(tiles, sms);
  const int longer_waves = pieces(tiling.longer_tiles * tiling.row_tiles * shape.cluster, sms);
  const int blocks = pieces(problem.blocks, shape.cluster);
  const auto tile = [&](int strips) {
    const bool wg = shape.engine == Engine::kWarpgroups;
    const int warps = aligned(pieces(strips, shape.warp_strips), wg ? 4 : 1) * shape.teams;
    const double step = wg ? std::max(shape.rows / 2.0, 24.0) : 12.0 + 7 * shape.row_groups();
    const double math = pieces(warps, 4) * shape.warp_strips * pieces(blocks, shape.teams) * 8 *
                        step * (warps <= 4 ? 1.3 : 1);
    const double ingest = blocks * (shape.rows * 256.0 + strips * record) / 55;
    return (std::pow(std::pow(math, 4) + std::pow(ingest, 4), 0.25) +
            shape.warp_fragments() * shape.team_warps * (shape.splits_k() ? 20 : 6) +
            (shape.persistent() ? 300 : 2000)) /
           1750;
  };
  const double busy = longer_waves * tile(tiling.strips + tiling.longer_by) +
                      (waves - longer_waves) * tile(tiling.strips);
  const double dram = problem.strips * record * problem.blocks / 3.1e6;
  return 1.5 + std::pow(std::pow(busy, 4) + std::pow(dram, 4), 0.25);
}

}  // namespace bitkiln::cuda
