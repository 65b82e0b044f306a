#include "cuda/linear/schedule/schedule.hpp"

#include <algorithm>

namespace bitkiln::cuda {
namespace {

// Enough bytes to cover DRAM's latency at one SM's share of the bandwidth. More would only queue.
constexpr int kBytesInFlight = 30 * 1024;
constexpr int kHeadStartBytes = 14 * 1024;
constexpr int kDeepestRingBytes = 136 * 1024;
constexpr int kMostStages = 16;
constexpr int kBandRowTiles = 8;
constexpr int64_t kMostBandBytes = 8 << 20;

int stages_in_flight(int stage_bytes) { return std::max(2, pieces(kBytesInFlight, stage_bytes)); }

// A taller band reads the weights less often. That pays if they are much the larger operand, or if
// the band's rows of x stay in L2.
int band_of(const Problem& problem, const KernelShape& shape, int weight_block_bytes) {
  const int64_t x_block_bytes = int64_t{shape.rows} * shape.block_lines() * kLineBytes;
  const bool stays_in_l2 = x_block_bytes * problem.blocks * 2 * kBandRowTiles <= kMostBandBytes;
  const bool weights_dominate = 2 * weight_block_bytes > 3 * x_block_bytes;
  return kBandRowTiles * (weights_dominate || stays_in_l2 ? 2 : 1);
}

// A scheduler's registers are shared by a quarter of the warps.
int register_limit(const KernelShape& shape) {
  if (shape.borrowed_registers() > 0) return shape.borrowed_registers();
  return std::min(248, 512 / pieces(shape.threads(), 4 * kLanes) / 8 * 8);
}

// What a format needs for each strip, beyond 4-bit codes with one scale.
int extra_registers(const RecordFormat& format) {
  const int tables = pieces(format.lane_table_bytes(format.scale_bits() + format.zero_bits()), 4);
  const int history = is_trellis(format.element) ? format.lane_words() + 4 : 0;
  const int constants = format.can_fold() || format.scales == ScaleKind::kNone ? 0 : 3;
  const int factors = format.scales == ScaleKind::kSquared ? 2 + format.lane_units() : 0;
  const int straddling = format.bits > 4 && format.bits < 8 ? 3 : 0;
  // Each block factor is a float, beside its product with a constant.
  const int block_factors = format.lane_factor_bytes();
  return std::max(0, format.lane_words() + history + tables - 9) + constants + factors +
         straddling + block_factors;
}

// With one pass, the operands take the place of the codes. With more, the record stays beside them.
int extra_byte_registers(const RecordFormat& format) {
  const bool one_pass = format.units() == 1 && !(format.bits == 8 && format.has_zero_points);
  return one_pass && format.scales != ScaleKind::kSquared ? 0 : 9 + extra_registers(format);
}

// From ptxas's reports. Between mma.sync instructions it works on several units or steps at once,
// and folding keeps a multiplier for each place of a code.
int scaling_registers(const RecordFormat& format, const KernelShape& shape) {
  if (shape.engine == Engine::kWarpgroups) {
    if (shape.scaling != Scaling::kFolded) return 0;
    if (shape.warp_strips > 1)
      return (format.rounds_to_int8 ? 8 : 0) + (shape.batch_steps > 1 ? 20 : 14);
    return shape.rows >= 96 ? 14 : 0;
  }
  const bool scales_sums = shape.scaling == Scaling::kSums && format.scales != ScaleKind::kNone;
  const int per_unit = scales_sums ? 4 * shape.row_groups() : 2;
  const bool one_more_in_flight = scales_sums && shape.rows > 16 && format.lane_units() > 1;
  const int per_strip = per_unit * (format.lane_units() - (one_more_in_flight ? 0 : 1)) +
                        (is_trellis(format.element) ? 6 : 0) +
                        (shape.scaling == Scaling::kFolded ? 2 : 0);
  return shape.warp_strips * per_strip;
}

int registers_beyond_shape(const RecordFormat& format, const KernelShape& shape) {
  if (format.dense()) return 0;
  if (shape.byte_operands) return extra_byte_registers(format);
  const int table = format.element != Element::kTable                ? 0
                    : format.table.of_bytes || shape.table_in_shared ? 6
                                                                     : 10;
  const int offsets = !format.has_offsets || format.tables_apart ? 0
                      : shape.scaling == Scaling::kSums
                          ? (shape.rows > 1 ? 6 : 4) + 8 * shape.row_groups()
                          : 6 * shape.warp_strips;
  return shape.warp_strips * extra_registers(format) + scaling_registers(format, shape) + table +
         offsets;
}

}  // namespace

Tiling Schedule::tiling(int strips, int rows) const {
  const int granules = pieces(strips, granule);
  return {channel_tiles,
          pieces(rows, shape.rows),
          granules / channel_tiles * granule,
          granules % channel_tiles,
          granule,
          band};
}

// A cluster stays within one group of SMs, and the groups' sizes are even but vary between chips.
int clusters_at_once(const Device& device, int cluster) {
  return std::max(
      1, (cluster > 2 ? device.multiprocessors * 7 / 8 : device.multiprocessors) / cluster);
}

int64_t tiles_computed(const KernelShape& shape, int channel_tiles, int row_tiles) {
  return int64_t{aligned(channel_tiles, shape.multicast == Multicast::kX ? 2 : 1)} *
         aligned(row_tiles, shape.multicast == Multicast::kWeights ? 2 : 1);
}

bool fits_registers(const Problem& problem, const KernelShape& shape) {
  int extra = 0;
  for (const RecordFormat& format : problem.format.segments) {
    extra = std::max(extra, registers_beyond_shape(format, shape));
  }
  if (problem.format.segments.size() > 1) extra += 8;
  if (shape.routed && shape.scaling == Scaling::kFolded) extra += 8;
  if (shape.scaling == Scaling::kFolded && !problem.device.has_tma()) extra += 8;  // before Hopper
  if (shape.byte_operands && shape.engine == Engine::kPortable) extra += 28;
  return shape.needed_registers() + extra <= register_limit(shape);
}

bool fits_shared_memory(const Problem& problem, const KernelShape& shape) {
  return SharedLayout(shape, problem.format.largest_record()).bytes <= problem.device.shared_memory;
}

bool fit_rings(const Problem& problem, KernelShape& shape) {
  const SharedLayout layout(shape, problem.format.largest_record());
  const bool wgmma = shape.engine == Engine::kWarpgroups;
  const int stride = shape.k_slices / shape.stage_blocks;
  const int least = aligned(std::max(2 * stride, wgmma ? 3 : 2), stride);
  shape.weight_stages = aligned(
      std::min(stages_in_flight(layout.weight_stage_bytes) + 2 * stride, kMostStages), stride);
  shape.x_stages = aligned(wgmma || shape.rows == 1 ? 6 : 4 + stride, stride);
  while (!fits_shared_memory(problem, shape)) {
    // Multicast weights must wait for two thread blocks, and so need as many stages as x.
    const bool x_can_spare = shape.multicast == Multicast::kWeights
                                 ? shape.x_stages > shape.weight_stages
                                 : shape.x_stages * layout.x_stage_bytes >
                                       2 * shape.weight_stages * layout.weight_stage_bytes;
    if (shape.x_stages > least && (x_can_spare || shape.weight_stages <= least)) {
      shape.x_stages -= stride;
    } else if (shape.weight_stages > least) {
      shape.weight_stages -= stride;
    } else {
      return false;
    }
  }
  // With few rows, spare memory lets weights keep coming while the previous kernel ends.
  for (KernelShape deeper = shape;
       shape.on_hopper() && shape.rows <= 64 && deeper.weight_stages <= kMostStages &&
       deeper.weight_stages * layout.weight_stage_bytes <= kDeepestRingBytes &&
       fits_shared_memory(problem, deeper);
       deeper.weight_stages += stride) {
    shape = deeper;
  }
  return true;
}

Schedule schedule_with_tiles(const Problem& problem, const KernelShape& shape, int channel_tiles,
                             int granule) {
  const int strips = pieces(pieces(problem.strips, granule), channel_tiles) * granule;
  const int block_bytes = std::min(strips, problem.strips) * problem.format.largest_record();
  const int window = stages_in_flight(shape.stage_blocks * block_bytes);
  // Many rows of bytes use weights faster than DRAM's share, since most come from L2.
  const bool is_limited = window < shape.weight_stages && (shape.row_parts() == 1 || shape.routed);
  return {shape,
          channel_tiles,
          granule,
          is_limited ? window : 0,
          std::max(1, (kHeadStartBytes + block_bytes / 2) / block_bytes),
          band_of(problem, shape, block_bytes)};
}

std::vector<Schedule> schedules_of(const Problem& problem, const KernelShape& shape, int rows) {
  const int64_t places = clusters_at_once(problem.device, shape.cluster);
  const int64_t row_tiles =
      aligned(pieces(rows, shape.rows), shape.multicast == Multicast::kWeights ? 2 : 1);
  const int pair = shape.multicast == Multicast::kX ? 2 : 1;
  const int fewest = pieces(problem.strips, shape.strips());
  const int64_t waves = (aligned(fewest, pair) * row_tiles + places - 1) / places;
  const auto filling = static_cast<int>(waves * places / row_tiles) / pair * pair;

  // In one wave, more tiles of fewer strips put every SM's bandwidth to use. In several, a tile is
  // quicker only if it leaves whole warps or warpgroups idle.
  const int in_step = shape.warp_strips * (shape.engine == Engine::kWarpgroups ? 4 : 1);
  const int granule = waves > 1 ? in_step : shape.stages_outputs ? shape.warp_strips : 1;
  const int channel_tiles = std::min(filling, pieces(problem.strips, granule));
  const int longest = pieces(pieces(problem.strips, granule), channel_tiles) * granule;
  std::vector<Schedule> schedules;
  // A tile that leaves more idle is no better than a smaller shape's.
  if (longest > shape.strips() - in_step)
    schedules.push_back(schedule_with_tiles(problem, shape, channel_tiles, granule));
  if (schedules.empty() || (channel_tiles != fewest && shape.rows > 16)) {
    schedules.push_back(schedule_with_tiles(problem, shape, fewest, shape.strips()));
  }
  return schedules;
}

}  // namespace bitkiln::cuda
