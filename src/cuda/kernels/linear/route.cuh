#pragma once

#include "cuda/kernels/linear/row_config.hpp"
#include "cuda/kernels/ptx/ptx.cuh"

// Sorts routes by expert and cuts each expert's rows into tiles. A thread places one route. Every
// thread block counts all the routes, so none waits for another. The order within an expert depends
// on timing, but a row's result does not depend on its place.
namespace bitkiln::cuda {

// Routes without an expert share the last bucket.
template <class Id>
BITKILN_INLINE u32 bucket_of(const RouteArguments& call, Id id) {
  return id < Id(call.ids.experts) ? id : call.ids.experts;
}

// Loads several ids before it uses one. Id is unsigned.
template <class Id>
BITKILN_INLINE void count_ids(const RouteArguments& call, int begin, int end, u32* sizes) {
  constexpr int kAtOnce = 8;
  BITKILN_ROLLED
  for (int first = begin + threadIdx.x; first < end; first += kAtOnce * kRouteThreads) {
    Id ids[kAtOnce];
    BITKILN_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kRouteThreads < end)
        ids[i] = static_cast<const Id*>(call.ids.ids)[first + i * kRouteThreads];
    }
    BITKILN_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kRouteThreads < end) atomicAdd(sizes + bucket_of(call, ids[i]), 1);
    }
  }
}

// A thread block has fewer than kRouteThreads only if it is alone.
BITKILN_INLINE void count_routes(const RouteArguments& call, int begin, int end, u32* sizes) {
  call.ids.are_wide ? count_ids<u64>(call, begin, end, sizes)
                    : count_ids<u32>(call, begin, end, sizes);
}

struct PrefixSum {
  u64 before;  // over the threads before this one
  u64 total;
};

// Over this lane and those before it.
BITKILN_INLINE u64 running_sum(u64 sum) {
  BITKILN_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const u64 earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  return sum;
}

BITKILN_INLINE PrefixSum prefix_sum(u64 value) {
  __shared__ u64 warp_totals[kRouteThreads / kLanes];
  const u64 sum = running_sum(value);
  if (lane_index() == kLanes - 1) warp_totals[threadIdx.x / kLanes] = sum;
  __syncthreads();
  const u32 warp = threadIdx.x / kLanes;
  const u64 totals =
      running_sum(lane_index() < blockDim.x / kLanes ? warp_totals[lane_index()] : 0);
  return {sum - value + __shfl_sync(kAllLanes, totals, warp) - warp_totals[warp],
          __shfl_sync(kAllLanes, totals, kLanes - 1)};
}

// One sum counts the tiles of each kind, and then the rows, in fields of this many bits.
constexpr int kCountBits = 16;
constexpr int kRowsField = kTileKinds;

BITKILN_INLINE u64 in_field(int count, int field) { return u64(count) << field * kCountBits; }

BITKILN_INLINE int count_at(u64 counts, int field) {
  return counts >> field * kCountBits & (1 << kCountBits) - 1;
}

BITKILN_INLINE u64 counts_of(const TileHeights& heights, int rows) {
  const int rest = rows % heights.rows[0];
  return in_field(rows, kRowsField) + in_field(rows / heights.rows[0], 0) +
         in_field(rest > 0 ? 1 : 0, heights.kind_for(max(rest, 1)));
}

extern "C" __global__ void __launch_bounds__(kRouteThreads)
    bitkiln_route(const __grid_constant__ RouteArguments call) {
  // For each bucket: its size, with the part from earlier thread blocks in the high half. Then its
  // next free row.
  extern __shared__ u32 cursors[];
  const int experts = call.ids.experts;
  const int buckets = experts + 1;
  const int first = min(buckets, threadIdx.x * pieces(buckets, blockDim.x));
  const int end = min(buckets, first + pieces(buckets, blockDim.x));
  for (int i = first; i < end; ++i) cursors[i] = 0;
  follow_previous_kernel(call.overlaps);
  const int first_route = blockIdx.x * kRouteThreads;
  const int route = first_route + threadIdx.x;
  const i64 id = route < call.routes ? call.ids.at(route) : 0;
  __syncthreads();
  if (blockIdx.x > 0) {
    count_routes(call, 0, first_route, cursors);
    __syncthreads();
    for (int i = first; i < end; ++i) cursors[i] *= 0x10001;
    __syncthreads();
  }
  count_routes(call, first_route, call.routes, cursors);
  __syncthreads();

  u64 own = 0;
  for (int i = first; i < min(end, experts); ++i)
    own += counts_of(call.heights, cursors[i] & 0xFFFF);
  const PrefixSum counts = prefix_sum(own);
  // Tiles are dealt to the SMs in turn, so in the order of their kinds each gets as many of a kind.
  RouteCounts totals{{}, count_at(counts.total, kRowsField)};
  u64 next = counts.before;
  BITKILN_UNROLL
  for (int kind = 0, tiles = 0; kind < kTileKinds; ++kind) {
    next += in_field(tiles, kind);
    totals.tile_ends[kind] = tiles += count_at(counts.total, kind);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *call.counts = totals;
  for (int bucket = first; bucket < end; ++bucket) {
    const int row = count_at(next, kRowsField);
    const int rows = cursors[bucket] & 0xFFFF;
    cursors[bucket] = row + (cursors[bucket] >> 16);
    for (int done = 0; done < rows && bucket < experts; done += call.heights.rows[0]) {
      const int height = min(call.heights.rows[0], rows - done);
      const int kind = call.heights.kind_for(height);
      if (blockIdx.x == 0) call.tiles[count_at(next, kind)] = {bucket, row + done, height};
      next += in_field(1, kind);
    }
    next += in_field(rows, kRowsField);
  }
  __syncthreads();

  if (route >= call.routes) return;
  call.sorted[atomicAdd(cursors + bucket_of<u64>(call, id), 1)] = {route,
                                                                   call.ids.expert_named(id)};
}

}  // namespace bitkiln::cuda
