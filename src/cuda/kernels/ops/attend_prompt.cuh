#pragma once

#include "cuda/kernels/ops/head.cuh"

// Attention for many new tokens, once append.cuh has put them in the cache. A thread block takes a
// run of one head's queries through the keys, a block of keys at a time, with a running softmax.
// The values of a block arrive while its keys are multiplied, and the next keys while its values
// are.
namespace bitkiln::cuda {

constexpr int kThreads = HeadShape::kPromptWarps * kLanes;
constexpr int kBlockKeys = HeadShape::kBlockKeys;
constexpr int kRowBytes = kHeads.row_bytes();
constexpr int kSteps = pieces(kHeadDim, 16);
constexpr int kTiles = kHeads.warp_queries() / 16;

// Copies rows `pitch` entries apart. Those outside [begin, end) become zeros, as does the padding.
template <int kRows>
BITKILN_INLINE void copy_rows(u32 destination, const Half* source, int pitch, int begin, int end) {
  constexpr int kRowPieces = next_power_of_two(2 * kSteps);
  const int piece = threadIdx.x % kRowPieces;
  const int first_row = threadIdx.x / kRowPieces;
  if (piece >= 2 * kSteps) return;
  if (piece * kPieceEntries >= kHeadDim) end = 0;
  destination += first_row * kRowBytes + 16 * piece;
  source += i64{first_row} * pitch + piece * kPieceEntries;
  BITKILN_UNROLL
  for (int row = 0; row < kRows; row += kThreads / kRowPieces) {
    copy_async(destination + row * kRowBytes, source + i64{row} * pitch,
               first_row + row >= begin && first_row + row < end);
  }
}

// A warp's queries. Of each tile of 16, lane l has rows l / 4 and l / 4 + 8: its two *sides*.
struct WarpQueries {
  float scores[kTiles][kBlockKeys / 8][4];
  float sums[kTiles][2 * kSteps][4] = {};
  float maxima[kTiles][2];
  float masses[kTiles][2] = {};

  BITKILN_INLINE WarpQueries() {
    BITKILN_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) maxima[i / 2][i % 2] = kLowestMaximum;
  }

