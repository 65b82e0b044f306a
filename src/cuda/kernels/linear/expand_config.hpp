#pragma once

#include "cuda/kernels/linear/config.hpp"

// What the host and the kernel that makes a packed weight dense agree on.
namespace bitkiln::cuda {

constexpr int kExpandWarps = 4;

// Scales are applied in fp32, as to sums, if the decoder allows that.
constexpr Scaling expansion_scaling(const RecordFormat& format) {
  return format.ragged() ? Scaling::kWeights : Scaling::kSums;
}

// For one segment of each weight of a stack. The tables are the first weight's, and all but
// `records` and `normalizers` may be null.
struct ExpandArguments {
  const char* records;
  const float* normalizers;
  const float* unit_factors;
  const float* channel_factors;
  const int* source_of_slot;
  char* dense;  // [weights, outputs, inputs]
  i64 weight_stride;
  int strips;
  int blocks;
  int first_slot;
  int paired_channels;  // the matrix's channels if it pairs gates, or else 0
  int outputs;
  int inputs;
};

struct LookupArguments {
  ExpandArguments weight;  // its `dense` is [rows, inputs]
  const i64* ids;
  // In a decoder, `ids` is [sequences, slots], and each sequence has `step_tokens` rows, from the
  // slot that its length names. Otherwise this is null, and `ids` is [rows].
  const int* lengths;
  int slots;
  int step_tokens;
  bool overlaps;
};

}  // namespace bitkiln::cuda
