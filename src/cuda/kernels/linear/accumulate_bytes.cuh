#pragma once

#include "cuda/kernels/linear/accumulator.cuh"
#include "cuda/kernels/linear/ping_pong.cuh"

// The main loop for 8-bit operands. A warp's tensor-core work and its scaling mostly take turns, so
// it is the other warps of its scheduler that keep the tensor cores busy.
namespace bitkiln::cuda {

template <class Decode>
using PassOperands = u32[Decode::kPassInstructions][4];

template <class Decode>
using PassSums = typename Decode::Sum[4 * kRowGroups];

constexpr int kPartSums = 4 * kRowGroups / kShape.row_parts();

template <class Decode>
BITKILN_INLINE void start_pass_by_warpgroup(const Accumulator& warp, const PingPong& turns,
                                            int pass, PassOperands<Decode>& operands,
                                            PassSums<Decode>& sums) {
  BITKILN_UNROLL
  for (int i = 0; i < 4 * Decode::kPassInstructions; ++i) pin(operands[i / 4][i % 4]);
  const u64 all_rows = describe_lines(warp.x.start() + warp.x.offset());
  turns.await();
  begin_wgmma_batch();
  BITKILN_UNROLL
  for (int part = 0; part < kShape.row_parts(); ++part) {
    const u64 x = all_rows + part * (kShape.rows / kShape.row_parts() * kLineBytes >> 4);
    auto* part_sums = sums + part * kPartSums;
    warpgroup_mma<false>(part_sums, operands[0], x + 2 * Decode::quarter(pass, 0));
    BITKILN_UNROLL
    for (int i = 1; i < Decode::kPassInstructions; ++i)
      warpgroup_mma(part_sums, operands[i], x + 2 * Decode::quarter(pass, i));
    commit_wgmma_batch();
    if (part == 0) turns.hand_on();
  }
}

// Adds a pass's sums, each times the scale of its channel, to `totals`.
template <class Decode>
BITKILN_INLINE void add_scaled(const Accumulator& warp, PassSums<Decode>& sums,
                               const float (&scales)[2], float* totals) {
  BITKILN_UNROLL
  for (int part = 0; part < kShape.row_parts(); ++part) {
    if constexpr (kShape.engine == Engine::kWarpgroups) {
      // This wait never blocks. It stops ptxas from moving both parts' scaling after the last wait.
      if (part > 0 && Decode::kIntegers) warp.x.await_filled();
      part + 1 < kShape.row_parts() ? await_wgmma_batches<1>() : await_wgmma_batches<0>();
      BITKILN_UNROLL
      for (int i = part * kPartSums; i < (part + 1) * kPartSums; ++i) pin(sums[i]);
    }
    BITKILN_UNROLL
    for (int i = part * kPartSums; i < (part + 1) * kPartSums; ++i) {
      totals[i] += scales[i / 2 % 2] * sums[i];
      if constexpr (kShape.row_parts() > 1) pin(totals[i]);  // keeps it above the next wait
    }
  }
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
BITKILN_INLINE void accumulate_bytes(Accumulator& warp, const Tile& tile,
                                     const Share<kIndex>& share, int& block) {
  constexpr RecordFormat kFormat = Share<kIndex>::kFormat;
  constexpr int kLastPass = kWarpStrips * ByteDecoder<kFormat>::kPasses - 1;
  using Decode = ByteDecoder<kFormat>;
  const RecordReader<kFormat> reader(warp);
  const XAddresses x(warp);
  const PingPong turns(warp.position, tile);
  BITKILN_ROLLED
  for (; block < share.blocks; block += kShape.k_slices) {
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
        start_pass_by_warpgroup<Decode>(warp, turns, pass, operands, sums);
      } else {
        multiply_pass_by_warp<Decode>(warp, x, pass, operands, sums);
      }
      add_scaled<Decode>(warp, sums, {decoder.pass_scale(pass, 0), decoder.pass_scale(pass, 1)},
                         warp.sums[strip]);
    }
    warp.weights.release();
    warp.x.release();
    warp.advance();
  }
}

// The previous kernel writes the factors, and leaves room for a whole tile after the last row.
BITKILN_INLINE void prefetch_row_factors(const MultiplyArguments& call, const Tile& tile) {
  if constexpr (kHopper) await_previous_kernel();
  prefetch_line(call.row_factors + tile.first_row + lane_index() * kShape.rows / kLanes);
}

// Undoes the scaling of x's rows.
BITKILN_INLINE void apply_row_factors(const MultiplyArguments& call, const Tile& tile,
                                      Accumulator& warp) {
  const float* factors = call.row_factors + tile.first_row + lane_index() % 4 * 2;
  BITKILN_UNROLL
  for (int i = 0; i < 2 * kRowGroups; ++i) {
    const float factor = factors[i / 2 * 8 + i % 2];
    BITKILN_UNROLL
    for (auto& strip : warp.sums) {
      strip[i / 2 * 4 + i % 2] *= factor;
      strip[i / 2 * 4 + i % 2 + 2] *= factor;
    }
  }
}

}  // namespace bitkiln::cuda
