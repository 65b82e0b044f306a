#pragma once

#include "cuda/kernels/linear/accumulator.cuh"

// The main loops for 8-bit operands. Each pass has sums of its own, which are then scaled.
namespace bitkiln::cuda {

template <class Decode>
using PassOperands = u32[Decode::kPassInstructions][4];

template <class Decode>
using PassSums = typename Decode::Sum[4 * kRowGroups];

constexpr int kPartRows = kShape.rows / kShape.row_parts();
constexpr int kPartSums = 4 * kRowGroups / kShape.row_parts();

// Pass `index` of a block, counted over the warp's strips.
template <class Decode, int kIndex>
BITKILN_INLINE void decode_pass(const Accumulator& warp,
                                const RecordReader<Share<kIndex>::kFormat>& reader,
                                const Share<kIndex>& share, int block, int index, Decode& decoder,
                                PassOperands<Decode>& operands) {
  if (index % Decode::kPasses == 0) {
    const float* unit_factors = share.unit_factors + block * Share<kIndex>::kFormat.units();
    reader.read(warp, index / Decode::kPasses, unit_factors, decoder);
  }
  BITKILN_UNROLL
  for (int i = 0; i < Decode::kPassInstructions; ++i)
    decoder.decode(index % Decode::kPasses, i, operands[i]);
  BITKILN_UNROLL
  for (int i = 0; kShape.engine == Engine::kWarpgroups && i < 4 * Decode::kPassInstructions; ++i)
    pin(operands[i / 4][i % 4]);
}

template <class Decode>
BITKILN_INLINE void start_part(const Accumulator& warp, int pass, int part,
                               const PassOperands<Decode>& operands, PassSums<Decode>& sums) {
  const u64 x = describe_lines(warp.x.start() + warp.x.offset());
  // With two strips, ptxas would work out the carries of all the descriptors between two wgmma
  // instructions. With one, the plain sum is the quicker.
  const auto x_of = [&](int instruction) {
    const u32 pieces = part * kPartRows * kLineBytes / 16 + 2 * Decode::quarter(pass, instruction);
    return kWarpStrips > 1 ? add_to_low_word(x, pieces) : x + pieces;
  };
  auto* part_sums = sums + part * kPartSums;
  begin_wgmma_batch();
  warpgroup_mma<kPartRows, false>(part_sums, operands[0], x_of(0));
  BITKILN_UNROLL
  for (int i = 1; i < Decode::kPassInstructions; ++i)
    warpgroup_mma<kPartRows>(part_sums, operands[i], x_of(i));
  commit_wgmma_batch();
}

// Adds a part's finished sums, each times the scale of its channel, to `totals`.
template <class Decode>
BITKILN_INLINE void add_scaled(int part, PassSums<Decode>& sums, const float (&scales)[2],
                               float* totals) {
  BITKILN_UNROLL
  for (int i = part * kPartSums; i < (part + 1) * kPartSums; ++i) {
    if constexpr (kShape.engine == Engine::kWarpgroups) pin(sums[i]);
    totals[i] += scales[i / 2 % 2] * sums[i];
    if constexpr (kShape.row_parts() > 1) pin(totals[i]);  // keeps it above the next wait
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

// A warp's tensor-core work and its scaling take turns, so it is the other warps of its scheduler
// that keep the tensor cores busy.
template <int kIndex>
BITKILN_INLINE void accumulate_bytes(Accumulator& warp, const Share<kIndex>& share, int& block) {
  using Decode = ByteDecoder<Share<kIndex>::kFormat>;
  const RecordReader<Share<kIndex>::kFormat> reader(warp);
  const XAddresses x(warp);
  BITKILN_ROLLED
  for (; block < share.blocks; block += kShape.k_slices) {
    Decode decoder;
    warp.weights.await_filled();
    BITKILN_UNROLL
    for (int index = 0; index < kWarpStrips * Decode::kPasses; ++index) {
      const int pass = index % Decode::kPasses;
      PassOperands<Decode> operands;
      decode_pass(warp, reader, share, block, index, decoder, operands);
      if (index == 0) warp.await_x();
      PassSums<Decode> sums;
      if constexpr (kShape.engine == Engine::kWarpgroups) {
        start_part<Decode>(warp, pass, 0, operands, sums);
        await_wgmma_batches<0>();
      } else {
        multiply_pass_by_warp<Decode>(warp, x, pass, operands, sums);
      }
      add_scaled<Decode>(0, sums, {decoder.pass_scale(pass, 0), decoder.pass_scale(pass, 1)},
                         warp.sums[index / Decode::kPasses]);
    }
    warp.weights.release();
    warp.x.release();
    warp.advance();
  }
}

// The same for two parts of the rows. The first is scaled while the tensor cores have the second,
// and the second while the next pass's operands are read.
template <int kIndex>
BITKILN_INLINE void accumulate_bytes_in_parts(Accumulator& warp, const Share<kIndex>& share,
                                              int& block) {
  using Decode = ByteDecoder<Share<kIndex>::kFormat>;
  constexpr int kLast = kWarpStrips * Decode::kPasses - 1;
  const RecordReader<Share<kIndex>::kFormat> reader(warp);
  PassSums<Decode> sums = {};
  float scales[2] = {};
  XRing previous_x = warp.x;
  BITKILN_ROLLED
  for (; block < share.blocks; block += kShape.k_slices) {
    Decode decoder;
    warp.weights.await_filled();
    warp.await_x();
    BITKILN_UNROLL
    for (int index = 0; index <= kLast; ++index) {
      const int pass = index % Decode::kPasses;
      await_wgmma_batches<0>();
      PassOperands<Decode> operands;
      decode_pass(warp, reader, share, block, index, decoder, operands);
      start_part<Decode>(warp, pass, 0, operands, sums);
      add_scaled<Decode>(1, sums, scales,
                         warp.sums[(index == 0 ? kLast : index - 1) / Decode::kPasses]);
      start_part<Decode>(warp, pass, 1, operands, sums);
      scales[0] = decoder.pass_scale(pass, 0);
      scales[1] = decoder.pass_scale(pass, 1);
      if (index == 0) previous_x.release(block >= kShape.k_slices);
      if (index == kLast) warp.weights.release();
      await_wgmma_batches<1>();
      add_scaled<Decode>(0, sums, scales, warp.sums[index / Decode::kPasses]);
    }
    previous_x = warp.x;
    warp.advance();
  }
  await_wgmma_batches<0>();
  add_scaled<Decode>(1, sums, scales, warp.sums[kWarpStrips - 1]);
  previous_x.release(block >= kShape.k_slices);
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
  for (int group = 0; group < kRowGroups; ++group) {
    // An expert's rows start anywhere, so only other tiles have aligned pairs.
    const float2 pair = kShape.has_experts()
                            ? float2{factors[8 * group], factors[8 * group + 1]}
                            : *reinterpret_cast<const float2*>(factors + 8 * group);
    BITKILN_UNROLL
    for (int i = 0; i < 4 * kWarpStrips; ++i)
      warp.sums[i / 4][4 * group + i % 4] *= i % 2 == 0 ? pair.x : pair.y;
  }
}

}  // namespace bitkiln::cuda
