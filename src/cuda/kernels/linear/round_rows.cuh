#pragma once

#include "cuda/kernels/linear/row_context.cuh"

// Rounds a row of x to int8 or e4m3, scaled so that its largest entry is the type's. The generated
// source defines kInput and kToIntegers. A thread takes one step of slots at a time.
namespace bitkiln::cuda {

// The last rows come first, since L2 may still have them, and will then have the first ones' bytes.
BITKILN_INLINE i64 own_row() { return gridDim.x - 1 - blockIdx.x; }

struct StepOfX {
  alignas(16) u32 pairs[kStepSlots / 2] = {};

  BITKILN_INLINE StepOfX(const RoundingArguments& call, int step) {
    if (step * 2 * kStepSlots >= call.x_lines * kLineBytes) return;
    const uint4* halves =
        reinterpret_cast<const uint4*>(call.x + own_row() * call.x_pitch) + 2 * step;
    *reinterpret_cast<uint4*>(pairs) = halves[0];
    *reinterpret_cast<uint4*>(pairs + 4) = halves[1];
  }

  // As integers, magnitudes keep their order and NaN is the largest.
  BITKILN_INLINE u32 largest_bits() const {
    u32 largest = 0;
    BITKILN_UNROLL
    for (const u32 pair : pairs) largest = __vmaxu2(largest, pair & 0x7FFF7FFF);
    return max(largest & 0xFFFF, largest >> 16);
  }

  // In the order of decode_bytes.cuh.
  BITKILN_INLINE uint4 rounded(float scale) const {
    const auto word = [&](int q) {
      const auto at = [&](int pair, int half) {
        return scale * float_of_half<kInput>(pairs[pair], half);
      };
      return rounded_bytes<kToIntegers>(at(q, 0), at(q + 4, 0), at(q, 1), at(q + 4, 1));
    };
    return {word(0), word(1), word(2), word(3)};
  }
};

extern "C" __global__ void __launch_bounds__(kMostRoundingThreads)
    bitkiln_round_rows(const __grid_constant__ RoundingArguments call) {
  __shared__ u32 warp_maxima[kLanes];
  follow_previous_kernel(call.overlaps);
  const int second = threadIdx.x + blockDim.x;
  const StepOfX kept[2] = {{call, static_cast<int>(threadIdx.x)}, {call, second}};
  u32 largest = max(kept[0].largest_bits(), kept[1].largest_bits());
  for (int step = second + blockDim.x; step < call.steps; step += blockDim.x)
    largest = max(largest, StepOfX(call, step).largest_bits());
  largest = __reduce_max_sync(kAllLanes, largest);
  if (lane_index() == 0) warp_maxima[threadIdx.x / kLanes] = largest;
  __syncthreads();
  largest = __reduce_max_sync(kAllLanes,
                              lane_index() < blockDim.x / kLanes ? warp_maxima[lane_index()] : 0);

  // The lower bound keeps the scale finite. A NaN or infinity reaches y through the row's factor.
  const float magnitude = float_of_half<kInput>(largest, 0);
  const float factor = (magnitude < 0x1p-110F ? 0x1p-110F : magnitude) / (kToIntegers ? 127 : 448);
  const float scale = 1 / factor;
  if (threadIdx.x == 0) call.row_factors[own_row()] = factor;
  uint4* out = reinterpret_cast<uint4*>(call.bytes) + own_row() * call.steps;
  if (threadIdx.x < call.steps) out[threadIdx.x] = kept[0].rounded(scale);
  if (second < call.steps) out[second] = kept[1].rounded(scale);
  for (int step = second + blockDim.x; step < call.steps; step += blockDim.x)
    out[step] = StepOfX(call, step).rounded(scale);
}

}  // namespace bitkiln::cuda
