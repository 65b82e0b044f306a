#pragma once

#include "cuda/kernels/schedule.cuh"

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

// Teams that share no stage take every kStageStride-th one.
constexpr int kStageStride = kShape.teams / kShape.stage_blocks;
static_assert(kShape.weight_stages % kStageStride == 0 && kShape.x_stages % kStageStride == 0,
              "a team that skipped a stage's phase would mistake the next one for it");
static_assert(kSegments == 1 || kStageStride == 1, "each segment starts at the first team");

BITKILN_INLINE u32 shared_base() {
  extern __shared__ __align__(1024) char shared_memory[];
  return __cvta_generic_to_shared(shared_memory);
}

// One thread's position in a ring. compute-sanitizer's racecheck does not follow __syncwarp on to
// one lane's arrival, so where threads fill the ring, every lane releases a stage.
template <int kStages, int kStageBytes, int kOffset, int kBarriers, bool kFilledByThreads>
struct Ring {
  u32 base;  // of shared memory
  u32 stage = 0;
  u32 lap = 0;

  // By one thread: a barrier per lane takes 30 ns each.
  static BITKILN_INLINE void init(int filling_threads) {
    BITKILN_UNROLL
    for (u32 i = 0; i < kStages; ++i) {
      init_barrier(Ring{shared_base(), i}.filled(), filling_threads);
      init_barrier(Ring{shared_base(), i}.emptied(),
                   kShape.stage_blocks * kShape.team_warps * (kFilledByThreads ? kLanes : 1));
    }
    if constexpr (kHopper) publish_barriers();
  }

  BITKILN_INLINE u32 start() const { return base + kOffset; }
  BITKILN_INLINE u32 offset() const { return stage * kStageBytes; }
  BITKILN_INLINE u32 filled() const { return base + kBarriers + 16 * stage; }
  BITKILN_INLINE u32 emptied() const { return filled() + 8; }

  BITKILN_INLINE void await_filled() const { await_phase<kHopper>(filled(), lap & 1); }
  // On the first lap this passes at once.
  BITKILN_INLINE void await_emptied() const { await_phase<kHopper>(emptied(), ~lap & 1); }
  // A branch round this call would make ptxas serialise the wgmma instructions near it.
  BITKILN_INLINE void release(bool held = true) const {
    __syncwarp();
    if (held && (kFilledByThreads || lane_index() == 0)) arrive(emptied());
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
                        kShared.barriers, !kHopper>;
using XRing = Ring<kShape.x_stages, kShared.x_stage_bytes, 0,
                   kShared.barriers + 16 * kShape.weight_stages, !kShape.x_by_tensor_map()>;

BITKILN_INLINE u32 inbox_barrier() { return shared_base() + kShared.bytes - 8; }

constexpr int kBlockLines = kShape.block_lines();

// A stage of x is each row's first line, then each row's second, and so on. The 16-byte pieces of a
// line are swizzled as the copy engine does it, so that eight rows fall in different banks.
BITKILN_INLINE u32 x_offset(u32 line_in_row, u32 row, u32 piece) {
  const u32 line = line_in_row * kShape.rows + row;
  return line * kLineBytes + (piece ^ line % 8) * 16;
}

// In a stage, tails that lie apart follow the codes of all a block's strips.
constexpr int kTailBytes = kTablesApart ? kFormats[0].tail_bytes() : 0;
constexpr int kTailsOffset = kShared.weight_block_bytes - kShape.strips() * kTailBytes;

// `bytes` of each block, `pitch` apart.
struct WeightSource {
  const char* start;
  i64 pitch;
  u32 bytes;
};

template <int kMostBytes>
BITKILN_INLINE void copy_weight_block(const WeightRing& ring, u32 destination,
                                      const WeightSource& source, u64 policy, int thread) {
  if constexpr (kHopper) {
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

BITKILN_INLINE void feed_weights(const MultiplyArguments& call, u32 base, int thread) {
  WeightRing ring{base};
  WeightRing oldest{base};
  int issued = 0;
  u64 policy = 0;
  if constexpr (kHopper) policy = cache_policy(call.tiling.row_tiles == 1);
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
        // A flood of requests would only delay the first stage, and x behind it.
        if (issued++ >= call.window) {
          oldest.await_filled();
          oldest.advance();
        }
        ring.await_emptied();
        copy_weight_stage(ring, records, tails, min(left, kShape.stage_blocks), policy, thread);
        records.start += kShape.stage_blocks * records.pitch;
        tails.start += kShape.stage_blocks * tails.pitch;
        ring.advance();
      }
    });
  });
  if constexpr (!kHopper) await_copies();
}

// Eight threads copy one line.
constexpr int kBlockPieces = 8 * kBlockLines;
constexpr int kRowsAtOnce = kShape.rows == 1 ? 1 : kRingThreads / kBlockPieces;

// The rows of a tile that lie one after another in x. Whatever lies outside x becomes zeros.
struct ConsecutiveRows {
  const MultiplyArguments& call;
  const Tile& tile;

