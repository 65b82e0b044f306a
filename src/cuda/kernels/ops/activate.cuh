#pragma once

#include "cuda/kernels/ops/activation.cuh"
#include "cuda/kernels/ops/piece.cuh"
#include "cuda/kernels/ptx/real_array.cuh"

// Activate, where no multiplication could take it as its epilogue. The generated source defines
// kType, kActivation and kByPieces.
namespace bitkiln::cuda {

extern "C" __global__ void __launch_bounds__(kActivateThreads)
    bitkiln_activate(const __grid_constant__ ActivateArguments call) {
  follow_previous_kernel(call.overlaps);
  const i64 row = blockIdx.x;
  const Half* gates = call.gate.data + row * call.gate.stride;
  const Half* ups = call.up.data + row * call.up.stride;
  Half* y = call.y + row * call.width;
  const int place = blockIdx.y * kActivateThreads + threadIdx.x;
  if (place * (kByPieces ? kPieceEntries : 1) >= call.width) return;
  if constexpr (kByPieces) {
    Piece<kType> gate;
    Piece<kType> up;
    gate.load(gates, place);
    up.load(ups, place);
    float values[kPieceEntries];
    BITKILN_UNROLL
    for (int i = 0; i < kPieceEntries; ++i)
      values[i] = activated<kActivation>(gate[i], up[i], call.settings);
    Piece<kType>::store(y, place, values);
  } else {
    const float gate = load_real(gates, kType, place * call.step);
    const float up = load_real(ups, kType, place * call.step);
    store_real<kType>(y, place, activated<kActivation>(gate, up, call.settings));
  }
}

}  // namespace bitkiln::cuda
