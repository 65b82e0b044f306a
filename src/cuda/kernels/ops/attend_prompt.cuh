#pragma once

#include "cuda/kernels/ops/prompt.cuh"

// A prompt's attention by mma.sync, for any GPU. The values of a block arrive while its keys are
// multiplied, and the next keys while its values are.
namespace bitkiln::cuda {

constexpr int kRowBytes = kHeads.padded_row_bytes();
constexpr int kSteps = pieces(kHeadDim, 16);

using Tile = QueryTile<16 * kSteps>;

BITKILN_INLINE void multiply_keys(Tile (&tiles)[kTiles], u32 queries, u32 keys) {
  const int lane = lane_index();
  queries += (threadIdx.x / kLanes * 16 + lane % 16) * kRowBytes + lane / 16 * 16;
  keys += (lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * 16;
  BITKILN_UNROLL
  for (int i = 0; i < kTiles * kBlockKeys / 2; ++i) tiles[i % kTiles].scores[i / kTiles] = 0;
  BITKILN_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    u32 operands[kTiles][4];
    BITKILN_UNROLL
    for (int tile = 0; tile < kTiles; ++tile)
      load_matrices(operands[tile], queries + tile * kTileQueries * kRowBytes + 32 * step);
    BITKILN_UNROLL
    for (int group = 0; group < kBlockKeys / 8; group += 2) {
      u32 rows[4];
      load_matrices(rows, keys + 8 * group * kRowBytes + 32 * step);
      BITKILN_UNROLL
      for (int i = 0; i < 2 * kTiles; ++i) {
        warp_mma<kType>(tiles[i / 2].scores + 4 * (group + i % 2), operands[i / 2],
                        rows + i % 2 * 2);
      }
    }
  }
}

BITKILN_INLINE void add_values(Tile (&tiles)[kTiles],
                               const u32 (&weights)[kTiles][kBlockKeys / 16][4], u32 values) {
  values += lane_index() % 16 * kRowBytes + lane_index() / 16 * 16;
  BITKILN_UNROLL
  for (int step = 0; step < kBlockKeys / 16; ++step) {
    BITKILN_UNROLL
    for (int run = 0; run < kSteps; ++run) {
      u32 columns[4];
      load_matrices_transposed(columns, values + 16 * step * kRowBytes + 32 * run);
      BITKILN_UNROLL
      for (int i = 0; i < 2 * kTiles; ++i) {
        warp_mma<kType>(tiles[i / 2].sums + 4 * (2 * run + i % 2), weights[i / 2][step],
                        columns + i % 2 * 2);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    bitkiln_attend_prompt(const __grid_constant__ AttentionArguments call) {
  extern __shared__ __align__(16) char shared_memory[];
  const u32 queries = __cvta_generic_to_shared(shared_memory);
  const u32 keys = queries + kHeads.block_queries() * kRowBytes;
  const u32 values = keys + kBlockKeys * kRowBytes;
  const auto rows_at = [](u32 start) {
    return [start](int row, int piece) { return start + row * kRowBytes + 16 * piece; };
  };
  const QueryRun run(call);
  const auto copy_block = [&](u32 destination, const Half* source, int block) {
    run.copy_block<2 * kSteps, 8 * kRowBytes>(call, rows_at(destination), source, block);
  };
  follow_previous_kernel(call.overlaps);
  run.copy_queries<2 * kSteps, 8 * kRowBytes>(call, rows_at(queries));
  copy_block(keys, call.key_cache, run.first_block());

  Tile tiles[kTiles];
  BITKILN_ROLLED
  for (int block = run.first_block(); block < run.end_key; block += kBlockKeys) {
    await_copies();
    __syncthreads();
    copy_block(values, call.value_cache, block);
    multiply_keys(tiles, queries, keys);
    await_copies();
    __syncthreads();
    u32 weights[kTiles][kBlockKeys / 16][4];
    if (block + kBlockKeys < run.end_key) copy_block(keys, call.key_cache, block + kBlockKeys);
    BITKILN_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      tiles[tile].cap(call);
      if (run.needs_mask(block)) tiles[tile].mask(call, run, tile, block);
      tiles[tile].update_softmax(call, weights[tile]);
    }
    add_values(tiles, weights, values);
  }
  await_copies();
  BITKILN_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) tiles[tile].store(call, run, tile);
}

}  // namespace bitkiln::cuda