  BITKILN_INLINE void copy(u32 destination, u32 row, int byte, bool present) const {
    const int rows_left = present ? tile.rows - row : 0;
    const char* source = call.x + (tile.first_row + row) * call.x_pitch + byte;
    BITKILN_UNROLL
    for (int ahead = 0; ahead < kShape.rows; ahead += kRowsAtOnce) {
      // The swizzle flips bits of the piece by those of the row.
      copy_async((destination ^ ahead % 8 * 16) + ahead * kLineBytes, source, ahead < rows_left);
      source += kRowsAtOnce * call.x_pitch;
    }
  }
};

// One team's share of the rows of a tile's routes. Those past the tile's end stay stale, and reach
// only sums never stored.
struct RoutedRows {
  static constexpr int kShare = aligned(pieces(kShape.rows, kShape.x_teams()), 8);
  static constexpr int kKept = pieces(kShare, kLanes);

  const MultiplyArguments& call;
  int first;
  int rows;
  u32 x_rows[kKept];  // each lane keeps every 32nd

  BITKILN_INLINE RoutedRows(const MultiplyArguments& call, const Tile& tile, int team)
      : call(call),
        first(kShape.x_teams() > 1 ? team * kShare : 0),
        rows(min(tile.rows - first, kShare)) {
    const RoutedTiles& routed = call.routed;
    BITKILN_UNROLL
    for (int i = 0; i < kKept; ++i) {
      x_rows[i] = tile.first_row + min(first + i * kLanes + lane_index(), tile.rows - 1);
      if (routed.routes_per_row == 0) continue;
      x_rows[i] = u32(routed.first_route + routed.sorted[x_rows[i]].route) / routed.routes_per_row;
    }
  }

  BITKILN_INLINE void copy(u32 destination, u32 row, int byte, bool present) const {
    const char* first_row = call.x + byte;
    BITKILN_UNROLL
    for (int i = 0; i < kKept; ++i) {
      BITKILN_ROLLED
      for (int group = i * kLanes; group < min(rows, (i + 1) * kLanes); group += 8) {
        BITKILN_UNROLL
        for (int ahead = 0; ahead < 8; ahead += kRowsAtOnce) {
          const u32 x_row = __shfl_sync(kAllLanes, x_rows[i], group + ahead + row);
          copy_async((destination ^ ahead * 16) + (first + group + ahead) * kLineBytes,
                     first_row + u64{x_row} * u32(call.x_pitch), present);
        }
      }
    }
  }
};

template <class Rows>
BITKILN_INLINE void copy_x_stage(const Rows& rows, int first_block, u32 stage, u32 thread) {
  constexpr int kBlocksAtOnce = kRingThreads / kBlockPieces / kRowsAtOnce;
  const u32 piece = thread % kBlockPieces;
  const u32 row = thread / kBlockPieces % kRowsAtOnce;
  BITKILN_ROLLED
  for (u32 block = thread / kBlockPieces / kRowsAtOnce; block < kShape.stage_blocks;
       block += kBlocksAtOnce) {
    const int byte = ((first_block + block) * kBlockPieces + piece) * 16;
    rows.copy(stage + x_offset(kBlockLines * block + piece / 8, row, piece % 8), row, byte,
              byte < rows.call.x_lines * kLineBytes);
  }
}

// The copy engine takes several times longer to make up a missing row than to fetch one. So a short
// tile gets only its own, a line at a time. The rest stay stale, and reach only sums never stored.
BITKILN_INLINE void copy_x_boxes(const MultiplyArguments& call, const Tile& tile, int first_block,
                                 u32 stage, u32 barrier) {
  constexpr int kLines = kBlockLines * kShape.stage_blocks;
  const int first_line = kBlockLines * first_block;
  arrive_expecting(barrier, kLines * kLineBytes * tile.rows);
  if (tile.rows == kShape.rows)
    return copy_box(stage, call.x_map, tile.first_row, first_line, barrier);
  BITKILN_UNROLL
  for (int line = 0; line < kLines; ++line) {
    copy_box(stage + x_offset(line, 0, 0), call.last_x_map, tile.first_row, first_line + line,
             barrier);
  }
}

BITKILN_INLINE auto rows_of(const MultiplyArguments& call, const Tile& tile, int team) {
  if constexpr (kShape.routed) {
    return RoutedRows(call, tile, team);
  } else {
    return ConsecutiveRows{call, tile};
  }
}

BITKILN_INLINE void feed_x(const MultiplyArguments& call, u32 base, int team, int thread) {
  XRing ring{base};
  if constexpr (kHopper) await_previous_kernel();
  for_each_tile(call, [&](const Tile& tile) {
    const auto rows = rows_of(call, tile, team);
    for_each_share(call, tile, [&](const auto& share) {
      BITKILN_ROLLED
      for (int block = 0; block < share.blocks; block += kShape.stage_blocks) {
        ring.await_emptied();
        const u32 stage = ring.start() + ring.offset();
        if constexpr (kShape.x_by_tensor_map()) {
          copy_x_boxes(call, tile, share.first_block + block, stage, ring.filled());
        } else {
          copy_x_stage(rows, share.first_block + block, stage, thread);
          arrive_after_copies(ring.filled());
        }
        ring.advance();
      }
    });
  });
  if constexpr (!kShape.x_by_tensor_map()) await_copies();
}

}  // namespace bitkiln::cuda
