#pragma once

#include "gptqmodel/kernels/foreign_codes.hpp"
#include "gptqmodel/kernels/foreign_expansion.hpp"
#include "gptqmodel/kernels/foreign_tables.hpp"

// What is done to a foreign matrix. A *job* is cut into tasks, and a *team* runs each: a thread
// block (foreign.cuh) or one thread of the host (cuda/foreign_on_host.cpp). On a GPU the format is
// a constant.
namespace bitkiln::cuda {

// Each of `blocks` thread blocks prefetches a piece, dealt in turn from `parts` places.
struct Lookahead {
  const char* start;
  i64 part_pitch;
  int parts;
  int blocks;
  int block_bytes;
};

template <class Job>
struct JobArguments {
  Job job;
  Lookahead codes;
  Lookahead scales;
  bool overlaps;
};

}  // namespace bitkiln::cuda
