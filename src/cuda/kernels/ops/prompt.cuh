#pragma once

#include "cuda/kernels/ops/head.cuh"

// Attention for many new tokens, once append.cuh has put them in the cache. A thread block takes a
// run of one head's queries through the keys, a block of keys at a time, with a running softmax.
// This is what the kernel for mma.sync and the one for wgmma share.
namespace bitkiln::cuda {

constexpr int kThreads = HeadShape::kPromptWarps * kLanes;
constexpr int kBlockKeys = HeadShape::kBlockKeys;
constexpr int kTileQueries = HeadShape::kTileQueries;
constexpr int kTiles = kHeads.query_tiles();

// Copies rows of `pitch` entries to place_of(row, piece), padded with zeros to kRowPieces pieces.
// Rows outside [begin, end) become zeros. Rows 8 apart must lie `kEightRowBytes` apart.
template <int kRows, int kRowPieces, int kEightRowBytes, class Place>
BITKILN_INLINE void copy_rows(Place place_of, const Half* source, int pitch, int begin, int end) {
  // Sixteen threads take each of eight rows.
  constexpr int kAcross = kThreads / 8;
  const int first_piece = threadIdx.x % kAcross;
  const int first_row = threadIdx.x / kAcross;
  source += i64{first_row} * pitch + first_piece * kPieceEntries;
  BITKILN_UNROLL
  for (int more = 0; more < kRowPieces; more += kAcross) {
    const int piece = first_piece + more;
    if (piece >= kRowPieces) break;
    const u32 destination = place_of(first_row, piece);
    const u32 rows = piece * kPieceEntries < kHeadDim ? max(end - begin, 0) : 0;
    BITKILN_UNROLL
    for (int row = 0; row < kRows; row += 8) {
      copy_async(destination + row / 8 * kEightRowBytes,
                 source + i64{row} * pitch + more * kPieceEntries,
                 u32(first_row + row - begin) < rows);
    }
  }
}

// A thread block's queries, and the keys that they see.
struct QueryRun {
  int head;
  int tokens;
  i64 first_row;
  int first_slot;
  int start;  // of the sequence, after its padding
  int first_key;
  int end_key;
  int first_common_key;  // every query sees those from here up to first_slot
  i64 cache;

  BITKILN_INLINE explicit QueryRun(const AttentionArguments& call) {
    const int heads = call.key_heads * kHeads.group;
    const int sequence = blockIdx.x / heads;
    // The last queries see the most keys, so they start first.
    const int first_token = (gridDim.y - 1 - blockIdx.y) * kHeads.block_queries();
    head = blockIdx.x % heads;
    tokens = min(kHeads.block_queries(), call.sequences.step_tokens - first_token);
    first_row = i64{sequence} * call.sequences.step_tokens + first_token;
    first_slot = uniform(max(call.sequences.lengths[sequence], 0)) + first_token;
    start = uniform(call.sequences.starts[sequence]);
    first_key = first_visible(call, start, first_slot);
    end_key = first_slot + tokens;
    first_common_key = first_visible(call, start, end_key - 1);
    cache = cache_offset(call, sequence, head / kHeads.group);
  }

  BITKILN_INLINE int first_block() const { return first_key / kBlockKeys * kBlockKeys; }

  BITKILN_INLINE bool needs_mask(int block) const {
    return block < first_common_key || block + kBlockKeys > first_slot + 1;
  }

  template <int kRowPieces, int kEightRowBytes, class Place>
  BITKILN_INLINE void copy_queries(const AttentionArguments& call, Place place_of) const {
    const int heads = call.key_heads * kHeads.group;
    copy_rows<kHeads.block_queries(), kRowPieces, kEightRowBytes>(
        place_of, call.rotated_queries + (first_row * heads + head) * kHeadDim, heads * kHeadDim, 0,
        tokens);
  }

  template <int kRowPieces, int kEightRowBytes, class Place>
  BITKILN_INLINE void copy_block(const AttentionArguments& call, Place place_of, const Half* source,
                                 int block) const {
    copy_rows<kBlockKeys, kRowPieces, kEightRowBytes>(
        place_of, source + cache + i64{u32(block) % call.capacity} * kHeadDim, kHeadDim,
        first_key - block, end_key - block);
  }
};

// A warp's 16 queries of a tile, in the tensor cores' order: entry 4·g + i of `scores` or `sums` is
// in column 8·g + 2·(lane % 4) + i % 2, of the query lane / 4 + 8·(i / 2), the lane's *side* i / 2.
template <int kPaddedDim>
struct QueryTile {
  float scores[kBlockKeys / 2];
  float sums[kPaddedDim / 2] = {};
  float maxima[2] = {kLowestMaximum, kLowestMaximum};
  float masses[2] = {};

