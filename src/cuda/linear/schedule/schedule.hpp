#pragma once

#include <cstdint>
#include <vector>

#include "cuda/runtime/device.hpp"
#include "cuda/runtime/kernel_source.hpp"

namespace bitkiln::cuda {

// A layer on a device, as the schedule table sees it.
struct Problem {
  KernelFormat format;
  int strips = 0;
  int blocks = 0;  // of all segments
  Device device;
  bool portable = false;  // uses none of Hopper's instructions
  bool batch_invariant = false;
  bool rounds_activations = false;

  // The engine for tiles that are too tall for Engine::kWarps.
  Engine tall_engine() const {
    return !portable && device.has_wgmma() ? Engine::kWarpgroups : Engine::kPortable;
  }
  // Engine::kWarps adds in another order than the tall one, so it cannot be batch-invariant.
  bool has_short_engine() const { return !portable && !batch_invariant; }

  // GPUs with less shared memory also have less bandwidth for each SM, and so time to decode.
  bool keeps_table_in_shared() const {
    return format.segments.front().element == Element::kTable &&
           device.shared_memory >= 4 * kSharedTableBytes;
  }

  // Few rows wait for memory, so rounding them would only add a kernel.
  int64_t most_exact_rows() const {
    return !rounds_activations ? INT64_MAX : batch_invariant ? 0 : 32;
  }
  bool takes_bytes(int rows) const { return rows > most_exact_rows(); }
};

// How one multiplication runs.
struct Schedule {
  KernelShape shape;
  int channel_tiles = 1;
  int granule = 1;     // tiles are as equal as multiples of this many strips allow
  int window = 0;      // stages of weights in flight; 0 for as many as fit
  int head_start = 0;  // blocks that are sent for before the ring is ready
  int band = 1;        // see Tiling

  Tiling tiling(int strips, int rows) const;
};

int clusters_at_once(const Device& device, int cluster);

// With multicast, the last of an odd number of tiles is computed twice.
int64_t tiles_computed(const KernelShape& shape, int channel_tiles, int row_tiles);

bool fits_registers(const Problem& problem, const KernelShape& shape);
bool fits_shared_memory(const Problem& problem, const KernelShape& shape);

// Gives `shape` the rings that suit it, or returns false if none fit in shared memory.
bool fit_rings(const Problem& problem, KernelShape& shape);

Schedule schedule_with_tiles(const Problem& problem, const KernelShape& shape, int channel_tiles,
                             int granule);

// The sensible ways to cut the channels into tiles of this shape.
std::vector<Schedule> schedules_of(const Problem& problem, const KernelShape& shape, int rows);

}  // namespace bitkiln::cuda
