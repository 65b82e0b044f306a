#include "cuda/linear/schedule/candidates.hpp"

#include <algorithm>

namespace bitkiln::cuda {
namespace {

constexpr int kMostMathWarps = 16;
constexpr int kLongK = 64;  // blocks

// Shorter tiles are candidates too, since more tiles fill more SMs.
std::vector<int> tile_heights(Engine engine, int rows) {
  if (rows <= 16) return {rows == 1 && engine != Engine::kWarpgroups ? 1 : aligned(rows, 8)};
  const std::vector<int> all = engine == Engine::kWarpgroups ? std::vector{32, 48, 64, 96, 128}
                               : engine == Engine::kWarps    ? std::vector{16, 32}
                                                             : std::vector{16, 32, 48, 64};
  std::vector<int> heights;
  for (const int height : all) {
    if (4 * height >= std::min(rows, 256)) heights.push_back(height);
    if (height >= rows) break;
  }
  return heights;
}

class Candidates {
 public:
  Candidates(const Problem& problem, int rows) : problem_(problem), rows_(rows) {}

  void add_for_warps(Engine engine) {
    for (const int height : tile_heights(engine, rows_)) {
      for (int cluster = 1; cluster <= (engine == Engine::kWarps ? 2 : 1); ++cluster) {
        for (int warp_strips = 1; warp_strips <= 4; ++warp_strips) {
          add_slices_of_warps({.engine = engine,
                               .rows = height,
                               .warp_strips = warp_strips,
                               .cluster = cluster,
                               .byte_operands = problem_.takes_bytes(rows_)});
        }
      }
    }
  }

  void add_for_warpgroups() {
    for (const int height : tile_heights(Engine::kWarpgroups, rows_)) {
      for (int warp_strips = 1; warp_strips <= 2; ++warp_strips) {
        for (int cluster = 1; cluster <= 4; ++cluster) {
          add_slices_of_warpgroups({.engine = Engine::kWarpgroups,
                                    .rows = height,
                                    .warp_strips = warp_strips,
                                    .cluster = cluster,
                                    .byte_operands = problem_.takes_bytes(rows_)});
        }
      }
    }
  }

  // Decoding a trellis takes longer than multiplying by 128 rows. Other formats only lose by this.
  void add_tall_tile() {
    constexpr int kTallest = 256;
    if (rows_ < 2 * kTallest || !is_trellis(problem_.format.segments.front().element)) return;
    KernelShape shape{.engine = Engine::kWarpgroups, .rows = kTallest, .slice_warps = 8};
    if (!fits_registers(problem_, shape)) shape.batch_steps = 2;
    add(shape);
  }

  std::vector<Schedule> schedules;

 private:
  void add_slices_of_warps(KernelShape shape) {
    // The first size needs the fewest waves. The usual sizes are for when it does not fit.
    const int places =
        std::max(1, clusters_at_once(problem_.device, shape.cluster) / pieces(rows_, shape.rows));
    const int waves = pieces(problem_.strips, places * kMostMathWarps * shape.warp_strips);
    std::vector<int> sizes{pieces(problem_.strips, waves * places * shape.warp_strips)};
    const bool is_dense = problem_.format.segments.front().dense();  // few of its strips fit a ring
    for (const int usual : {1, 2, 4, 8, 12}) {
      if (usual < sizes.front() &&
          (problem_.tall_engine() == Engine::kPortable || waves > 1 || is_dense))
        sizes.push_back(usual);
    }
    for (const int slice_warps : sizes) {
      for (const int k_slices : {1, 2, 3, 4, 6, 8}) {
        shape.slice_warps = slice_warps;
        shape.k_slices = shape.stage_blocks = k_slices;
        add(shape);
        shape.stage_blocks = k_slices / 2;
        if (k_slices % 2 == 0) add(shape);
      }
    }
  }

  void add_slices_of_warpgroups(KernelShape shape) {
    for (shape.k_slices = 1; shape.k_slices <= 2; ++shape.k_slices) {
      for (shape.slice_warps = 4; shape.slice_warps <= kMostMathWarps; shape.slice_warps += 4) {
        KernelShape sized = shape;
        sized.scaling = scaling_for(problem_, sized);
        if (!fits_registers(problem_, sized)) sized.batch_steps = 2;
        sized.stages_outputs = gains_from_staging(sized);
        add_staged_if_it_fits(sized);
        sized.multicast = multicast_for(sized);
        if (sized.multicast != Multicast::kNone) add_staged_if_it_fits(sized);
      }
    }
  }

