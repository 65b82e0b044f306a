#pragma once

#include "cuda/kernels/ops/piece.cuh"

// The weighted sum of each row's routes, in their order. The generated source defines kType.
namespace bitkiln::cuda {

extern "C" __global__ void __launch_bounds__(kSumRoutesThreads)
    bitkiln_sum_routes(const __grid_constant__ SumRoutesArguments call) {
  constexpr int kAtOnce = 8;
  follow_previous_kernel(call.overlaps);
  const int row_pieces = call.width / kPieceEntries;
  const int place = blockIdx.y * kSumRoutesThreads + threadIdx.x;
  if (place >= row_pieces) return;
  const i64 first_route = i64{blockIdx.x} * call.top_k;
  float sums[kPieceEntries] = {};
  BITKILN_ROLLED
  for (int first = 0; first < call.top_k; first += kAtOnce) {
    Piece<kType> outputs[kAtOnce];
    float weights[kAtOnce] = {};
    BITKILN_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= call.top_k) continue;
      load_once(outputs[i].words,
                call.outputs + ((first_route + first + i) * row_pieces + place) * kPieceEntries);
      weights[i] = call.weights[first_route + first + i];
    }
    BITKILN_UNROLL
    for (int i = 0; i < kAtOnce * kPieceEntries; ++i)
      sums[i % kPieceEntries] +=
          weights[i / kPieceEntries] * outputs[i / kPieceEntries][i % kPieceEntries];
  }
  Piece<kType>::store(call.y, i64{blockIdx.x} * row_pieces + place, sums);
}

}  // namespace bitkiln::cuda
