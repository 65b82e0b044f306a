#pragma once

#include "cuda/kernels/accumulator.cuh"

// The main loop for 8-bit operands. A warp's tensor-core work and its scaling take turns, so it is
// the other warps of its scheduler that keep the tensor cores busy.
namespace bitkiln::cuda {

template <class Decode>
using PassOperands = u32[Decode::kPassInstructions][4];

template <class Decode>
using PassSums = typename Decode::Sum[4 * kRowGroups];

template <class Decode>
BITKILN_INLINE void multiply_pass_by_warpgroup(const Accumulator& warp, int pass,
                                               PassOperands<Decode>& operands,
                                               PassSums<Decode>& sums) {
  const u64 x = describe_x(warp.x.start() + warp.x.offset());
  BITKILN_UNROLL
  for (int i = 0; i < 4 * Decode::kPassInstructions; ++i) pin(operands[i / 4][i % 4]);
  begin_wgmma_batch();
  warpgroup_mma<false>(sums, operands[0], x + 2 * Decode::quarter(pass, 0));
  BITKILN_UNROLL
  for (int i = 1; i < Decode::kPassInstructions; ++i)
    warpgroup_mma(sums, operands[i], x + 2 * Decode::quarter(pass, i));
  commit_wgmma_batch();
  await_wgmma_batches<0>();
  BITKILN_UNROLL
  for (auto& sum : sums) pin(sum);
}

template <class Decode>
BITKILN_INLINE void multiply_pass_by_warp(const Accumulator& warp, const XAddresses& x, int pass,
                                          const PassOperands<Decode>& operands,
                                          PassSums<Decode>& sums) {
  BITKILN_UNROLL
  for (int group = 0; group < kRowGroups; ++group) {
    u32 rows[4];
    BITKILN_UNROLL
    for (int i = 0; i < 4; ++i) sums[4 * group + i] = 0;
    BITKILN_UNROLL
    for (int i = 0; i < Decode::kPassInstructions; ++i) {
      const int quarter = Decode::quarter(pass, i);
      if (i % 2 == 0) load_matrices(rows, x.of[quarter / 2] + warp.x.offset() + group * 1024);
      warp_byte_mma<kFormats[0].element>(sums + 4 * group, operands[i], rows + quarter % 2 * 2);
    }
  }
}

template <int kIndex>
BITKILN_INLINE void accumulate_bytes(Accumulator& warp, const Share<kIndex>& share, int& block) {
  constexpr RecordFormat kFormat = Share<kIndex>::kFormat;
  constexpr int kLastPass = kWarpStrips * ByteDecoder<kFormat>::kPasses - 1;
  using Decode = ByteDecoder<kFormat>;
  const RecordReader<kFormat> reader(warp);
  const XAddresses x(warp);
  BITKILN_ROLLED
  for (; block < share.blocks; block += kShape.teams) {
    Decode decoder;
    warp.weights.await_filled();
    BITKILN_UNROLL
    for (int index = 0; index <= kLastPass; ++index) {
      const int strip = index / Decode::kPasses;
      const int pass = index % Decode::kPasses;
      if (pass == 0)
        reader.read(warp, strip, share.unit_factors + block * kFormat.units(), decoder);
      PassOperands<Decode> operands;
      BITKILN_UNROLL
      for (int i = 0; i < Decode::kPassInstructions; ++i) decoder.decode(pass, i, operands[i]);
      if (index == 0) warp.await_x();
      PassSums<Decode> sums;
      if constexpr (kShape.engine == Engine::kWarpgroups) {
        multiply_pass_by_warpgroup<Decode>(warp, pass, operands, sums);
      } else {
        multiply_pass_by_warp<Decode>(warp, x, pass, operands, sums);
      }
      const float scales[2] = {decoder.pass_scale(pass, 0), decoder.pass_scale(pass, 1)};
      BITKILN_UNROLL
      for (int i = 0; i < 4 * kRowGroups; ++i) warp.sums[strip][i] += scales[i / 2 % 2] * sums[i];
    }
    warp.weights.release();
    warp.x.release();
    warp.advance();
  }
}

// Undoes the scaling of x's rows. The kernel that wrote the factors has ended only if a stage of x
// has come since, which a team with no block has not waited for.
BITKILN_INLINE void apply_row_factors(const MultiplyArguments& call, const Tile& tile,
                                      Accumulator& warp) {
  if constexpr (kHopper) await_previous_kernel();
  BITKILN_UNROLL
  for (int i = 0; i < 2 * kRowGroups; ++i) {
    const int row = min(i / 2 * 8 + lane_index() % 4 * 2 + i % 2, tile.rows - 1);
    const float factor = call.row_factors[tile.first_row + row];
    BITKILN_UNROLL
    for (auto& strip : warp.sums) {
      strip[i / 2 * 4 + i % 2] *= factor;
      strip[i / 2 * 4 + i % 2 + 2] *= factor;
    }
  }
}

}  // namespace bitkiln::cuda
