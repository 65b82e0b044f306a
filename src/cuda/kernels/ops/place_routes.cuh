#pragma once

#include "cuda/kernels/ops/config.hpp"
#include "cuda/kernels/ptx/ptx.cuh"

// For MultiplyMixed: each route's expert as a place in each stack, or -1. A stack is a row of the
// grid.
namespace bitkiln::cuda {

extern "C" __global__ void __launch_bounds__(kPlaceThreads)
    bitkiln_place_routes(const __grid_constant__ PlaceArguments call) {
  follow_previous_kernel(call.overlaps);
  const int route = blockIdx.x * kPlaceThreads + threadIdx.x;
  if (route >= call.routes) return;
  const i64 stack = blockIdx.y;
  call.stack_ids[stack * call.routes + route] =
      static_cast<int>(call.places[stack * call.places_stride + call.ids[route]]);
}

}  // namespace bitkiln::cuda
