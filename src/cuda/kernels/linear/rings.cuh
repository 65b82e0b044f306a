#pragma once

#include "cuda/kernels/linear/tiles.cuh"

// Weights and x each reach the math warps through a ring of stages in shared memory. The rings are
// separate because weights come from DRAM and may be read before the previous kernel ends, while x
// comes from L2 and may not.
namespace bitkiln::cuda {

constexpr int largest_record() {
  int largest = 0;
  for (const RecordFormat& format : kFormats) {
    if (format.bytes() > largest) largest = format.bytes();
  }
  return largest;
}

constexpr SharedLayout kShared(kShape, largest_record());
constexpr bool kHopper = kShape.on_hopper();
constexpr int kRingThreads = kShape.ring_warps() * kLanes;

// If a stage holds fewer blocks than there are K slices, a slice takes every kStageStride-th stage.
constexpr int kStageStride = kShape.k_slices / kShape.stage_blocks;
static_assert(kShape.weight_stages % kStageStride == 0 && kShape.x_stages % kStageStride == 0,
              "a slice that skipped a stage's phase would mistake the next one for it");

BITKILN_INLINE u32 shared_base() {
  extern __shared__ __align__(1024) char shared_memory[];
  return __cvta_generic_to_shared(shared_memory);
}

// One thread's position in a ring. Every lane releases a stage: that costs no more than one lane
// doing so for its warp, which compute-sanitizer's racecheck could not follow.
//
// A multicast stage is filled by both thread blocks of a pair, so both must have released it.
template <int kStages, int kStageBytes, int kOffset, int kBarriers, bool kIsMulticast>
struct Ring {
  static constexpr bool kMulticast = kIsMulticast;

  u32 base;  // of shared memory
  u32 stage = 0;
  u32 lap = 0;

  // One thread makes them all, since an mbarrier.init in each lane costs 30 ns a lane.
  static BITKILN_INLINE void init(int filling_threads) {
    BITKILN_UNROLL
    for (u32 i = 0; i < kStages; ++i) {
      init_barrier(Ring{shared_base(), i}.filled(), filling_threads);
      init_barrier(Ring{shared_base(), i}.emptied(),
                   kShape.stage_blocks * kShape.slice_warps * (kLanes + (kMulticast ? 1 : 0)));
    }
    if constexpr (kHopper) publish_barriers();
  }

  BITKILN_INLINE u32 start() const { return base + kOffset; }
  BITKILN_INLINE u32 offset() const { return stage * kStageBytes; }
  BITKILN_INLINE u32 filled() const { return base + kBarriers + 16 * stage; }
  BITKILN_INLINE u32 emptied() const { return filled() + 8; }

  BITKILN_INLINE void await_filled() const { await_phase<kHopper>(filled(), lap & 1); }
  // In the first pass round the ring this returns at once.
  BITKILN_INLINE void await_emptied() const { await_phase<kHopper>(emptied(), ~lap & 1); }
  // A branch round this call would make ptxas serialise the wgmma instructions near it.
  BITKILN_INLINE void release(bool held = true) const {
    __syncwarp();
    if (held) arrive(emptied());
    if constexpr (kMulticast) {
      arrive_in_cluster_if(held && lane_index() == 0,
                           address_in_rank(emptied(), 1 - multicast_rank()));
    }
  }

  // A producer's first and last act. The other thread block's barriers must exist while they are
  // used.
  BITKILN_INLINE void open() const {
    if constexpr (kMulticast) await_cluster();
  }
  BITKILN_INLINE void close() {
    BITKILN_ROLLED
    for (int i = 0; kMulticast && i < kStages; ++i, advance()) await_emptied();
  }

  BITKILN_INLINE void advance(int stages = 1) {
    stage += stages;
    if (stage >= kStages) {
      stage -= kStages;
      ++lap;
    }
  }
};

using WeightRing = Ring<kShape.weight_stages, kShared.weight_stage_bytes, kShared.weights,
                        kShared.barriers, kShape.multicast == Multicast::kWeights>;
using XRing = Ring<kShape.x_stages, kShared.x_stage_bytes, 0,
                   kShared.barriers + 16 * kShape.weight_stages, kShape.multicast == Multicast::kX>;

BITKILN_INLINE u32 cluster_barrier() { return shared_base() + kShared.bytes - 8; }

constexpr int kBlockLines = kShape.block_lines();

// A stage of x is each row's first line, then each row's second, and so on. The 16-byte pieces of a
// line are swizzled as TMA does it, so that eight rows fall in different banks.
BITKILN_INLINE u32 x_offset(u32 line_in_row, u32 row, u32 piece) {
  const u32 line = line_in_row * kShape.rows + row;
  return line * kLineBytes + (piece ^ line % 8) * 16;
}

// In a stage, tails that lie apart follow the codes of all a block's strips.
constexpr int kTailBytes = kTablesApart ? kFormats[0].tail_bytes() : 0;
constexpr int kTailsOffset = kShared.weight_block_bytes - kShape.strips() * kTailBytes;

}  // namespace bitkiln::cuda
