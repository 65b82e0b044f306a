#pragma once

#include "cuda/kernels/linear/row_config.hpp"
#include "cuda/kernels/ptx/ptx.cuh"

// Sorts routes by expert and cuts each expert's rows into tiles. Every thread block counts all the
// routes, so none waits for another, and writes for its own share of the experts. The order within
// an expert depends on timing, but a row's result does not depend on its place.
namespace bitkiln::cuda {

// Ids that name no expert share the last bucket.
BITKILN_INLINE int bucket_of(const RouteArguments& call, i64 id) {
  return static_cast<u64>(id) < call.experts ? id : call.experts;
}

BITKILN_INLINE i64 id_of(const RouteArguments& call, int route) {
  return call.ids_are_wide ? static_cast<const i64*>(call.ids)[route]
                           : static_cast<const int*>(call.ids)[route];
}

BITKILN_INLINE bool is_own(int bucket) { return (bucket & (gridDim.x - 1)) == blockIdx.x; }

// Loads several ids before it uses one.
template <class Body>
BITKILN_INLINE void for_each_route(const RouteArguments& call, Body body) {
  constexpr int kAtOnce = __CUDA_ARCH__ >= 900 ? 16 : 8;  // 16 spill on sm_80
  BITKILN_ROLLED
  for (int first = threadIdx.x; first < call.routes; first += kAtOnce * blockDim.x) {
    i64 ids[kAtOnce];
    BITKILN_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int route = first + i * blockDim.x;
      if (route < call.routes) ids[i] = id_of(call, route);
    }
    BITKILN_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int route = first + i * blockDim.x;
      if (route >= call.routes) break;
      body(route, ids[i]);
    }
  }
}

// The sum of `value` over the threads before this one.
BITKILN_INLINE u64 sum_before(u64 value) {
  __shared__ u64 warp_totals[kRouteThreads / kLanes];
  u64 sum = value;
  BITKILN_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const u64 earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  if (lane_index() == kLanes - 1) warp_totals[threadIdx.x / kLanes] = sum;
  __syncthreads();
  for (int warp = 0; warp < threadIdx.x / kLanes; ++warp) sum += warp_totals[warp];
  return sum - value;
}

extern "C" __global__ void __launch_bounds__(kRouteThreads)
    bitkiln_route(const __grid_constant__ RouteArguments call) {
  extern __shared__ int cursors[];  // for each bucket: its size, then its next free row
  const int buckets = call.experts + 1;
  for (int i = threadIdx.x; i < buckets; i += blockDim.x) cursors[i] = 0;
  follow_previous_kernel(call.overlaps);
  __syncthreads();
  for_each_route(call, [&](int, i64 id) { atomicAdd(cursors + bucket_of(call, id), 1); });
  __syncthreads();

  // Rows are counted in the low half of a sum, and tiles in the high half.
  const int first = min(buckets, threadIdx.x * pieces(buckets, blockDim.x));
  const int end = min(buckets, first + pieces(buckets, blockDim.x));
  u64 own = 0;
  for (int i = first; i < end; ++i)
    own += cursors[i] | u64(pieces(cursors[i], call.tile_rows)) << 32;
  const u64 before = sum_before(own);
  int row = static_cast<u32>(before);
  int tile = before >> 32;
  for (int bucket = first; bucket < end; ++bucket) {
    const int rows = cursors[bucket];
    cursors[bucket] = row;
    if (bucket == call.experts && is_own(bucket)) *call.counts = {tile, row};
    for (int done = 0; done < rows && bucket < call.experts; done += call.tile_rows, ++tile) {
      if (is_own(bucket)) call.tiles[tile] = {bucket, row + done, min(call.tile_rows, rows - done)};
    }
    row += rows;
  }
  __syncthreads();

  for_each_route(call, [&](int route, i64 id) {
    const int bucket = bucket_of(call, id);
    const int expert = bucket < call.experts ? bucket : id == -1 ? kNoExpert : kUnknownExpert;
    if (is_own(bucket)) call.sorted[atomicAdd(cursors + bucket, 1)] = {route, expert};
  });
}

}  // namespace bitkiln::cuda