  bool gains_from_staging(const KernelShape& shape) const {
    // A long K has few epilogues, and 8-bit weights and operands need the memory for their rings.
    const bool needs_memory = shape.warp_strips == 2 && problem_.blocks >= kLongK &&
                              shape.row_parts() > 1 && problem_.format.segments.front().bits == 8;
    return shape.persistent() && shape.rows >= 96 && !problem_.format.pairs_gates && !needs_memory;
  }

  void add_staged_if_it_fits(KernelShape shape) {
    if (add(shape) || !shape.stages_outputs) return;
    shape.stages_outputs = false;
    add(shape);
  }

  // The larger operand. 8-bit tensor cores outrun L2; for the others this only saves power.
  Multicast multicast_for(const KernelShape& shape) const {
    const RecordFormat& format = problem_.format.segments.front();
    if (!shape.persistent() || shape.rows < 128 || format.dense() || format.tables_apart)
      return Multicast::kNone;
    if (shape.byte_operands) return rows_ > shape.rows ? Multicast::kWeights : Multicast::kNone;
    return rows_ >= 1024 ? Multicast::kX : Multicast::kNone;
  }

  bool add(KernelShape shape) {
    shape.table_in_shared = problem_.keeps_table_in_shared();
    shape.scaling = scaling_for(problem_, shape);
    if (shape.math_warps() > kMostMathWarps || shape.k_slices * shape.cluster > problem_.blocks ||
        !fits_registers(problem_, shape) || !fit_rings(problem_, shape)) {
      return false;
    }
    for (const Schedule& schedule : schedules_of(problem_, shape, rows_))
      schedules.push_back(schedule);
    return true;
  }

  const Problem& problem_;
  int rows_;
};

}  // namespace

Scaling scaling_for(const Problem& problem, const KernelShape& shape) {
  if (shape.byte_operands) return Scaling::kSums;
  const RecordFormat& first = problem.format.segments.front();
  if (first.rounds_to_int8) return first.tables_apart ? Scaling::kWeights : Scaling::kFolded;
  if (problem.batch_invariant || first.ragged() || (first.has_offsets && first.tables_apart))
    return Scaling::kWeights;
  const auto is_cheaper_on_sums = [&](const RecordFormat& format) {
    const int sums = shape.row_groups() * format.units();
    const bool wgmma = shape.engine == Engine::kWarpgroups;
    if (!wgmma && shape.rows <= 16 && sums <= 4) return true;
    if (format.has_offsets && shape.rows > 8) return false;  // the sums of x double the work
    // Where folding is impossible, the alternative is a multiplication for every pair of weights.
    return shape.on_hopper() && !shape.routed && format.has_unit_scales() && !format.can_fold() &&
           sums <= 8 && (!wgmma || (format.units() == 1 && !format.has_offsets));
  };
  if (std::ranges::all_of(problem.format.segments, is_cheaper_on_sums)) return Scaling::kSums;
  // With 128 rows the tensor cores hide the decoding anyway, and fp16 would compile two loops.
  const bool worthwhile = shape.rows < 128 || problem.format.operand == Real::kBF16;
  return worthwhile && std::ranges::all_of(problem.format.segments, &RecordFormat::can_fold)
             ? Scaling::kFolded
             : Scaling::kWeights;
}

std::vector<Schedule> candidate_schedules(const Problem& problem, int rows) {
  Candidates candidates(problem, rows);
  const bool is_short = rows <= 32 && problem.has_short_engine();
  if (is_short) candidates.add_for_warps(Engine::kWarps);
  if (problem.tall_engine() == Engine::kWarpgroups) {
    if (rows > 16 || !is_short) candidates.add_for_warpgroups();
    candidates.add_tall_tile();
  } else if (candidates.schedules.empty()) {
    candidates.add_for_warps(Engine::kPortable);
  }
  return std::move(candidates.schedules);
}

}  // namespace bitkiln::cuda
