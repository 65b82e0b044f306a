#pragma once

#include "cuda/kernels/config.hpp"

// What the host and the small kernels around a multiplication agree on.
namespace bitkiln::cuda {

constexpr int kGatherThreads = 256;
constexpr int kGatherRun = 8;  // slots that a thread writes at once

// out[row, s] = x[row, sources[s]], or zero where that is outside x.
struct GatherArguments {
  const unsigned short* x;
  const int* sources;  // null: slot s takes column s
  unsigned short* out;
  i64 x_stride;
  int rows;
  int columns;
  int slots;
  int block_slots;  // of one thread block, as is the next
  int block_rows;
  bool through_shared;
  bool overlaps;
};

constexpr int kReadThreads = 512;

struct ReadArguments {
  const void* bytes;
  i64 count;
  u32* sink;
};

// The steps that one thread block applies to `span` entries of a row, in the order of the fields.
struct RowTransform {
  Real input = Real::kF16;
  Real output = Real::kF16;
  int threads = 256;
  int span = 0;
  int span_outputs = 0;  // more than `span` if a whole row is gathered or padded
  int hadamard_block = 0;
  int hadamard_outer = 1;
  int rotation_group = 0;
  int rotation_rounds = 0;
  bool rounds_to_int8 = false;

  constexpr bool mixes() const { return hadamard_block > 1 || rotation_rounds > 0; }
  constexpr int shared_bytes() const { return mixes() ? span * 4 : 0; }
};

struct TransformArguments {
  const void* input;
  void* output;
  const float* input_scales;  // each table may be null
  const short* pairs;
  const float* cos_sin;
  const int* sources;
  const float* output_scales;
  const void* bias;
  i64 input_stride;
  i64 output_stride;
  int inputs;   // entries of a row; zeros follow
  int columns;  // entries that are transformed
  int outputs;
  Real bias_type;
  bool overlaps;
};

}  // namespace bitkiln::cuda
