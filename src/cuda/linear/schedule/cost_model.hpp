#pragma once

#include "cuda/linear/schedule/schedule.hpp"

namespace bitkiln::cuda {

// Nanoseconds on an H100 SXM, as `bitkiln_tune fit=1` (bench/tune) fits them to measured times. On
// other GPUs they only rank the candidates.
struct Costs {
  double launch = 1770;
  double cluster_launch = 231;
  double next_tile = 758;
  double next_thread_block = 1910;
  double dram_per_byte = 0.00032;
  double first_stage_weights_per_kib = 24.3;
  double first_stage_x_per_kib = 1.14;
  double turns_not_overlapped = 0.738;

  // For one step of one warp, on its scheduler.
  double wgmma_per_row = 0.131;
  double wgmma_per_instruction = 0.847;
  double mma_per_row_group = 2.82;
  double mma_per_instruction = 0.62;
  // The clock drops as the whole GPU does more arithmetic, wasted or not.
  double power_per_row = 0.0931;

  // For one block of one warp, which cannot overlap with its own next one.
  double wgmma_latency = 87.5;
  double wgmma_latency_per_batch = 29.6;
  double wgmma_latency_per_instruction = 0.31;
  double wgmma_latency_per_scaled_row = 0.5;
  double mma_latency = 192;
  double mma_latency_per_instruction = 1;
  double hidden_instructions = 10.5;  // of a step, which mma_latency includes
  double mma_latency_per_row_group = 0.712;

  // For one block of a tile.
  double shared_read_per_row_group = 5.25;
  double bulk_copy_per_kib = 3;
  double async_copy_per_kib = 11.5;
  double multicast_saving_per_kib = 1;  // that the other thread block fetches; 6x for bytes
  double issue_copy = 19.2;
  double issue_stage = 33;

  // At the end of a tile.
  double write_per_kib = 23;
  double staged_write_per_kib = 19.7;
  double slice_sum_per_kib = 9.79;
  double cluster_sum_per_kib = 29.2;
};

// The time of one call whose weights are not in L2.
double estimated_microseconds(const Problem& problem, const Schedule& schedule, int rows,
                              const Costs& costs = {});

}  // namespace bitkiln::cuda
