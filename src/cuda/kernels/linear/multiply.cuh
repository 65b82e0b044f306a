#pragma once

#include "cuda/kernels/linear/accumulate.cuh"
#include "cuda/kernels/linear/accumulate_bytes.cuh"
#include "cuda/kernels/linear/feed_weights.cuh"
#include "cuda/kernels/linear/feed_x.cuh"
#include "cuda/kernels/linear/reduce.cuh"
#include "cuda/kernels/linear/write_pairs.cuh"

// y = x · Wᵀ on tensor cores. The weights are the A operand, decoded in registers, and rows of x
// are the narrow N dimension. Math warps come first in the thread block, then the producer warps.
namespace bitkiln::cuda {

constexpr int kStartBarrier = 0;

// A producer warp that made its own mbarriers arrives here, but need not wait.
BITKILN_INLINE void join_start(bool waits) {
  __syncwarp();
  if constexpr (kShape.cluster_blocks() > 1) arrive_cluster();
  if (waits) {
    sync_threads(kStartBarrier, kShape.threads());
  } else {
    arrive_threads(kStartBarrier, kShape.threads());
  }
}

// The next kernel starts only once the routes exist, so it may take them for settled.
BITKILN_INLINE void await_routes(const MultiplyArguments& call) {
  if constexpr (kHopper && kShape.has_experts()) {
    if (!call.routed.settled) await_previous_kernel();
    if (call.overlaps) let_next_kernel_start();
  }
}

// With NVRTC 12, the gather of 96 rows spills unless each of the two math warpgroups leaves the
// producers this many more registers.
constexpr int kRegistersForGather = __CUDACC_VER_MAJOR__ == 12 && kShape.gathers_rows() &&
                                            kShape.rows == 96 && kShape.math_warps() == 8
                                        ? 8
                                        : 0;

BITKILN_INLINE void run_producer_warp(const MultiplyArguments& call, int index) {
  const int thread = index % kShape.ring_warps() * kLanes + lane_index();
  const auto leads = [&] {
    if constexpr (kHopper) return elect_one_lane();
    return thread == 0;
  };
  const u32 base = uniform(shared_base());
  const int role = index / kShape.ring_warps();  // role 0 copies weights, and the others copy x
  if (role == 0 && leads()) {
    if constexpr (kHopper && kDense) prefetch_map(call.dense_map);
    WeightRing::init(kHopper ? 1 : kRingThreads);
  }
  if (role == 1 && leads()) {
    if constexpr (kShape.x_by_tensor_map()) {
      if (kShape.routed || call.rows >= kShape.rows) prefetch_map(call.x_map);
      if (!kShape.routed && u32(call.rows) % kShape.rows != 0) prefetch_map(call.last_x_map);
    }
    XRing::init(kShape.x_by_tensor_map() ? 1 : kShape.x_producers() * kRingThreads);
  }
  join_start(!kHopper || (kShape.x_producers() > 1 && role > 1));
  if constexpr (kShape.borrowed_registers() > 0)
    lend_registers<kShape.producer_registers() + 2 * kRegistersForGather>();
  await_routes(call);
  if constexpr (kHopper && kTablesApart) await_previous_kernel();
  if (role == 0) feed_weights(call, base, thread);
  const bool feeds_x = kShape.x_producers() > 1 ? role > 0 : role == 1;
  if (feeds_x && (!kShape.x_by_tensor_map() || leads()))
    feed_x(call, base, kShape.x_producers() > 1 ? (role - 1) * kRingThreads + thread : thread);
}

// DRAM can start on the first blocks while the barriers are still being made.
BITKILN_INLINE void give_head_start(const MultiplyArguments& call, int warp) {
  if (warp >= call.head_start || !elect_one_lane()) return;
  constexpr int kBytes = kFormats[0].pitch();
  const Tile tile = tile_at(call, 0, blockIdx.x / kShape.cluster);
  if (kShape.multicast != Multicast::kNone && tile.strips <= 0) return;
  const int begin = call.segment_blocks[0] * cluster_rank() / kShape.cluster;
  BITKILN_ROLLED
  for (int block = warp; block < call.head_start; block += kShape.math_warps()) {
    prefetch_bulk(call.records + (i64{begin + block} * call.strips + tile.first_strip) * kBytes,
                  tile.strips * kBytes, cache_policy(true));
  }
}

// Adds the blocks of `share` that belong to this warp's K slice to its sums, starting at `block`.
// On return, `block` is the warp's first block of the next share, which starts a new stage.
template <Scaling kScaling, int kRows, int kIndex>
BITKILN_INLINE void accumulate(Accumulator& warp, const Tile& tile, const Share<kIndex>& share,
                               int& block) {
  constexpr bool kWarpgroups = kShape.engine == Engine::kWarpgroups;
  const int first_warp = kWarpgroups ? warp.position.warp / 4 * 4 : warp.position.warp;
  if (first_warp * kWarpStrips < tile.strips) {
    if constexpr (kShape.row_parts() > 1) {
      accumulate_bytes_in_parts(warp, share, block);
    } else if constexpr (kShape.byte_operands) {
      accumulate_bytes(warp, share, block);
    } else if constexpr (kWarpgroups) {
      accumulate_by_warpgroup<kScaling, kRows>(warp, share, block);
    } else {
      accumulate_by_warp<kScaling>(warp, share, block);
    }
  }
  BITKILN_ROLLED
  for (; block - warp.block_in_stage() < share.blocks; block += kShape.k_slices) warp.pass();
  block =
      kStageStride == 1 ? warp.position.slice : block - aligned(share.blocks, kShape.stage_blocks);
}

// The tile has at most kRows rows.
template <int kRows>
BITKILN_INLINE void run_tile(const MultiplyArguments& call, const Tile& tile, Accumulator& warp) {
  constexpr bool kMayRefuse =
      kShape.scaling == Scaling::kFolded && FirstDecoder::kNative == Real::kF16;
  for_each_channel(call, tile, warp.position, [&](int strip, int row, int channel) {
    const float* normalizer = tile.own(call, call.normalizers) + channel;
    if constexpr (FirstDecoder::kNormalizes || kMayRefuse)
      warp.normalizers[strip][row] = kTablesApart ? *normalizer : __ldg(normalizer);
  });
  if constexpr (kFormats[0].scales == ScaleKind::kSquared) {
    for_each_share(call, tile, [&]<int kIndex>(const Share<kIndex>& share) {
      const int units = share.blocks * Share<kIndex>::kFormat.units();
      for (int i = 8 * threadIdx.x; i < units; i += 8 * kMathThreads)
        prefetch_line(share.unit_factors + i);
    });
  }
  // NVRTC 12.6 rejects a conditional of an enumerator and a const member, so the member is copied.
  constexpr Scaling kOtherwise = kMayRefuse ? Scaling::kWeights : Scaling{kShape.scaling};
  const bool refuses = kMayRefuse && __any_sync(kAllLanes, warp.normalizers[0][0] < 0);
  const float gain =
      refuses ? DecoderOf<kFormats[0], kOtherwise>::kNormalizerGain : FirstDecoder::kNormalizerGain;
  BITKILN_UNROLL
  for (int i = 0; i < 2 * kWarpStrips; ++i) {
    float& normalizer = warp.normalizers[i / 2][i % 2];
    normalizer = FirstDecoder::kNormalizes ? normalizer * gain : 1;
  }
  if constexpr (kShape.byte_operands) prefetch_row_factors(call, tile);
  const auto multiply = [&] {
    if constexpr (kEpilogue.scales_rows)
      compute_row_factors(call, tile,
                          warp.position.slice * kShape.slice_warps + warp.position.warp);
    BITKILN_UNROLL
    for (int i = 0; i < 4 * kFragments; ++i) warp.sums[i % kWarpStrips][i / kWarpStrips] = 0;
    int block = warp.position.slice;
    for_each_share(call, tile, [&](const auto& share) {
      refuses ? accumulate<kOtherwise, kRows>(warp, tile, share, block)
              : accumulate<kShape.scaling, kRows>(warp, tile, share, block);
    });
    if constexpr (kShape.byte_operands) apply_row_factors(call, tile, warp);
  };
  // If registers allow, load the epilogue's operands before the main loop.
  if constexpr (kShape.preloads_epilogue()) {
    const Reducer reducer(warp.position);
    const FragmentWriter writer(call, tile, warp);
    multiply();
    reducer.finish(call, warp, writer);
  } else {
    prefetch_for_writer(call, tile, warp.position);
    multiply();
    if constexpr (kShape.stages_outputs) {
      write_through_shared(call, tile, warp);
    } else if constexpr (kShape.writes_strip_pairs()) {
      write_strip_pairs<kRows>(call, tile, warp);
    } else if constexpr (kRows < kShape.rows) {
      const FragmentWriter writer(call, tile, warp);
      BITKILN_UNROLL
      for (int i = 0; i < kFragments; ++i) {
        const float* sums = warp.sums[i / kRowGroups] + i % kRowGroups * 4;
        if (8 * (i % kRowGroups) < kRows)
          writer.write(call, i, 0, {sums[0], sums[1], sums[2], sums[3]});
      }
    } else {
      Reducer(warp.position).finish(call, warp, FragmentWriter(call, tile, warp));
    }
  }
}

// Each kind of tile has a loop of its own: within one, ptxas would serialise the wgmma
// instructions.
template <int kKind = 0>
BITKILN_INLINE void run_routed_tiles(const MultiplyArguments& call, Accumulator& warp, u32 first) {
  constexpr TileHeights kHeights = kShape.heights();
  constexpr int kRows = kHeights.rows[kKind];
  const u32 next = for_routed_tiles(call, first, call.routed.counts->tile_ends[kKind],
                                    [&](const Tile& tile) { run_tile<kRows>(call, tile, warp); });
  if constexpr (kHeights.below(kKind) > 0) run_routed_tiles<kKind + 1>(call, warp, next);
}

BITKILN_INLINE void run_math_warp(const MultiplyArguments& call, int index) {
  if constexpr (kHopper && !kShape.has_experts() && !kDense) give_head_start(call, index);
  if constexpr (kShape.cluster > 1) {
    if (index == 0 && elect_one_lane()) init_cluster_barrier();
  }
  if constexpr (kShape.table_in_shared) fill_shared_table<kFormats[0]>();
  join_start(true);
  if constexpr (kShape.cluster > 1) {
    if (index == 0 && elect_one_lane()) expect_sums();
  }
  if constexpr (kShape.borrowed_registers() > 0)
    borrow_registers<kShape.borrowed_registers() - kRegistersForGather>();
  Accumulator warp;
  warp.position = {kShape.k_slices > 1 ? index / kShape.slice_warps : 0,
                   index % kShape.slice_warps};
  warp.weights.base = warp.x.base = uniform(shared_base());
  warp.weights.stage = warp.x.stage = warp.position.slice / kShape.stage_blocks;
  await_routes(call);
  // The previous kernel may have made the bias or the normalizers.
  if constexpr (kHopper) {
    if (kTablesApart || call.bias != nullptr) await_previous_kernel();
  }
  if constexpr (kShape.routed) {
    run_routed_tiles(call, warp, blockIdx.x);
  } else {
    for_each_tile(call, [&](const Tile& tile) { run_tile<kShape.rows>(call, tile, warp); });
  }
  if constexpr (kShape.routed || kShape.reads_ids) fill_unrouted(call, index);
  if constexpr (kShape.stages_outputs) await_box_stores();
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), 1)
    bitkiln_multiply(const __grid_constant__ MultiplyArguments call) {
  if constexpr (kHopper && !kShape.has_experts()) {
    if (call.overlaps) let_next_kernel_start();
  }
  const int warp = warp_index();
  if (warp >= kShape.math_warps()) {
    run_producer_warp(call, warp - kShape.math_warps());
  } else {
    run_math_warp(call, warp);
  }
}

}  // namespace bitkiln::cuda
