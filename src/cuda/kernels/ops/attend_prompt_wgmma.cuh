#pragma once

#include "cuda/kernels/ops/prompt.cuh"

// A prompt's attention on Hopper. The thread block is one warpgroup. While it works out one tile's
// softmax, the tensor cores multiply for the other tile, or for the SM's other thread block.
//
// In shared memory a matrix is each row's first line of 64 entries, then each row's second, and so
// on, with the pieces of a line swizzled for wgmma.
namespace bitkiln::cuda {

constexpr int kLines = kHeads.lines();
constexpr int kBlockBytes = kBlockKeys * kLines * kLineBytes;

using Tile = QueryTile<64 * kLines>;

#define BITKILN_EIGHT_SUMS(i)                                                                \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), \
      "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])

#define BITKILN_WGMMA_64(type, operands, ...)                                                  \
  asm volatile(                                                                                \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                              \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16,"           \
      " %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands \
      : BITKILN_EIGHT_SUMS(0), BITKILN_EIGHT_SUMS(8), BITKILN_EIGHT_SUMS(16),                  \
        BITKILN_EIGHT_SUMS(24)                                                                 \
      : __VA_ARGS__)

#define BITKILN_WGMMA(...)                 \
  if constexpr (kType == Real::kF16) {     \
    BITKILN_WGMMA_64("f16", __VA_ARGS__);  \
  } else {                                 \
    BITKILN_WGMMA_64("bf16", __VA_ARGS__); \
  }

// sums = queries · keysᵀ, or += if kAdds.
template <bool kAdds>
BITKILN_INLINE void multiply_by_keys(float* sums, u64 queries, u64 keys){
    BITKILN_WGMMA("%32, %33, %34, 1, 1, 0, 0;", "l"(queries), "l"(keys), "n"(int{kAdds}))}

// sums += weights · values.
BITKILN_INLINE void multiply_by_values(float* sums, const u32 (&weights)[4], u64 values){
    BITKILN_WGMMA("{%32, %33, %34, %35}, %36, 1, 1, 1, 1;", "r"(weights[0]), "r"(weights[1]),
                  "r"(weights[2]), "r"(weights[3]), "l"(values))}

BITKILN_INLINE void start_scores(Tile& tile, u64 queries, u64 keys) {
  begin_wgmma_batch();
  multiply_by_keys<false>(tile.scores, queries, keys);
  BITKILN_UNROLL
  for (int step = 1; step < pieces(kHeadDim, 16); ++step) {
    const auto offset = [&](int rows) {
      return (step / 4 * rows * kLineBytes + step % 4 * 32) >> 4;
    };
    multiply_by_keys<true>(tile.scores, queries + offset(kHeads.block_queries()),
                           keys + offset(kBlockKeys));
  }
  commit_wgmma_batch();
}

BITKILN_INLINE void start_sums(Tile& tile, u32 (&weights)[kBlockKeys / 16][4], u64 values) {
  BITKILN_UNROLL
  for (float& sum : tile.sums) pin(sum);
  BITKILN_UNROLL
  for (int i = 0; i < kBlockKeys / 4; ++i) pin(weights[i / 4][i % 4]);
  begin_wgmma_batch();
  BITKILN_UNROLL
  for (int i = 0; i < kBlockKeys / 16 * kLines; ++i) {
    const int step = i / kLines;
    const int line = i % kLines;
    multiply_by_values(tile.sums + 32 * line, weights[step],
                       values + ((line * kBlockKeys + 16 * step) * kLineBytes >> 4));
  }
  commit_wgmma_batch();
}

// A branch between wgmma instructions would make ptxas serialise them, so masking is a constant.
template <bool kMasks>
BITKILN_INLINE void add_block(const AttentionArguments& call, const QueryRun& run, int block,
                              Tile (&tiles)[kTiles], u32 queries, u32 keys) {
  BITKILN_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    start_scores(tiles[tile], describe_lines(queries + tile * kTileQueries * kLineBytes),
                 describe_lines(keys));
  }
  u32 weights[kTiles][kBlockKeys / 16][4];
  BITKILN_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    await_wgmma_batches<kTiles - 1>();
    BITKILN_UNROLL
    for (float& score : tiles[tile].scores) pin(score);
    tiles[tile].cap(call);
    if constexpr (kMasks) tiles[tile].mask(call, run, tile, block);
    tiles[tile].update_softmax(call, weights[tile]);
    start_sums(tiles[tile], weights[tile], describe_lines(keys + kBlockBytes));
  }
  await_wgmma_batches<0>();
  BITKILN_UNROLL
  for (Tile& tile : tiles) {
    BITKILN_UNROLL
    for (float& sum : tile.sums) pin(sum);
  }
}

template <int kRows>
BITKILN_INLINE auto lines_at(u32 start) {
  return [start](int row, int piece) {
    return start + (piece / 8 * kRows + row) * kLineBytes + (piece % 8 ^ row % 8) * 16;
  };
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    bitkiln_attend_prompt_wgmma(const __grid_constant__ AttentionArguments call) {
  // The queries, then two stages of a block's keys and values.
  extern __shared__ __align__(1024) char shared_memory[];
  const u32 queries = __cvta_generic_to_shared(shared_memory);
  const QueryRun run(call);
  const auto stage_of = [&](u32 block) {
    return queries + kHeads.block_queries() * kLines * kLineBytes +
           block / kBlockKeys % 2 * 2 * kBlockBytes;
  };
  const auto copy_block = [&](int block) {
    run.copy_block<8 * kLines, 8 * kLineBytes>(call, lines_at<kBlockKeys>(stage_of(block)),
                                               call.key_cache, block);
    run.copy_block<8 * kLines, 8 * kLineBytes>(
        call, lines_at<kBlockKeys>(stage_of(block) + kBlockBytes), call.value_cache, block);
  };
  follow_previous_kernel(call.overlaps);
  run.copy_queries<8 * kLines, 8 * kLineBytes>(call, lines_at<kHeads.block_queries()>(queries));
  copy_block(run.first_block());

  Tile tiles[kTiles];
  BITKILN_ROLLED
  for (int block = run.first_block(); block < run.end_key; block += kBlockKeys) {
    await_copies();
    fence_async_proxy();  // wgmma reads shared memory as TMA does
    __syncthreads();
    if (block + kBlockKeys < run.end_key) copy_block(block + kBlockKeys);
    if (run.needs_mask(block)) {
      add_block<true>(call, run, block, tiles, queries, stage_of(block));
    } else {
      add_block<false>(call, run, block, tiles, queries, stage_of(block));
    }
  }
  await_copies();
  BITKILN_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) tiles[tile].store(call, run, tile);
}

}  // namespace bitkiln::cuda
