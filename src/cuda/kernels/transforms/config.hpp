#pragma once

#include "cuda/kernels/linear/row_config.hpp"

// What the host and the kernels that transform rows agree on.
namespace bitkiln::cuda {

constexpr int kRun = 8;             // consecutive entries that a thread reads or writes at once
constexpr int kOuterWarpRows = 32;  // rows of a Hadamard transform's outer matrix that a warp takes

// The steps that one thread block applies to `span` entries of a row, in the order of the fields.
struct RowTransform {
  Real input = Real::kF16;
  bool scales_input = false;
  bool normalises = false;  // by the call's scale
  int hadamard_block = 1;
  int hadamard_outer = 1;
  int rotation_group = 1;
  int rotation_rounds = 0;
  int gathered_slots = 0;  // if not 0, the span is a whole row, as it is for the next step
  bool rounds_to_int8 = false;
  bool scales_output = false;
  bool adds_bias = false;
  Real output = Real::kF16;

  int span = 0;
  int threads = 0;
  int runs = 1;  // that a thread holds at once: a power of two

  constexpr int sylvester() const { return hadamard_block / hadamard_outer; }
  constexpr int span_outputs() const { return gathered_slots > 0 ? gathered_slots : span; }

  // A thread loads runs as far apart as the longest butterflies, if that leaves whole sectors.
  constexpr bool loads_butterflies() const { return sylvester() >= 4 * kRun * runs; }
  // Those of shorter strides, from kRun on, join entries of different threads.
  constexpr int shared_strides_end() const {
    return loads_butterflies() ? sylvester() / runs : sylvester();
  }
  // Each shuffle moves half as many bytes as a trip through shared memory, but needs no barrier.
  constexpr bool shuffles() const {
    return shared_strides_end() <= (hadamard_outer > 1 ? 4 : 16) * kRun;
  }
  constexpr bool staged() const {
    return !shuffles() || hadamard_outer > 1 || rotation_rounds > 0 ||
           (hadamard_block > 1 && gathered_slots > 0);
  }
  constexpr i64 shared_bytes() const { return staged() ? i64{4} * aligned(span, kLanes) : 0; }

  constexpr bool operator==(const RowTransform&) const = default;
};

constexpr int kMatrixSide = 128;  // of a strip's rotations as a matrix
constexpr int kMatrixWarpRows = 16;
constexpr int kMatrixBlocksPerSm = 2;

// Channel scales and plane rotations alone. A thread block takes a strip of whole groups, and turns
// tile after tile of its rows.
struct RowRotation {
  Real input = Real::kF16;
  Real output = Real::kF16;
  Real gradient = Real::kF16;  // of y, which a backward pass reads; `output` is then that of x
  bool scaled = false;
  Real scales = Real::kF32;
  bool from_angles = false;  // the tables are a caller's: angles, and pairs that may be wrong
  Real angles = Real::kF32;
  int group = 2;
  int rounds = 0;
  bool by_matrix = false;  // many rows may be multiplied instead, which gives other bits

  int strip = 0;
  int threads = 0;
  int most_tile_rows = 1;  // calls with few rows take tiles of 1, 4 or 16

  // That a thread block multiplies at a time.
  constexpr int matrix_rows() const { return threads / kLanes * kMatrixWarpRows; }
  constexpr bool stages_turns() const { return rounds * strip <= 2048; }
  // That turn a tile's pairs all at once: one for each pair and four rows.
  constexpr int turning_threads(int tile_rows) const { return strip / 2 * pieces(tile_rows, 4); }
  // Then each keeps its turns of a layer in registers, and x need not wait for them to be staged.
  constexpr bool keeps_turns(int tile_rows) const {
    return !from_angles && rounds <= 8 && tile_rows <= 16 && turning_threads(tile_rows) <= threads;
  }
  constexpr int launched_threads(int tile_rows) const {
    return keeps_turns(tile_rows) ? aligned(turning_threads(tile_rows), kLanes) : threads;
  }

  constexpr bool operator==(const RowRotation&) const = default;
};

// Offsets into shared memory, which starts with the tiles.
struct RotationLayout {
  int tile_bytes;
  int turns;
  int places;
  int bytes;

  constexpr RotationLayout(const RowRotation& rotation, int tile_rows, bool backward)
      : tile_bytes(4 * tile_rows * aligned(rotation.strip, 8)),
        turns(tile_bytes * (backward ? 2 : 1)),
        places(turns + (rotation.stages_turns() ? 8 * rotation.rounds * rotation.strip : 0)),
        bytes(places +
              2 * aligned(rotation.strip, 8) * (rotation.stages_turns() ? rotation.rounds : 1)) {}
};

struct TransformArguments {
  const void* input;
  void* output;
  const void* input_scales;  // a table is null if its step is absent
  const short* pairs;
  const void* turns;  // angles, or each one's cosine and sine
  const int* sources;
  const float* output_scales;
  const void* bias;  // may be null in any case
  RowRouting routing;
  i64 input_stride;
  i64 output_stride;
  i64 rows;
  int inputs;   // entries of a row; zeros follow
  int columns;  // entries that are rotated
  int outputs;
  int tile_rows;
  int rows_ahead;  // a thread block sends for the row this far on, unless it is 0
  float scale;     // of the input
  Real bias_type;
  bool whole_inputs;  // each run of the input and its scales is aligned, and all in or all out
  bool whole_outputs;
  bool is_last;  // it reads and writes rows by route, not x into sorted rows
  bool overlaps;
};

// Each row of thread blocks sums its rows' gradients of the angles, then of the channel scales.
struct RotationGradientArguments {
  TransformArguments forward;  // but `output` is the gradient of x
  const void* gradient;
  float* sums;
  i64 part_stride;
};

constexpr int kSumThreads = 256;

struct SumArguments {
  const float* sums;
  void* output;
  i64 part_stride;
  i64 count;
  int parts;
  Real type;
};

}  // namespace bitkiln::cuda
