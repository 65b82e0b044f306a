#pragma once

#include "cuda/kernels/codes/dense.cuh"
#include "cuda/kernels/linear/rings.cuh"

// How producer warps fill the ring of weights.
namespace bitkiln::cuda {

// `bytes` of each block, `pitch` apart.
struct WeightSource {
  const char* start;
  i64 pitch;
  u32 bytes;
};

template <int kMostBytes>
BITKILN_INLINE void copy_weight_block(const WeightRing& ring, u32 destination,
                                      const WeightSource& source, u64 policy, int thread) {
  if constexpr (WeightRing::kMulticast) {
    const u32 half = source.bytes / 32 * 16;
    const u32 skipped = multicast_rank() * half;
    multicast_bulk(destination + skipped, source.start + skipped,
                   skipped == 0 ? half : source.bytes - half, ring.filled());
  } else if constexpr (kHopper) {
    copy_bulk(destination, source.start, source.bytes, ring.filled(), policy);
  } else {
    BITKILN_UNROLL
    for (int pass = 0; pass < kMostBytes; pass += 16 * kRingThreads) {
      const u32 at = pass + 16 * thread;
      if (at < source.bytes) copy_async(destination + at, source.start + at);
    }
  }
}

// The tile's records of up to kShape.stage_blocks blocks.
BITKILN_INLINE void copy_weight_stage(const WeightRing& ring, WeightSource records,
                                      WeightSource tails, int blocks, u64 policy, int thread) {
  const u32 stage = ring.start() + ring.offset();
  if constexpr (kShape.stage_blocks == 1) blocks = 1;
  if constexpr (kHopper) {
    if (!elect_one_lane()) return;
    arrive_expecting(ring.filled(), blocks * (records.bytes + tails.bytes));
  }
  BITKILN_UNROLL
  for (int block = 0; block < kShape.stage_blocks; ++block, records.start += records.pitch) {
    if (block > 0 && block >= blocks) break;
    const u32 destination = stage + block * kShared.weight_block_bytes;
    copy_weight_block<kTailsOffset>(ring, destination, records, policy, thread);
    if constexpr (kTailBytes > 0) {
      copy_weight_block<kShape.strips() * kTailBytes>(ring, destination + kTailsOffset, tails,
                                                      policy, thread);
      tails.start += tails.pitch;
    }
  }
  if constexpr (!kHopper) arrive_after_copies(ring.filled());
}

// The same for a dense matrix. Whatever lies outside it becomes zeros.
BITKILN_INLINE void copy_dense_stage(const MultiplyArguments& call, const WeightRing& ring,
                                     int first_strip, int strips, int first_block, int blocks,
                                     u64 policy, int thread) {
  constexpr int kBytes = kFormats[0].bytes();
  if constexpr (kHopper) {
    if (!elect_one_lane()) return;
    arrive_expecting(ring.filled(), blocks * strips * kBytes);
  }
  BITKILN_ROLLED
  for (int strip = 0; strip < strips; ++strip) {
    const int first_row = (first_strip + strip) * kStripChannels;
    BITKILN_UNROLL
    for (int block = 0; block < kShape.stage_blocks; ++block) {
      if (block > 0 && block >= blocks) break;
      const u32 record =
          ring.start() + ring.offset() + block * kShared.weight_block_bytes + strip * kBytes;
      const int first_line = 2 * (first_block + block);
      if constexpr (kHopper) {
        copy_box(record, call.dense_map, first_row, first_line, ring.filled(), policy);
      } else {
        const int line = thread / 8 % 2;
        BITKILN_UNROLL
        for (int row = thread / 16; row < kStripChannels; row += kRingThreads / 16) {
          const i64 index = i64{first_row + row} * call.dense_lines + first_line + line;
          copy_async(record + dense_offset(line, row, thread % 8),
                     call.records + index * kLineBytes + thread % 8 * 16,
                     first_row + row < call.channels && first_line + line < call.dense_lines);
        }
      }
    }
  }
  if constexpr (!kHopper) arrive_after_copies(ring.filled());
}

BITKILN_INLINE void feed_weights(const MultiplyArguments& call, u32 base, int thread) {
  WeightRing ring{base};
  WeightRing oldest{base};
  int issued = 0;
  u64 policy = 0;
  if constexpr (kHopper) policy = cache_policy(call.tiling.row_tiles == 1);
  ring.open();
  for_each_tile(call, [&](const Tile& tile) {
    const u32 first_strip = uniform(tile.first_strip);
    const u32 strips = uniform(tile.strips);
    // The math warps start each tile by reading these, and another expert's are in no cache.
    if (kShape.routed && thread < strips)
      prefetch_line(tile.own(call, call.normalizers) + (first_strip + thread) * kStripChannels);
    for_each_share(call, tile, [&]<int kIndex>(const Share<kIndex>& share) {
      constexpr int kBytes = Share<kIndex>::kFormat.pitch();
      WeightSource records{share.records + u64{first_strip} * kBytes, i64{call.strips} * kBytes,
                           strips * kBytes};
      WeightSource tails{
          call.tails + (i64{share.first_block} * call.strips + first_strip) * kTailBytes,
          i64{call.strips} * kTailBytes, strips * kTailBytes};
      BITKILN_ROLLED
      for (int left = share.blocks; left > 0; left -= kShape.stage_blocks) {
        // Limit the stages in flight: more requests would queue ahead of the first stage and of x.
        if (issued++ >= call.window) {
          oldest.await_filled();
          oldest.advance();
        }
        ring.await_emptied();
        const int blocks = min(left, kShape.stage_blocks);
        if constexpr (kDense) {
          copy_dense_stage(call, ring, first_strip, strips, share.first_block + share.blocks - left,
                           blocks, policy, thread);
        } else {
          copy_weight_stage(ring, records, tails, blocks, policy, thread);
        }
        records.start += kShape.stage_blocks * records.pitch;
        tails.start += kShape.stage_blocks * tails.pitch;
        ring.advance();
      }
    });
  });
  ring.close();
  if constexpr (!kHopper) await_copies();
}

}  // namespace bitkiln::cuda
