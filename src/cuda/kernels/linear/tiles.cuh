#pragma once

#include "cuda/kernels/ops/router.cuh"

// Which tiles and blocks a thread block takes. The generated source defines kShape, kFormats,
// kOperand, kOutput, kPairsGates and kEpilogue before it includes the kernel.
namespace bitkiln::cuda {

constexpr int kSegments = sizeof(kFormats) / sizeof(kFormats[0]);

// If the tables are stored apart from the codes, an earlier kernel wrote them.
constexpr bool kTablesApart = kFormats[0].tables_apart;
static_assert(!kTablesApart || (kSegments == 1 && !kShape.routed));

constexpr bool kDense = kFormats[0].dense();
static_assert(!kShape.has_unsorted_routes() || kShape.rows == 1);
static_assert(kShape.multicast == Multicast::kNone ||
              (kShape.persistent() && !kShape.routed && !kDense && !kTablesApart));

struct Tile {
  int first_row;
  int rows;
  int first_strip;
  int strips;
  int expert;
  int first_x_row;  // unless routes are sorted

  // This tile's expert's part of a packed weight.
  template <class T>
  BITKILN_INLINE const T* own(const MultiplyArguments& call, const T* of_first_expert) const {
    if constexpr (!kShape.has_experts()) return of_first_expert;
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(of_first_expert) +
                                      expert * call.routed.expert_stride);
  }
};

BITKILN_INLINE int cluster_rank() { return blockIdx.x % kShape.cluster; }
BITKILN_INLINE int multicast_rank() { return blockIdx.x % 2; }

template <int kExperts>
BITKILN_INLINE int picked_expert(const PickedExperts& picked, u32 route) {
  const u32 token = route / picked.top_k;
  ExpertRanking<kOutput, kExperts> ranking(picked.logits + token * kExperts);
  BITKILN_ROLLED
  for (u32 better = token * picked.top_k; better < route; ++better) ranking.next();
  return ranking.next().expert;
}

// If the routes are unsorted, the result has no expert yet.
BITKILN_INLINE Tile tile_at(const MultiplyArguments& call, int row_tile, int channel_tile) {
  const Tiling& tiling = call.tiling;
  const int first =
      channel_tile * tiling.strips + min(channel_tile, tiling.longer_tiles) * tiling.longer_by;
  const int strips = tiling.strips + (channel_tile < tiling.longer_tiles ? tiling.longer_by : 0);
  RowTile rows{0, row_tile * kShape.rows, min(kShape.rows, call.rows - row_tile * kShape.rows)};
  if constexpr (kShape.routed) rows = call.routed.tiles[row_tile];
  const int x_row =
      kShape.has_unsorted_routes() ? u32(row_tile) / call.routed.routes_per_row : rows.first_row;
  return {rows.first_row, rows.rows, first, min(strips, call.strips - first), rows.expert, x_row};
}

// This thread block's tiles from `index` on, in the first `row_tiles`. Returns the next index.
template <class Body>
BITKILN_INLINE u32 for_routed_tiles(const MultiplyArguments& call, u32 index, u32 row_tiles,
                                    Body body) {
  const u32 across = call.tiling.channel_tiles;
  BITKILN_ROLLED
  for (; index < across * row_tiles; index += gridDim.x)
    body(tile_at(call, index / across, index % across));
  return index;
}

template <bool kNeedsExpert = true, class Body>
BITKILN_INLINE void for_each_tile(const MultiplyArguments& call, Body body) {
  if constexpr (kShape.routed) {
    for_routed_tiles(call, blockIdx.x, call.routed.counts->tile_ends[kTileKinds - 1], body);
  } else if constexpr (kShape.persistent()) {
    // A pair of thread blocks takes two tiles at once. Both compute the last of an odd number.
    constexpr u32 kPairAcross = kShape.multicast == Multicast::kX ? 2 : 1;
    constexpr u32 kPairDown = kShape.multicast == Multicast::kWeights ? 2 : 1;
    constexpr u32 kBlocks = kPairAcross * kPairDown;
    const Tiling& tiling = call.tiling;
    const u32 across = (tiling.channel_tiles + kPairAcross - 1) / kPairAcross;
    const u32 down = (tiling.row_tiles + kPairDown - 1) / kPairDown;
    const u32 band = tiling.band / kPairDown;
    const auto own = [](u32 place, u32 pair, u32 tiles) {
      return pair == 1 ? place : min(2 * place + multicast_rank(), tiles - 1);
    };
    // The tensor cores stand still between two tiles, so the one division is made for a whole band.
    u32 within = blockIdx.x / kBlocks;
    BITKILN_ROLLED
    for (u32 top = 0; top < down; top += band) {
      const u32 height = min(band, down - top);
      const u32 reciprocal = (1U << 31) / height + 1;
      BITKILN_ROLLED
      for (; within < height * across; within += gridDim.x / kBlocks) {
        const u32 column = __umulhi(2 * within, reciprocal);
        body(tile_at(call, own(top + within - column * height, kPairDown, tiling.row_tiles),
                     own(column, kPairAcross, tiling.channel_tiles)));
      }
      within -= height * across;
    }
  } else {
    Tile tile = tile_at(call, blockIdx.y, blockIdx.x / kShape.cluster);
    if constexpr (kNeedsExpert && kShape.picks_among > 0)
      tile.expert =
          picked_expert<kShape.picks_among + (kShape.picks_among == 0)>(call.picked, blockIdx.y);
    if constexpr (kShape.reads_ids) tile.expert = call.listed.expert_of(blockIdx.y);
    if (!kShape.reads_ids || tile.expert >= 0) body(tile);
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
BITKILN_INLINE void for_each_share(const MultiplyArguments& call, const Tile& tile, Body body,
                                   int blocks_before = 0, i64 bytes_before = 0,
                                   int units_before = 0) {
  if constexpr (kIndex < kSegments) {
    constexpr int kBytes = kFormats[kIndex].pitch();
    constexpr int kUnits = kFormats[kIndex].units();
    const u32 blocks = call.segment_blocks[kIndex];
    const int begin = blocks * cluster_rank() / kShape.cluster;
    const int end = blocks * (cluster_rank() + 1) / kShape.cluster;
    // Otherwise the compiler clears the sums once more, for a main loop that never runs.
    if constexpr (kShape.persistent() && kSegments == 1) __builtin_assume(end > begin);
    const i64 block_bytes = i64{call.strips} * kBytes;
    body(Share<kIndex>{blocks_before + begin, end - begin,
                       tile.own(call, call.records) + bytes_before + begin * block_bytes,
                       tile.own(call, call.unit_factors) + units_before + begin * kUnits});
    for_each_share<kIndex + 1>(call, tile, body, blocks_before + blocks,
                               bytes_before + blocks * block_bytes, units_before + blocks * kUnits);
  }
}

// A math warp's place in its thread block.
struct WarpPosition {
  int slice;
  int warp;  // within the K slice

  BITKILN_INLINE int first_strip() const { return warp * kShape.warp_strips; }
};

}  // namespace bitkiln::cuda
