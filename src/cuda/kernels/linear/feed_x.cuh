#pragma once

#include "cuda/kernels/linear/rings.cuh"

// How producer warps fill the ring of x.
namespace bitkiln::cuda {

// Eight threads copy one line.
constexpr int kBlockPieces = 8 * kBlockLines;
constexpr int kRowsAtOnce = kShape.rows == 1 ? 1 : kRingThreads / kBlockPieces;

// The rows of a tile that lie one after another in x. Whatever lies outside x becomes zeros.
struct ConsecutiveRows {
  const MultiplyArguments& call;
  const Tile& tile;

  BITKILN_INLINE void copy(u32 destination, u32 row, int byte, bool present) const {
    const int rows_left = present ? tile.rows - row : 0;
    const char* source = call.x + (tile.first_x_row + row) * call.x_pitch + byte;
    BITKILN_UNROLL
    for (int ahead = 0; ahead < kShape.rows; ahead += kRowsAtOnce) {
      // The swizzle flips bits of the piece by those of the row.
      copy_async((destination ^ ahead % 8 * 16) + ahead * kLineBytes, source, ahead < rows_left);
      source += kRowsAtOnce * call.x_pitch;
    }
  }
};

// The rows of a tile's routes that one producer warp gathers. Rows past the tile's end are not
// copied: the stale data there affects only sums that are never stored.
struct RoutedRows {
  static constexpr int kShare = aligned(pieces(kShape.rows, kShape.x_producers()), 8);
  static constexpr int kKept = pieces(kShare, kLanes);

  const MultiplyArguments& call;
  int first;
  int rows;
  u32 x_rows[kKept];  // each lane keeps every 32nd

  BITKILN_INLINE RoutedRows(const MultiplyArguments& call, const Tile& tile, int producer)
      : call(call),
        first(kShape.x_producers() > 1 ? producer * kShare : 0),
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

// TMA takes several times longer to zero-fill an out-of-bounds row than to fetch one. So a short
// tile copies only the rows that it has, a line at a time, and leaves the others stale.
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

BITKILN_INLINE auto rows_of(const MultiplyArguments& call, const Tile& tile, int producer) {
  if constexpr (kShape.routed) {
    return RoutedRows(call, tile, producer);
  } else {
    return ConsecutiveRows{call, tile};
  }
}

BITKILN_INLINE void feed_x(const MultiplyArguments& call, u32 base, int producer, int thread) {
  XRing ring{base};
  if constexpr (kHopper) await_previous_kernel();
  for_each_tile<false>(call, [&](const Tile& tile) {
    const auto rows = rows_of(call, tile, producer);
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