  // The addresses are the lane's rows for ldmatrix.
  BITKILN_INLINE void multiply_keys(u32 queries, u32 keys) {
    BITKILN_UNROLL
    for (int i = 0; i < kTiles * kBlockKeys / 2; ++i)
      scores[i % kTiles][i / kTiles / 4][i / kTiles % 4] = 0;
    BITKILN_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      u32 operands[kTiles][4];
      BITKILN_UNROLL
      for (int tile = 0; tile < kTiles; ++tile)
        load_matrices(operands[tile], queries + 16 * tile * kRowBytes + 32 * step);
      BITKILN_UNROLL
      for (int group = 0; group < kBlockKeys / 8; group += 2) {
        u32 rows[4];
        load_matrices(rows, keys + 8 * group * kRowBytes + 32 * step);
        BITKILN_UNROLL
        for (int i = 0; i < 2 * kTiles; ++i)
          warp_mma<kType>(scores[i / 2][group + i % 2], operands[i / 2], rows + i % 2 * 2);
      }
    }
  }

  // Calls body(score, query, key), with both counted from the lane's first.
  template <class Body>
  BITKILN_INLINE void for_each_score(Body body) {
    BITKILN_UNROLL
    for (int i = 0; i < kTiles * kBlockKeys / 2; ++i) {
      const int tile = i / (kBlockKeys / 2);
      const int group = i / 4 % (kBlockKeys / 8);
      body(scores[tile][group][i % 4], 16 * tile + i / 2 % 2 * 8, 8 * group + i % 2);
    }
  }

  // Turns the scores, which `factor` has yet to multiply, into weights.
  BITKILN_INLINE void update_softmax(float factor) {
    BITKILN_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int tile = i / 2;
      const int side = i % 2;
      float most = masked_score();
      BITKILN_UNROLL
      for (const auto& four : scores[tile])
        most = fmaxf(most, fmaxf(four[2 * side], four[2 * side + 1]));
      most = fmaxf(most, __shfl_xor_sync(kAllLanes, most, 1));
      most = fmaxf(most, __shfl_xor_sync(kAllLanes, most, 2));
      most = fmaxf(most * factor, maxima[tile][side]);
      const float shrink = power_of_two(maxima[tile][side] - most);
      maxima[tile][side] = most;
      masses[tile][side] *= shrink;
      BITKILN_UNROLL
      for (auto& four : sums[tile]) four[2 * side] *= shrink, four[2 * side + 1] *= shrink;
      BITKILN_UNROLL
      for (int j = 0; j < kBlockKeys / 4; ++j) {
        float& score = scores[tile][j / 2][2 * side + j % 2];
        score = power_of_two(score * factor - most);
        masses[tile][side] += score;
      }
    }
  }

  BITKILN_INLINE void add_values(u32 values) {
    BITKILN_UNROLL
    for (int step = 0; step < kBlockKeys / 16; ++step) {
      u32 weights[kTiles][4];
      BITKILN_UNROLL
      for (int i = 0; i < 4 * kTiles; ++i) {
        const float* two = scores[i / 4][2 * step + i / 2 % 2] + i % 2 * 2;
        weights[i / 4][i % 4] = pair_of<kType>(two[0], two[1]);
      }
      BITKILN_UNROLL
      for (int run = 0; run < kSteps; ++run) {
        u32 columns[4];
        load_matrices_transposed(columns, values + 16 * step * kRowBytes + 32 * run);
        BITKILN_UNROLL
        for (int i = 0; i < 2 * kTiles; ++i)
          warp_mma<kType>(sums[i / 2][2 * run + i % 2], weights[i / 2], columns + i % 2 * 2);
      }
    }
  }

  // `row` is the lane's first, and `rows` counts from it to the sequence's last.
  BITKILN_INLINE void store(const AttentionArguments& call, i64 row, int rows, int head) {
    const int heads = call.key_heads * kHeads.group;
    const int column = lane_index() % 4 * 2;
    const float sink = sink_of(call, head);
    BITKILN_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int tile = i / 2;
      const int side = i % 2;
      const float most = fmaxf(maxima[tile][side], sink);
      const float shrink = power_of_two(maxima[tile][side] - most);
      const float mass = warp_sum<4>(masses[tile][side]) * shrink + power_of_two(sink - most);
      const float factor = mass == 0 ? 0 : __fdividef(shrink, mass);
      if (8 * i >= rows) continue;
      Half* y = call.y + ((row + 8 * i) * heads + head) * kHeadDim + column;
      const Half* gates = call.queries.data + (row + 8 * i) * call.queries.stride +
                          (2 * head + 1) * kHeadDim + column;
      BITKILN_UNROLL
      for (int group = 0; group < kHeadDim / 8; ++group) {
        const float* two = sums[tile][group] + 2 * side;
        const u32 gate = kHeads.gated ? *reinterpret_cast<const u32*>(gates + 8 * group) : 0;
        *reinterpret_cast<u32*>(y + 8 * group) = gated_pair(two[0] * factor, two[1] * factor, gate);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    bitkiln_attend_prompt(const __grid_constant__ AttentionArguments call) {
  extern __shared__ __align__(16) char shared_memory[];
  const u32 queries = __cvta_generic_to_shared(shared_memory);
  const u32 keys = queries + kHeads.block_queries() * kRowBytes;
  const u32 values = keys + kBlockKeys * kRowBytes;

  const int heads = call.key_heads * kHeads.group;
  const int head = blockIdx.x % heads;
  const int sequence = blockIdx.x / heads;
  // The last queries see the most keys, so they start first.
  const int first_token = (gridDim.y - 1 - blockIdx.y) * kHeads.block_queries();
  const int tokens = min(kHeads.block_queries(), call.sequences.step_tokens - first_token);
  const i64 first_row = i64{sequence} * call.sequences.step_tokens + first_token;
  const int first_slot = uniform(max(call.sequences.lengths[sequence], 0)) + first_token;
  const int start = uniform(call.sequences.starts[sequence]);
  const int first_key = first_visible(call, start, first_slot);
  const int end_key = first_slot + tokens;
  const i64 cache = cache_offset(call, sequence, head / kHeads.group);
  const auto copy_block = [&](u32 destination, const Half* source, int block) {
    copy_rows<kBlockKeys>(destination, source + cache + i64{u32(block) % call.capacity} * kHeadDim,
                          kHeadDim, first_key - block, end_key - block);
  };
  follow_previous_kernel(call.overlaps);
  copy_rows<kHeads.block_queries()>(queries,
                                    call.rotated_queries + (first_row * heads + head) * kHeadDim,
                                    heads * kHeadDim, 0, tokens);
  int block = first_key / kBlockKeys * kBlockKeys;
  copy_block(keys, call.key_cache, block);

  const int lane = lane_index();
  const int warp_token = warp_index() * kHeads.warp_queries();
  const int warp_slot = first_slot + warp_token;
  // Every query of the warp sees the keys from this one up to the warp's first slot.
  const int first_common = first_visible(call, start, warp_slot + kHeads.warp_queries() - 1);
  WarpQueries warp;
  BITKILN_ROLLED
  for (; block < end_key; block += kBlockKeys) {
    await_copies();
    __syncthreads();
    copy_block(values, call.value_cache, block);
    warp.multiply_keys(queries + (warp_token + lane % 16) * kRowBytes + lane / 16 * 16,
                       keys + (lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * 16);
    await_copies();
    __syncthreads();
    if (block + kBlockKeys < end_key) copy_block(keys, call.key_cache, block + kBlockKeys);
    if constexpr (kHeads.caps_scores)
      warp.for_each_score([&](float& score, int, int) { score = score_of(call, score); });
    if (block < first_common || block + kBlockKeys > warp_slot + 1) {
      const int key = block + lane % 4 * 2;
      const int distance = warp_slot + lane / 4 - key;
      const u32 window = call.window > 0 ? call.window : 0x7FFFFFFF;
      warp.for_each_score([&](float& score, int later_query, int later_key) {
        if (u32(distance + later_query - later_key) >= window || key + later_key < start)
          score = masked_score();
      });
    }
    warp.update_softmax(kHeads.caps_scores ? 1 : call.scale * kLog2E);
    warp.add_values(values + lane % 16 * kRowBytes + lane / 16 * 16);
  }
  await_copies();
  warp.store(call, first_row + warp_token + lane / 4, tokens - warp_token - lane / 4, head);
}

}  // namespace bitkiln::cuda
