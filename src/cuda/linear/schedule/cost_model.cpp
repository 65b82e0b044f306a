#include "cuda/linear/schedule/cost_model.hpp"

#include <algorithm>
#include <cmath>

namespace bitkiln::cuda {
namespace {

// Not fitted: it favours shapes that quickly use up what arrived while the previous kernel ran.
constexpr double kCatchUpBlocks = 8;
// Measured apart: a third warpgroup keeps FP8 tensor cores busy while the others scale their sums.
constexpr double kThirdWarpgroupGain = 0.965;

double code_instructions(const RecordFormat& format) {
  switch (family_of(format.element)) {
    case CodeFamily::kInteger:
      if (format.element == Element::kTernary) return 16;
      return 16 % format.bits == 0 ? 9 : 12;
    case CodeFamily::kTrellis:
      return 40;
    case CodeFamily::kTable:
      return format.table.of_bytes ? 19 : 21;
    case CodeFamily::kMinifloat:
      break;
  }
  return format.bits == 4 ? 12 : 16;
}

// For each unit. GPTQModel's offsets were left out when the constants were fitted.
int offset_instructions(const RecordFormat& format, const KernelShape& shape) {
  if (!format.has_offsets || format.tables_apart) return 0;
  if (shape.scaling == Scaling::kSums) return 4 + 4 * shape.row_groups();
  if (!has_block_factors(format.scales)) return 5;
  return format.units() == 4 ? 2 : 16;  // the lanes of a quad share the work of four units
}

// To make one step's operand, counted from the decoder.
double decode_instructions(const RecordFormat& format, const KernelShape& shape) {
  if (shape.byte_operands) {
    const int per_unit = 2 * shape.row_groups() * (is_integer(format.element) ? 2 : 1);
    return 4 + static_cast<double>(format.units() * per_unit) / kBlockSteps;
  }
  if (format.dense()) return 2;
  const double codes = shape.table_in_shared ? 9 : code_instructions(format);
  if (format.rounds_to_int8) return codes + (shape.scaling == Scaling::kFolded ? 2 : 16);
  if (format.scales == ScaleKind::kNone) return codes;
  const int per_unit = (shape.scaling == Scaling::kSums ? 2 + 4 * shape.row_groups() : 6) +
                       (format.has_zero_points ? 2 : 0) + offset_instructions(format, shape) +
                       (has_block_factors(format.scales) ? 2 : 0) +
                       (format.scales == ScaleKind::kSquared ? 4 : 0) + (format.ragged() ? 6 : 0);
  return codes + (shape.scaling == Scaling::kWeights ? 4 : 0) +
         static_cast<double>(format.lane_units() * per_unit) / kBlockSteps;
}

double square(double value) { return value * value; }

struct TileCost {
  double turn;      // in which each K slice takes one block
  double epilogue;  // after the last turn
  int strips_multiplied;
};

TileCost tile_cost(const Problem& problem, const KernelShape& shape, int strips,
                   const Costs& costs) {
  const bool wgmma = shape.engine == Engine::kWarpgroups;
  const double instructions = decode_instructions(problem.format.segments.back(), shape);
  const int busy_warps = aligned(pieces(strips, shape.warp_strips), wgmma ? 4 : 1);
  const int steps = kBlockSteps * shape.warp_strips;
  const int groups = shape.row_groups();

  const bool scales_sums = shape.scaling == Scaling::kSums && !shape.byte_operands;
  const double width = shape.block_lines() / 2.0;
  const double step =
      wgmma ? width * shape.rows * costs.wgmma_per_row + instructions * costs.wgmma_per_instruction
            : width * groups * costs.mma_per_row_group + instructions * costs.mma_per_instruction;
  const double schedulers = pieces(busy_warps * shape.k_slices, 4) * steps * step;
  const double latency =
      wgmma ? costs.wgmma_latency + steps * instructions * costs.wgmma_latency_per_instruction +
                  costs.wgmma_latency_per_batch * kBlockSteps / shape.batch_steps +
                  (scales_sums || shape.byte_operands
                       ? shape.warp_strips * shape.rows * costs.wgmma_latency_per_scaled_row
                       : 0)
            : costs.mma_latency + steps * (groups * costs.mma_latency_per_row_group +
                                           std::max(0.0, instructions - costs.hidden_instructions) *
                                               costs.mma_latency_per_instruction);
  const int table_reads = shape.table_in_shared ? 2 * shape.warp_strips : 0;  // as groups of rows
  const double shared_reads = wgmma ? 0
                                    : busy_warps * shape.k_slices * (groups + table_reads) *
                                          costs.shared_read_per_row_group;
  const double block_kib =
      (shape.rows * shape.block_lines() * kLineBytes + strips * problem.format.largest_record()) /
      1024.0;
  const double copies = shape.k_slices * block_kib *
                        (shape.on_hopper() ? costs.bulk_copy_per_kib : costs.async_copy_per_kib);
  const double issue = shape.k_slices * (costs.issue_copy + costs.issue_stage / shape.stage_blocks);

  const double x_kib = shape.rows * shape.block_lines() * kLineBytes / 1024.0;
  const double shared_kib = shape.multicast == Multicast::kNone ? 0
                            : shape.multicast == Multicast::kX  ? x_kib
                                                                : block_kib - x_kib;
  const double saving =
      shared_kib / 2 * costs.multicast_saving_per_kib * (shape.byte_operands ? 6 : 1);

  const double output_kib = strips * kStripChannels * shape.rows * 2 / 1024.0;
  const double sums_kib =
      shape.warp_fragments() * shape.slice_warps * (shape.rows == 1 ? 0.125 : 0.5);
  // The resources overlap, but not perfectly: a root of squares lies between their sum and maximum.
  const double turn = std::sqrt(square(schedulers) + square(latency) + square(shared_reads) +
                                square(copies) + square(issue));
  const bool has_third_warpgroup = shape.row_parts() > 1 && shape.math_warps() == 12 &&
                                   !is_integer(problem.format.segments.back().element);
  return {turn * (has_third_warpgroup ? kThirdWarpgroupGain : 1) - saving,
          output_kib / shape.cluster *
                  (shape.stages_outputs ? costs.staged_write_per_kib : costs.write_per_kib) +
              sums_kib * ((shape.k_slices - 1) * costs.slice_sum_per_kib +
                          costs.cluster_sum_per_kib * (shape.cluster - 1) / shape.cluster),
          busy_warps * shape.warp_strips};
}

}  // namespace

double estimated_microseconds(const Problem& problem, const Schedule& schedule, int rows,
                              const Costs& costs) {
  const KernelShape& shape = schedule.shape;
  const Tiling tiling = schedule.tiling(problem.strips, rows);
  const int longest = tiling.strips + (tiling.longer_tiles > 0 ? tiling.longer_by : 0);
  const TileCost longer = tile_cost(problem, shape, longest, costs);
  const TileCost shorter = tile_cost(problem, shape, tiling.strips, costs);

  const auto waves_of = [&](int channel_tiles) {
    return std::ceil(static_cast<double>(tiles_computed(shape, channel_tiles, tiling.row_tiles)) /
                     clusters_at_once(problem.device, shape.cluster));
  };
  const double waves = waves_of(tiling.channel_tiles);
  const double longer_waves = waves_of(tiling.longer_tiles);
  const double shorter_waves = waves - longer_waves;
  const int turns = pieces(pieces(problem.blocks, shape.cluster), shape.k_slices);
  const double strips_multiplied =
      tiling.longer_tiles * longer.strips_multiplied +
      (tiling.channel_tiles - tiling.longer_tiles) * shorter.strips_multiplied;
  const double steps_per_scheduler = strips_multiplied * tiling.row_tiles * problem.blocks *
                                     kBlockSteps / (4 * problem.device.multiprocessors);
  const double work =
      turns * (longer_waves * longer.turn + shorter_waves * shorter.turn) +
      steps_per_scheduler * shape.rows * shape.block_lines() / 2 * costs.power_per_row;

  const double record = problem.format.largest_record();
  const double dram = record * problem.strips * problem.blocks * costs.dram_per_byte;
  const double streaming = std::cbrt(std::hypot(work * work * work, dram * dram * dram));
  const double start =
      costs.launch + (shape.cluster > 1 ? costs.cluster_launch : 0) +
      (costs.turns_not_overlapped +
       (shape.rows == 1 ? kCatchUpBlocks * waves / shape.k_slices : 0)) *
          longer.turn +
      shape.stage_blocks / 1024.0 *
          (longest * record * costs.first_stage_weights_per_kib +
           shape.rows * shape.block_lines() * kLineBytes * costs.first_stage_x_per_kib);
  const double epilogues =
      longer_waves * longer.epilogue + shorter_waves * shorter.epilogue +
      (waves - 1) * (shape.persistent() ? costs.next_tile : costs.next_thread_block);
  return (start + streaming + epilogues) / 1000;
}

}  // namespace bitkiln::cuda
