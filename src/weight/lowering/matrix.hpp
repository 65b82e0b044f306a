#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "weight/weight.hpp"

// The regular form of a Weight's inner matrix, which is all that a hot loop sees:
//
//   sum[n] = Σ_s ((decode(code[n,s]) − zero[n,u]) · scale[n,u] + offset[n,u]) · x[s]
//
// Columns are sorted by group and padded into *slots*, so that each *unit* u of 16, 32, 64 or 128
// consecutive slots has one scale and zero point per channel. A padding slot holds code 0, and must
// meet x = 0.
//
// A *ragged* matrix is slower, and does without that padding. Each block of kRaggedSlots slots has
// the same number of units, in order, and they may have any lengths.
namespace bitkiln {

constexpr int kRaggedSlots = 128;

// Scales with block factors have one for each so many slots. Their matrix has one segment.
constexpr int kFactorSlots = 128;

// The type of Matrix::scales.
DType storage_type(ScaleKind kind);

// Consecutive slots with one code width and one unit length.
struct Segment {
  int64_t slots = 0;  // a multiple of `unit` and of the backend's slot multiple
  int bits = 0;
  int unit = 0;          // kRaggedSlots if it is ragged
  int zero_point = 0;    // when the matrix has no table of zero points
  int ragged_units = 0;  // in each block, if it is ragged

  int64_t units_in(int64_t length) const {
    return length / unit * (ragged_units > 0 ? ragged_units : 1);
  }
  int64_t units() const { return units_in(slots); }
  int64_t words() const { return slots * bits / 32; }
  bool operator==(const Segment&) const = default;
};

struct MatrixFormat {
  Element element = Element::kInteger;
  int64_t channels = 0;  // any number; a multiple of 16 for trellis codes
  std::vector<Segment> segments;
  ScaleKind scales = ScaleKind::kNone;
  bool has_zero_points = false;
  bool rounds_to_int8 = false;  // each scaled code is rounded to an integer in -128..127
  bool has_offsets = false;     // stored as the scales are
  CodeTable table{};

  bool is_ragged() const { return segments.front().ragged_units > 0; }
  bool has_table_of_bytes() const;  // every value is an int8, which decoders look up faster
  int64_t slots() const;
  int64_t units() const;
  int64_t row_words() const;
  int64_t factor_blocks() const;

  // For people: "4-bit integer, float16 scales per 128, zero points".
  std::string describe() const;

  bool operator==(const MatrixFormat&) const = default;
};

struct Matrix {
  MatrixFormat format;
  Tensor words;           // uint32 [channels, row_words()], laid out as Codes::words is
  Tensor scales;          // storage_type() [channels, units()], or absent
  Tensor zero_points;     // uint8 [channels, units()], or absent
  Tensor unit_in_block;   // uint8 [slots()], if it is ragged
  Tensor offsets;         // as `scales`, or absent
  Tensor scale_factors;   // float16 [channels, factor_blocks()], or absent
  Tensor offset_factors;  // the same

  // With any block factor, but without that of ScaleKind::kSquared.
  float scale_at(int64_t channel, int64_t unit) const;
  float offset_at(int64_t channel, int64_t unit) const;

  // A matrix of zeros, to be filled.
  static Matrix blank(const MatrixFormat& format);

  bool operator==(const Matrix&) const = default;
};

}  // namespace bitkiln
