#pragma once

#include "cuda/kernels/ptx/ptx.cuh"

// A dense matrix of 16-bit floats is multiplied where it lies, in row-major order. In the ring, its
// record is the strip's 16 first lines of a block and then its 16 second lines, swizzled as x is.
namespace bitkiln::cuda {

constexpr int kDenseLineGroupBytes = kStripChannels * kLineBytes;

BITKILN_INLINE u32 dense_offset(u32 line, u32 row, u32 piece) {
  return line * kDenseLineGroupBytes + row * kLineBytes + (piece ^ row % 8) * 16;
}

// Has a Decoder's members. It reads each operand when it is needed, so it keeps no record.
template <Real kType>
struct DenseDecoder {
  static constexpr bool kScalesSums = false;
  static constexpr bool kOffsetsSums = false;
  static constexpr bool kNormalizes = false;
  static constexpr float kNormalizerGain = 1;
  static constexpr float kGain = 1;
  static constexpr Real kNative = kType;

  u32 address;  // of the lane's row for ldmatrix, in the first step

  BITKILN_INLINE float scale(int, int) const { return 1; }

  BITKILN_INLINE void decode(int step, u32 (&operand)[4]) const {
    load_matrices(operand, (address ^ step % 4 * 32) + step / 4 * kDenseLineGroupBytes);
  }
};

}  // namespace bitkiln::cuda
