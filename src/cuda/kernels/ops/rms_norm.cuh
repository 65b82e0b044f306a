#pragma once

#include "cuda/kernels/ptx/ptx.cuh"

// y = x / rms(x) · weight, a row to a thread block, after adding any residual to x. The generated
// source defines kType and kWidth.
namespace bitkiln::cuda {

constexpr int kThreads = norm_threads(kWidth);
constexpr int kPieces = pieces(kWidth, kNormPiece* kThreads);

// A thread's share of a row. Zeros lie past the end.
struct RowShare {
  alignas(16) u32 pairs[kPieces * kNormPiece / 2] = {};

  template <class Body>
  BITKILN_INLINE void for_each_piece(Body body) {
    BITKILN_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      const int place = i * kThreads + threadIdx.x;
      if (place < kWidth / kNormPiece) body(reinterpret_cast<uint4*>(pairs)[i], place);
    }
  }

  BITKILN_INLINE explicit RowShare(const uint4* row) {
    for_each_piece([&](uint4& piece, int place) { piece = row[place]; });
  }

  BITKILN_INLINE void store(uint4* row) {
    for_each_piece([&](const uint4& piece, int place) { row[place] = piece; });
  }

  BITKILN_INLINE float at(int pair, int half) const {
    return float_of_half<kType>(pairs[pair], half);
  }
};

BITKILN_INLINE float sum_over_block(float value) {
  __shared__ float warp_sums[kThreads / kLanes];
  BITKILN_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  if (lane_index() == 0) warp_sums[threadIdx.x / kLanes] = value;
  __syncthreads();
  float sum = 0;
  BITKILN_UNROLL
  for (const float part : warp_sums) sum += part;
  return sum;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    bitkiln_rms_norm(const __grid_constant__ NormArguments call) {
  const auto* weight_row = static_cast<const uint4*>(call.weight);
  for (int i = 8 * threadIdx.x; i < kWidth / kNormPiece; i += 8 * kThreads)
    prefetch_to_l2(weight_row + i);
  follow_previous_kernel(call.overlaps);
  const i64 start = i64{blockIdx.x} * (kWidth / kNormPiece);
  RowShare x(static_cast<const uint4*>(call.x) + start);
  const RowShare weight(weight_row);
  if (call.residual != nullptr) {
    const RowShare residual(static_cast<const uint4*>(call.residual) + start);
    BITKILN_UNROLL
    for (int i = 0; i < kPieces * kNormPiece / 2; ++i)
      x.pairs[i] = pair_of<kType>(x.at(i, 0) + residual.at(i, 0), x.at(i, 1) + residual.at(i, 1));
    x.store(static_cast<uint4*>(call.sum) + start);
  }

  float squares = 0;
  BITKILN_UNROLL
  for (int i = 0; i < kPieces * kNormPiece; ++i) squares += x.at(i / 2, i % 2) * x.at(i / 2, i % 2);
  const float scale = rsqrtf(sum_over_block(squares) / kWidth + call.epsilon);
  BITKILN_UNROLL
  for (int i = 0; i < kPieces * kNormPiece / 2; ++i) {
    x.pairs[i] =
        pair_of<kType>(x.at(i, 0) * scale * weight.at(i, 0), x.at(i, 1) * scale * weight.at(i, 1));
  }
  x.store(static_cast<uint4*>(call.y) + start);
}

}  // namespace bitkiln::cuda
