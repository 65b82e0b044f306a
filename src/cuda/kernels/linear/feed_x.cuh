#pragma once

#include "cuda/kernels/linear/rings.cuh"

// How producer warps fill the ring of x. Without TMA, eight threads copy one line.
namespace bitkiln::cuda {

// The rows of a tile that lie one after another in x. Whatever lies outside x becomes zeros.
class ConsecutiveRows {
 public:
  BITKILN_INLINE ConsecutiveRows(const MultiplyArguments& call, const Tile& tile, int thread)
      : call_(call), tile_(tile), thread_(thread) {}

  BITKILN_INLINE void copy_stage(int first_block, u32 stage) const {
    constexpr int kBlocksAtOnce = kRingThreads / kBlockPieces / kRowsAtOnce;
    const u32 piece = thread_ % kBlockPieces;
    const u32 row = thread_ / kBlockPieces % kRowsAtOnce;
    BITKILN_ROLLED
    for (u32 block = thread_ / kBlockPieces / kRowsAtOnce; block < kShape.stage_blocks;
         block += kBlocksAtOnce) {
      const int byte = ((first_block + block) * kBlockPieces + piece) * 16;
      const u32 destination = stage + x_offset(kBlockLines * block + piece / 8, row, piece % 8);
      const int rows_left = byte < call_.x_lines * kLineBytes ? tile_.rows - row : 0;
      const char* source = call_.x + (tile_.first_x_row + row) * call_.x_pitch + byte;
      BITKILN_UNROLL
      for (int ahead = 0; ahead < kShape.rows; ahead += kRowsAtOnce) {
        // The swizzle flips bits of the piece by those of the row.
        copy_async((destination ^ ahead % 8 * 16) + ahead * kLineBytes, source, ahead < rows_left);
        source += kRowsAtOnce * call_.x_pitch;
      }
    }
  }

 private:
  static constexpr int kBlockPieces = 8 * kBlockLines;
  static constexpr int kRowsAtOnce = kShape.rows == 1 ? 1 : kRingThreads / kBlockPieces;

  const MultiplyArguments& call_;
  const Tile& tile_;
  u32 thread_;
};

// The rows of a tile's routes. Each thread keeps the numbers of its own, since a shuffle for each
// copy would wait behind the math warps' use of shared memory. Rows past the tile's end are not
// copied: the stale data there affects only sums that are never stored.
class RoutedRows {
 public:
  BITKILN_INLINE RoutedRows(const MultiplyArguments& call, const Tile& tile, int thread)
      : call_(call), rows_left_(tile.rows - thread / 8), thread_(thread) {
    const RoutedTiles& routed = call.routed;
    // The eight threads of a row look up one each of every eight of their rows, and then share
    // them.
    u32 found[pieces(kPasses, 8)];
    BITKILN_UNROLL
    for (int i = 0; i < pieces(kPasses, 8); ++i) {
      found[i] =
          tile.first_row + min(thread / 8 + (8 * i + thread % 8) * kRowsAtOnce, tile.rows - 1);
      if (routed.routes_per_row == 0) continue;
      found[i] = u32(routed.first_route + routed.sorted[found[i]].route) / routed.routes_per_row;
    }
    BITKILN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      offsets_[pass] =
          __shfl_sync(kAllLanes, found[pass / 8] * u32(call.x_pitch / 16), pass % 8, 8);
  }

  BITKILN_INLINE void copy_stage(int block, u32 stage) const {
    static_assert(kShape.stage_blocks == 1 || !kShape.routed);
    const u32 destination = stage + x_offset(0, thread_ / 8, thread_ % 8);
    const char* first_row = call_.x + (block * kBlockLines * 8 + thread_ % 8) * 16;
    const int lines_left = call_.x_lines - block * kBlockLines;
    BITKILN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int ahead = pass * kRowsAtOnce;
      const char* source = offset_by_pieces(first_row, offsets_[pass]);
      BITKILN_UNROLL
      for (int line = 0; line < kBlockLines; ++line) {
        copy_async_if(ahead < rows_left_,
                      (destination ^ ahead % 8 * 16) + (line * kShape.rows + ahead) * kLineBytes,
                      source + line * kLineBytes, line < lines_left);
      }
    }
  }

 private:
  static constexpr int kRowsAtOnce = kShape.x_producers() * kRingThreads / 8;
  static constexpr int kPasses = pieces(kShape.rows, kRowsAtOnce);

  const MultiplyArguments& call_;
  int rows_left_;
  u32 thread_;
  u32 offsets_[kPasses];  // of the rows, in pieces of 16 bytes
};

// TMA takes several times longer to zero-fill an out-of-bounds row than to fetch one. So a short
// tile copies only the rows that it has, a line at a time, and leaves the others stale.
BITKILN_INLINE void copy_x_boxes(const MultiplyArguments& call, const Tile& tile, int first_block,
                                 u32 stage, u32 barrier) {
  constexpr int kLines = kBlockLines * kShape.stage_blocks;
  const int first_line = kBlockLines * first_block;
  // An expert's tile may have any height, so it takes the next expert's rows along.
  const int rows = kShape.routed ? kShape.rows : tile.rows;
  arrive_expecting(barrier, kLines * kLineBytes * rows);
  if constexpr (XRing::kMulticast) {
    static_assert(!XRing::kMulticast || kLines == 2);
    return multicast_box(stage + x_offset(multicast_rank(), 0, 0),
                         tile.rows == kShape.rows ? call.x_map : call.last_x_map, tile.first_row,
                         first_line + multicast_rank(), barrier);
  }
  if (rows == kShape.rows) return copy_box(stage, call.x_map, tile.first_row, first_line, barrier);
  BITKILN_UNROLL
  for (int line = 0; line < kLines; ++line) {
    copy_box(stage + x_offset(line, 0, 0), call.last_x_map, tile.first_row, first_line + line,
             barrier);
  }
}

BITKILN_INLINE auto rows_of(const MultiplyArguments& call, const Tile& tile, int thread) {
  if constexpr (kShape.gathers_rows()) {
    return RoutedRows(call, tile, thread);
  } else {
    return ConsecutiveRows(call, tile, thread);
  }
}

// `thread` is counted over all the producers of x.
BITKILN_INLINE void feed_x(const MultiplyArguments& call, u32 base, int thread) {
  XRing ring{base};
  ring.open();
  if constexpr (kHopper) await_previous_kernel();
  for_each_tile<false>(call, [&](const Tile& tile) {
    const auto rows = rows_of(call, tile, thread);
    for_each_share(call, tile, [&](const auto& share) {
      BITKILN_ROLLED
      for (int block = 0; block < share.blocks; block += kShape.stage_blocks) {
        ring.await_emptied();
        const u32 stage = ring.start() + ring.offset();
        if constexpr (kShape.x_by_tensor_map()) {
          copy_x_boxes(call, tile, share.first_block + block, stage, ring.filled());
        } else {
          rows.copy_stage(share.first_block + block, stage);
          arrive_after_copies(ring.filled());
        }
        ring.advance();
      }
    });
  });
  ring.close();
  if constexpr (!kShape.x_by_tensor_map()) await_copies();
}

}  // namespace bitkiln::cuda
