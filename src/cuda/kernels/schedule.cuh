#pragma once

#include "cuda/kernels/ptx.cuh"

// Which tiles and blocks a thread block takes. The generated source defines kShape, kFormats,
// kOperand and kOutput before it includes the kernel.
namespace bitkiln::cuda {

constexpr int kSegments = sizeof(kFormats) / sizeof(kFormats[0]);

struct Tile {
  int first_row;
  int first_strip;
  int strips;
};

BITKILN_INLINE int cluster_rank() { return blockIdx.x % kShape.cluster; }

BITKILN_INLINE Tile tile_at(const MultiplyArguments& call, int row_tile, int channel_tile) {
  const Tiling& tiling = call.tiling;
  const int first =
      channel_tile * tiling.strips + min(channel_tile, tiling.longer_tiles) * tiling.longer_by;
  const int strips = tiling.strips + (channel_tile < tiling.longer_tiles ? tiling.longer_by : 0);
  return {row_tile * kShape.rows, first, min(strips, call.strips - first)};
}

template <class Body>
BITKILN_INLINE void for_each_tile(const MultiplyArguments& call, Body body) {
  if constexpr (kShape.persistent()) {
    const u32 across = call.tiling.channel_tiles;
    const u32 down = call.tiling.row_tiles;
    const u32 band = call.tiling.band;
    BITKILN_ROLLED
    for (u32 index = blockIdx.x; index < across * down; index += gridDim.x) {
      const u32 top = index / (band * across) * band;
      const u32 height = min(band, down - top);
      const u32 within = index - top * across;
      body(tile_at(call, top + within % height, within / height));
    }
  } else {
    body(tile_at(call, blockIdx.y, blockIdx.x / kShape.cluster));
  }
}

// This thread block's share of one segment.
template <int kIndex>
struct Share {
  static constexpr RecordFormat kFormat = kFormats[kIndex];

  int first_block;  // counted over all segments, as x is
  int blocks;
  const char* records;        // strip 0 of the first block
  const float* unit_factors;  // of the first block
};

template <int kIndex = 0, class Body>
BITKILN_INLINE void for_each_share(const MultiplyArguments& call, Body body, int blocks_before = 0,
                                   i64 bytes_before = 0, int units_before = 0) {
  if constexpr (kIndex < kSegments) {
    constexpr int kBytes = kFormats[kIndex].bytes();
    constexpr int kUnits = kFormats[kIndex].units();
    const u32 blocks = call.segment_blocks[kIndex];
    const int begin = blocks * cluster_rank() / kShape.cluster;
    const int end = blocks * (cluster_rank() + 1) / kShape.cluster;
    const i64 block_bytes = i64{call.strips} * kBytes;
    body(Share<kIndex>{blocks_before + begin, end - begin,
                       call.records + bytes_before + begin * block_bytes,
                       call.unit_factors + units_before + begin * kUnits});
    for_each_share<kIndex + 1>(call, body, blocks_before + blocks,
                               bytes_before + blocks * block_bytes, units_before + blocks * kUnits);
  }
}

// A math warp's place in its thread block.
struct Seat {
  int team;
  int warp;  // within the team

  BITKILN_INLINE int first_strip() const { return warp * kShape.warp_strips; }
};

}  // namespace bitkiln::cuda
