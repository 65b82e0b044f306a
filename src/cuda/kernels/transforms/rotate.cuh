#pragma once

#include "cuda/kernels/linear/row_context.cuh"
#include "cuda/kernels/transforms/rotation_matrix.cuh"

// Channel scales and plane rotations, in fp32. Every height of tile gives a row the same bits. The
// generated source defines kRotation.
namespace bitkiln::cuda {

template <int kRows>
BITKILN_INLINE void rotate_rows(const TransformArguments& call, const RowOrigin& origin,
                                char* shared) {
  using Rows = Tile<kRows>;
  constexpr RotationLayout kLayout(kRotation, kRows, false);
  const Rows tile(shared, call);
  const Turns<kRows> turns(shared, kLayout, origin.table(call.pairs), origin.table(call.turns),
                           call.columns);
  const void* x =
      address_of(call.input, kRotation.input, (origin.x_row - i64{blockIdx.y}) * call.input_stride);

  // A thread's first patches are fetched while the previous tile is turned.
  constexpr int kHeld = Rows::kPatches > kThreads ? 2 : 1;
  typename Rows::template Patch<kRotation.input> patches[kHeld];
  typename Rows::Scales scales[kHeld];
  const auto fetch = [&](i64 row) {
    BITKILN_UNROLL
    for (int i = 0; i < kHeld; ++i)
      patches[i] = tile.template fetch<kRotation.input>(x, row, i * kThreads + threadIdx.x);
  };

  // A layer's tables do not wait for the previous kernel.
  i64 row = i64{blockIdx.y} * kRows;
  if constexpr (kRotation.from_angles) fetch(row);
  BITKILN_UNROLL
  for (int i = 0; i < kHeld; ++i)
    scales[i] = tile.fetch_scales(origin.table(call.input_scales), i * kThreads + threadIdx.x);
  const bool is_wrong = turns.prepare();
  if constexpr (!kRotation.from_angles) {
    follow_previous_kernel(false);
    fetch(row);
  }

  BITKILN_ROLLED
  while (row < call.rows) {
    BITKILN_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int patch = i * kThreads + threadIdx.x;
      if (patch < Rows::kPatches) tile.template put<kRotation.scaled>(patch, patches[i], scales[i]);
    }
    for (int patch = kHeld * kThreads + threadIdx.x; patch < Rows::kPatches; patch += kThreads) {
      tile.template put<kRotation.scaled>(
          patch, tile.template fetch<kRotation.input>(x, row, patch),
          tile.fetch_scales(origin.table(call.input_scales), patch));
    }
    const i64 next_row = row + i64{gridDim.y} * kRows;
    if (next_row < call.rows) fetch(next_row);
    turns.apply(tile);
    if (__syncthreads_or(is_wrong)) return tile.write_nan();
    tile.template write<false>(row);
    row = next_row;
  }
}

template <int kSide>
BITKILN_INLINE void rotate_by_matrix(const TransformArguments& call, char* shared) {
  if constexpr (kSide > 0) {
    follow_previous_kernel(false);
    RotationMatrix<kSide>(call, shared).rotate_rows();
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kRotation.by_matrix ? kMatrixBlocksPerSm : 0)
    bitkiln_rotate(const __grid_constant__ TransformArguments call) {
  extern __shared__ __align__(128) char shared[];
#if __CUDA_ARCH__ >= 900
  if (call.overlaps) let_next_kernel_start();
#endif
  if (kRotation.from_angles || call.routing.sorted != nullptr) follow_previous_kernel(false);
  const RowOrigin origin = origin_of(call.routing, blockIdx.y);
  if (origin.expert < 0) return;

  constexpr int kMost = kRotation.most_tile_rows;
  if constexpr (kMost > 1) {
    if (call.tile_rows == 1) return rotate_rows<1>(call, origin, shared);
  }
  if constexpr (kMost > 4) {
    if (call.tile_rows == 4) return rotate_rows<4>(call, origin, shared);
  }
  if constexpr (kMost > 16) {
    if (call.tile_rows == 16) return rotate_rows<16>(call, origin, shared);
  }
  if (call.tile_rows == kMost) return rotate_rows<kMost>(call, origin, shared);
  rotate_by_matrix<kRotation.by_matrix ? kMatrixSide : 0>(call, shared);
}

}  // namespace bitkiln::cuda
