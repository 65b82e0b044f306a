#pragma once

#include "cuda/kernels/linear/accumulator.cuh"

// The main loops for 16-bit operands: one for mma.sync and one for wgmma.
namespace bitkiln::cuda {

// One block by mma.sync.
template <class Decode>
BITKILN_INLINE void multiply_block(Accumulator& warp, const Decode (&decoders)[kWarpStrips],
                                   const XAddresses& x) {
  float unit_sums[kWarpStrips][4 * kRowGroups] = {};
  auto& sums = Decode::kScalesSums ? unit_sums : warp.sums;
  float x_sums[4 * kRowGroups] = {};  // of a unit, for its offsets
  u32 rows[kRowGroups][4];
  BITKILN_UNROLL
  for (int step = 0; step < kBlockSteps; ++step) {
    BITKILN_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      if (step % 2 == 0)
        load_matrices(rows[group], x.of[step / 2] + warp.x.offset() + group * 1024);
      if constexpr (Decode::kOffsetsSums) {
        const u32 ones[4] = {Decode::kOnes, Decode::kOnes, Decode::kOnes, Decode::kOnes};
        BITKILN_UNROLL
        for (int i = 0; i < 4 && step % Decode::kUnitSteps == 0; ++i) x_sums[4 * group + i] = 0;
        warp_mma<kOperand>(x_sums + 4 * group, ones, rows[group] + step % 2 * 2);
      }
    }
    BITKILN_UNROLL
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      u32 operand[4];
      decoders[strip].decode(step, operand);
      BITKILN_UNROLL
      for (int group = 0; group < kRowGroups; ++group) {
        warp_mma<kOperand>(sums[strip] + 4 * group, operand, rows[group] + step % 2 * 2);
      }
      if constexpr (Decode::kScalesSums) {
        if ((step + 1) % Decode::kUnitSteps != 0) continue;
        BITKILN_UNROLL
        for (int i = 0; i < 4 * kRowGroups; ++i) {
          const float scale = decoders[strip].scale(step / Decode::kUnitSteps, i / 2 % 2);
          if (kShape.rows > 1 || i % 2 == 0) warp.sums[strip][i] += scale * unit_sums[strip][i];
          unit_sums[strip][i] = 0;
          if constexpr (Decode::kOffsetsSums) {
            const float offset = decoders[strip].offset(step / Decode::kUnitSteps, i / 2 % 2);
            if (kShape.rows > 1 || i % 2 == 0) warp.sums[strip][i] += offset * x_sums[i];
          }
        }
      }
    }
  }
}

template <Scaling kScaling, int kIndex>
BITKILN_INLINE void accumulate_by_warp(Accumulator& warp, const Share<kIndex>& share, int& block) {
  constexpr RecordFormat kFormat = Share<kIndex>::kFormat;
  const RecordReader<kFormat> reader(warp);
  const XAddresses x(warp);
  BITKILN_ROLLED
  for (; block < share.blocks; block += kShape.k_slices) {
    DecoderOf<kFormat, kScaling> decoders[kWarpStrips];
    reader.await_and_read(warp, share.unit_factors + block * kFormat.units(), decoders);
    warp.await_x();
    multiply_block(warp, decoders, x);
    warp.weights.release();
    warp.x.release();
    warp.advance();
  }
}

// One batch of steps is decoded while the tensor cores work on the one before.
template <Scaling kScaling, int kRows, int kIndex>
BITKILN_INLINE void accumulate_by_warpgroup(Accumulator& warp, const Share<kIndex>& share,
                                            int& block) {
  constexpr RecordFormat kFormat = Share<kIndex>::kFormat;
  constexpr int kBatch = kShape.batch_steps;
  const RecordReader<kFormat> reader(warp);
  u32 operands[2][kBatch * kWarpStrips][4];
  XRing previous_x = warp.x;
  constexpr bool kScalesSums = DecoderOf<kFormat, kScaling>::kScalesSums;
  static_assert(!DecoderOf<kFormat, kScaling>::kOffsetsSums);
  float block_sums[kWarpStrips][4 * kRowGroups] = {};
  float scales[kWarpStrips][2] = {};
  auto& sums = kScalesSums ? block_sums : warp.sums;
  const auto finish = [&] {
    await_wgmma_batches<0>();
    BITKILN_UNROLL
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      BITKILN_UNROLL
      for (int i = 0; i < kRows / 2; ++i) {
        pin(sums[strip][i]);
        if constexpr (kScalesSums) {
          warp.sums[strip][i] += scales[strip][i / 2 % 2] * sums[strip][i];
          pin(warp.sums[strip][i]);
        }
      }
    }
  };
  BITKILN_ROLLED
  for (; block < share.blocks; block += kShape.k_slices) {
    DecoderOf<kFormat, kScaling> decoders[kWarpStrips];
    reader.await_and_read(warp, share.unit_factors + block * kFormat.units(), decoders);
    const u64 x = describe_lines(warp.x.start() + warp.x.offset());
    BITKILN_UNROLL
    for (int first = 0; first < kBlockSteps; first += kBatch) {
      auto& batch = operands[first / kBatch % 2];
      BITKILN_UNROLL
      for (int i = 0; i < kBatch * kWarpStrips; ++i) {
        decoders[i % kWarpStrips].decode(first + i / kWarpStrips, batch[i]);
        BITKILN_UNROLL
        for (u32& pair : batch[i]) pin(pair);
      }
      if (first == 0) warp.await_x();
      if (kScalesSums && first == 0) {
        finish();
        BITKILN_UNROLL
        for (int i = 0; i < 2 * kWarpStrips; ++i)
          scales[i / 2][i % 2] = decoders[i / 2].scale(0, i % 2);
      }
      begin_wgmma_batch();
      BITKILN_UNROLL
      for (int i = 0; i < kBatch * kWarpStrips; ++i) {
        const int step = first + i / kWarpStrips;
        const int offset = step / 4 * kShape.rows * kLineBytes + step % 4 * 2 * kStepSlots;
        if (kScalesSums && step == 0) {
          warpgroup_mma<kRows, false>(sums[i % kWarpStrips], batch[i], x + (offset >> 4));
        } else {
          warpgroup_mma<kRows>(sums[i % kWarpStrips], batch[i], x + (offset >> 4));
        }
      }
      commit_wgmma_batch();
      if (first + kBatch == kBlockSteps) warp.weights.release();
      await_wgmma_batches<1>();
      if (first == 0) previous_x.release(block >= kShape.k_slices);
    }
    previous_x = warp.x;
    warp.advance();
  }
  finish();
  previous_x.release(block >= kShape.k_slices);
}

}  // namespace bitkiln::cuda
