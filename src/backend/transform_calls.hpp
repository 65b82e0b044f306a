#pragma once

#include <cstdint>

#include "weight/hadamard_matrices.hpp"

// The standalone transforms, as any device takes them. All arrays are contiguous, and the caller
// has checked their types and sizes.
namespace bitkiln {

// An array of kF16, kBF16 or kF32. Absent if `data` is null.
struct Reals {
  void* data = nullptr;
  DType dtype = DType::kF32;

  explicit operator bool() const { return data != nullptr; }
  void* at(int64_t index) const { return static_cast<char*>(data) + index * size_of(dtype); }
};

// Pads each row with zeros to shape.block, transforms it without normalising, multiplies it by
// `scale`, and keeps `length` entries.
struct HadamardCall {
  Reals x;  // [rows, length]
  Reals y;  // the same; it may be x
  int64_t rows = 0;
  int64_t length = 0;
  Hadamard shape;
  HadamardFamily family = HadamardFamily::kFast;
  bool transposed = false;  // the gradient of the plain transform
  float scale = 1;
};

// Multiplies each row by the channel scales, then rotates it as PairRotations describes.
struct RotateCall {
  Reals x;  // [rows, length]
  int64_t rows = 0;
  int64_t length = 0;
  int64_t group = 0;
  int64_t rounds = 0;
  const int16_t* pairs = nullptr;  // [rounds, length]; not yet known to be permutations
  Reals angles;                    // [rounds, length / 2]
  Reals channel_scales;            // [length], or absent
};

// Each has the shape of what it is the gradient of. That of y is read, and the others are written.
struct RotateGradients {
  Reals y;
  Reals x;
  Reals angles;
  Reals channel_scales;  // absent if they are
};

}  // namespace bitkiln
