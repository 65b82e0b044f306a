#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cuda/device.hpp"
#include "cuda/kernel_source.hpp"

namespace bitkiln::cuda {

// A layer on a device, as the planner sees it.
struct Problem {
  KernelFormat format;
  int strips = 0;
  int blocks = 0;  // of all segments
  Device device;
  bool portable = false;  // uses none of Hopper's instructions
  bool batch_invariant = false;
};

// How one multiplication runs.
struct Plan {
  KernelShape shape;
  int channel_tiles = 1;
  int granule = 1;  // tiles are as equal as multiples of this many strips allow
  int window = 0;   // stages of weights in flight; 0 for as many as fit
  int head_start = 0;
  int band = 8;
  bool whole_sm = true;

  Tiling tiling(int strips, int rows) const;
};

// Gives `plan` the rings that suit its shape, or returns false if none fit in shared memory.
bool fit_rings(const Problem& problem, Plan& plan);

// The sensible ways to cut the channels into tiles of this plan's shape.
std::vector<Plan> tilings_of(const Problem& problem, Plan plan, int rows);

// Every plan worth considering for this many rows.
std::vector<Plan> candidate_plans(const Problem& problem, int rows);

}  // namespace bitkiln::cuda