  static BITKILN_INLINE int first_query(int tile) {
    return tile * kTileQueries + threadIdx.x / kLanes * 16 + lane_index() / 4;
  }

  BITKILN_INLINE void cap(const AttentionArguments& call) {
    BITKILN_UNROLL
    for (float& score : scores) score = kHeads.caps_scores ? score_of(call, score) : score;
  }

  BITKILN_INLINE void mask(const AttentionArguments& call, const QueryRun& run, int tile,
                           int block) {
    const int key = block + lane_index() % 4 * 2;
    const int distance = run.first_slot + first_query(tile) - key;
    const u32 window = call.window > 0 ? call.window : 0x7FFFFFFF;
    BITKILN_UNROLL
    for (int i = 0; i < kBlockKeys / 2; ++i) {
      const int later_key = i / 4 * 8 + i % 2;
      const bool is_hidden =
          u32(distance + i / 2 % 2 * 8 - later_key) >= window || key + later_key < run.start;
      scores[i] = is_hidden ? masked_score() : scores[i];
    }
  }

  // Turns the scores into the operands that weigh the values, 16 keys to each.
  BITKILN_INLINE void update_softmax(const AttentionArguments& call,
                                     u32 (&weights)[kBlockKeys / 16][4]) {
    const float factor = kHeads.caps_scores ? 1 : call.scale * kLog2E;
    BITKILN_UNROLL
    for (int side = 0; side < 2; ++side) {
      float most = masked_score();
      BITKILN_UNROLL
      for (int i = 2 * side; i < kBlockKeys / 2; i += 4)
        most = fmaxf(most, fmaxf(scores[i], scores[i + 1]));
      most = fmaxf(most, __shfl_xor_sync(kAllLanes, most, 1));
      most = fmaxf(most, __shfl_xor_sync(kAllLanes, most, 2));
      most = fmaxf(most * factor, maxima[side]);
      const float shrink = power_of_two(maxima[side] - most);
      maxima[side] = most;
      masses[side] *= shrink;
      BITKILN_UNROLL
      for (int i = 2 * side; i < kPaddedDim / 2; i += 4) sums[i] *= shrink, sums[i + 1] *= shrink;
      BITKILN_UNROLL
      for (int i = 2 * side; i < kBlockKeys / 2; i += 4) {
        const float first = power_of_two(scores[i] * factor - most);
        const float second = power_of_two(scores[i + 1] * factor - most);
        masses[side] += first + second;
        weights[i / 8][i / 2 % 4] = pair_of<kType>(first, second);
      }
    }
  }

  BITKILN_INLINE void store(const AttentionArguments& call, const QueryRun& run, int tile) const {
    const int heads = call.key_heads * kHeads.group;
    const int column = lane_index() % 4 * 2;
    const float sink = sink_of(call, run.head);
    BITKILN_UNROLL
    for (int side = 0; side < 2; ++side) {
      const float most = fmaxf(maxima[side], sink);
      const float shrink = power_of_two(maxima[side] - most);
      const float mass = warp_sum<4>(masses[side]) * shrink + power_of_two(sink - most);
      const float factor = mass == 0 ? 0 : __fdividef(shrink, mass);
      const int query = first_query(tile) + 8 * side;
      if (query >= run.tokens) continue;
      const i64 row = run.first_row + query;
      Half* y = call.y + (row * heads + run.head) * kHeadDim + column;
      const Half* gates =
          call.queries.data + row * call.queries.stride + (2 * run.head + 1) * kHeadDim + column;
      u32 gate_pairs[kHeadDim / 8] = {};
      BITKILN_UNROLL
      for (int group = 0; kHeads.gated && group < kHeadDim / 8; ++group)
        gate_pairs[group] = *reinterpret_cast<const u32*>(gates + 8 * group);
      BITKILN_UNROLL
      for (int group = 0; group < kHeadDim / 8; ++group) {
        const float* two = sums + 4 * group + 2 * side;
        *reinterpret_cast<u32*>(y + 8 * group) =
            gated_pair(two[0] * factor, two[1] * factor, gate_pairs[group]);
      }
    }
  }
};

}  // namespace bitkiln::cuda
