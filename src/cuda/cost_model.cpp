#include "cuda/cost_model.hpp"

#include <algorithm>
#include <cmath>

// The constants are nanoseconds on an H100 SXM, from a least-squares fit of the logarithm to the
// times that bench/tune measures. On other GPUs they only rank the portable kernel's shapes.
namespace bitkiln::cuda {
namespace {

constexpr double kLaunch = 1770;
constexpr double kClusterLaunch = 231;
constexpr double kNextTile = 758;
constexpr double kNextThreadBlock = 1910;
constexpr double kDramPerByte = 0.00032;
constexpr double kFirstStageWeightsPerKib = 24.3;
constexpr double kFirstStageXPerKib = 1.14;
constexpr double kTurnsNotOverlapped = 0.738;
// Not fitted: it favours shapes that quickly use up what arrived while the previous kernel ran.
constexpr double kCatchUpBlocks = 8;

// For one step of one warp, on its scheduler.
constexpr double kWgmmaPerRow = 0.131;
constexpr double kWgmmaPerInstruction = 0.847;
constexpr double kMmaPerRowGroup = 2.82;
constexpr double kMmaPerInstruction = 0.62;
// The clock drops as the whole GPU does more arithmetic, wasted or not.
constexpr double kPowerPerRow = 0.0931;

// For one block of one warp, which cannot overlap with its own next one.
constexpr double kWgmmaLatency = 87.5;
constexpr double kWgmmaLatencyPerBatch = 29.6;
constexpr double kWgmmaLatencyPerInstruction = 0.31;
constexpr double kWgmmaLatencyPerScaledRow = 0.5;
constexpr double kMmaLatency = 192;
constexpr double kMmaLatencyPerInstruction = 1;
constexpr double kHiddenInstructions = 10.5;  // of a step, which kMmaLatency includes
constexpr double kMmaLatencyPerRowGroup = 0.712;

// For one block of a tile.
constexpr double kSharedReadPerRowGroup = 5.25;
constexpr double kBulkCopyPerKib = 3;
constexpr double kAsyncCopyPerKib = 11.5;
constexpr double kIssueCopy = 19.2;
constexpr double kIssueStage = 33;

// At the end of a tile.
constexpr double kWritePerKib = 23;
constexpr double kStagedWritePerKib = 19.7;
constexpr double kTeamSumPerKib = 9.79;
constexpr double kClusterSumPerKib = 29.2;

// To make one step's operand, counted from the decoder.
double decode_instructions(const RecordFormat& format, const KernelShape& shape) {
  if (shape.byte_operands) {
    const int per_unit = 2 * shape.row_groups() * (format.element == Element::kInteger ? 2 : 1);
    return 4 + static_cast<double>(format.units() * per_unit) / kBlockSteps;
  }
  if (format.dense()) return 2;
  double codes = 16;
  if (format.element == Element::kInteger) codes = 16 % format.bits == 0 ? 9 : 12;
  if (is_trellis(format.element)) codes = 40;
  if (format.rounds_to_int8) return codes + (shape.scaling == Scaling::kFolded ? 2 : 16);
  if (format.scales == ScaleKind::kNone) return codes;
  const int per_unit = (shape.scaling == Scaling::kSums ? 2 + 4 * shape.row_groups() : 6) +
                       (format.has_zero_points ? 2 : 0) +
                       (format.scales == ScaleKind::kSquared ? 4 : 0) + (format.ragged() ? 6 : 0);
  return codes + (shape.scaling == Scaling::kWeights ? 4 : 0) +
         static_cast<double>(format.lane_units() * per_unit) / kBlockSteps;
}

double square(double value) { return value * value; }

struct TileCost {
  double turn;    // in which each team takes one block
  double ending;  // after the last turn
  int strips_multiplied;
};

TileCost tile_cost(const Problem& problem, const KernelShape& shape, int strips) {
  const bool wgmma = shape.engine == Engine::kWarpgroups;
  const double instructions = decode_instructions(problem.format.segments.back(), shape);
  const int busy_warps = aligned(pieces(strips, shape.warp_strips), wgmma ? 4 : 1);
  const int steps = kBlockSteps * shape.warp_strips;
  const int groups = shape.row_groups();

  const bool scales_sums = shape.scaling == Scaling::kSums && !shape.byte_operands;
  const double width = shape.block_lines() / 2.0;
  const double step = wgmma
                          ? width * shape.rows * kWgmmaPerRow + instructions * kWgmmaPerInstruction
                          : width * groups * kMmaPerRowGroup + instructions * kMmaPerInstruction;
  const double schedulers = pieces(busy_warps * shape.teams, 4) * steps * step;
  const double latency =
      wgmma ? kWgmmaLatency + steps * instructions * kWgmmaLatencyPerInstruction +
                  kWgmmaLatencyPerBatch * kBlockSteps / shape.batch_steps +
                  (scales_sums ? shape.warp_strips * shape.rows * kWgmmaLatencyPerScaledRow : 0)
            : kMmaLatency + steps * (groups * kMmaLatencyPerRowGroup +
                                     std::max(0.0, instructions - kHiddenInstructions) *
                                         kMmaLatencyPerInstruction);
  const double shared_reads =
      wgmma ? 0 : busy_warps * shape.teams * groups * kSharedReadPerRowGroup;
  const double block_kib =
      (shape.rows * shape.block_lines() * kLineBytes + strips * problem.format.largest_record()) /
      1024.0;
  const double copies =
      shape.teams * block_kib * (shape.on_hopper() ? kBulkCopyPerKib : kAsyncCopyPerKib);
  const double issue = shape.teams * (kIssueCopy + kIssueStage / shape.stage_blocks);

  const double output_kib = strips * kStripChannels * shape.rows * 2 / 1024.0;
  const double sums_kib =
      shape.warp_fragments() * shape.team_warps * (shape.rows == 1 ? 0.125 : 0.5);
  // The resources overlap, but not perfectly: a root of squares lies between their sum and maximum.
  return {std::sqrt(square(schedulers) + square(latency) + square(shared_reads) + square(copies) +
                    square(issue)),
          output_kib / shape.cluster * (shape.stages_outputs ? kStagedWritePerKib : kWritePerKib) +
              sums_kib * ((shape.teams - 1) * kTeamSumPerKib +
                          kClusterSumPerKib * (shape.cluster - 1) / shape.cluster),
          busy_warps * shape.warp_strips};
}

}  // namespace

double estimated_microseconds(const Problem& problem, const Plan& plan, int rows) {
  const KernelShape& shape = plan.shape;
  const Tiling tiling = plan.tiling(problem.strips, rows);
  const int longest = tiling.strips + (tiling.longer_tiles > 0 ? tiling.longer_by : 0);
  const TileCost longer = tile_cost(problem, shape, longest);
  const TileCost shorter = tile_cost(problem, shape, tiling.strips);

  const auto waves_of = [&](int channel_tiles) {
    return std::ceil(static_cast<double>(channel_tiles) * tiling.row_tiles /
                     clusters_at_once(problem.device, shape.cluster));
  };
  const double waves = waves_of(tiling.channel_tiles);
  const double longer_waves = waves_of(tiling.longer_tiles);
  const double shorter_waves = waves - longer_waves;
  const int turns = pieces(pieces(problem.blocks, shape.cluster), shape.teams);
  const double strips_multiplied =
      tiling.longer_tiles * longer.strips_multiplied +
      (tiling.channel_tiles - tiling.longer_tiles) * shorter.strips_multiplied;
  const double steps_per_scheduler = strips_multiplied * tiling.row_tiles * problem.blocks *
                                     kBlockSteps / (4 * problem.device.multiprocessors);
  const double work = turns * (longer_waves * longer.turn + shorter_waves * shorter.turn) +
                      steps_per_scheduler * shape.rows * shape.block_lines() / 2 * kPowerPerRow;

  const double record = problem.format.largest_record();
  const double dram = record * problem.strips * problem.blocks * kDramPerByte;
  const double streaming = std::cbrt(std::hypot(work * work * work, dram * dram * dram));
  const double start =
      kLaunch + (shape.cluster > 1 ? kClusterLaunch : 0) +
      (kTurnsNotOverlapped + (shape.rows == 1 ? kCatchUpBlocks * waves / shape.teams : 0)) *
          longer.turn +
      shape.stage_blocks / 1024.0 *
          (longest * record * kFirstStageWeightsPerKib +
           shape.rows * shape.block_lines() * kLineBytes * kFirstStageXPerKib);
  const double endings = longer_waves * longer.ending + shorter_waves * shorter.ending +
                         (waves - 1) * (shape.persistent() ? kNextTile : kNextThreadBlock);
  return (start + streaming + endings) / 1000;
}

}  // namespace bitkiln::cuda
