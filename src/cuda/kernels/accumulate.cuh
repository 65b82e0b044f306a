#pragma once

#include "cuda/kernels/rings.cuh"
// clang-format off: decode.cuh needs the arithmetic that rings.cuh brings.
#include "cuda/kernels/decode.cuh"
// clang-format on

// The main loops: one for mma.sync and one for wgmma.
namespace bitkiln::cuda {

constexpr int kWarpStrips = kShape.warp_strips;
constexpr int kRowGroups = kShape.row_groups();

template <RecordFormat kFormat, Scaling kScaling>
using DecoderOf = Decoder<kFormat, kOperand, kScaling>;

// A math warp's state. Sum 4·g + i of a strip is for channel lane/4 + 8·(i/2) and row
// 8·g + 2·(lane%4) + i%2.
struct Accumulator {
  Seat seat;
  WeightRing weights;
  XRing x;
  float sums[kWarpStrips][4 * kRowGroups];
  float normalizers[kWarpStrips][2];

  BITKILN_INLINE int block_in_stage() const { return seat.team % kShape.stage_blocks; }

  BITKILN_INLINE void advance() {
    weights.advance(kStageStride);
    x.advance(kStageStride);
  }

  // Lets a stage go by without using it.
  BITKILN_INLINE void pass() {
    weights.await_filled();
    weights.release();
    x.await_filled();
    x.release();
    advance();
  }
};

// Reads a warp's records of one block from the ring. A strip past the tile's end reads stale
// bytes, which reach only sums that are never stored.
template <RecordFormat kFormat>
struct RecordReader {
  using Lane = LaneRecord<kFormat>;

  u32 codes;
  u32 last_codes;
  u32 scales;
  u32 zeros;

  BITKILN_INLINE explicit RecordReader(const Accumulator& warp) {
    const u32 first = warp.weights.start() + warp.block_in_stage() * kShared.weight_block_bytes +
                      warp.seat.first_strip() * kFormat.bytes();
    const int lane = lane_index();
    codes = computed_once(first + 16 * lane);
    if constexpr (kFormat.bits % 2 != 0) {
      last_codes = computed_once(first + kFormat.word_offset(lane, kFormat.lane_words() - 2));
    }
    if constexpr (Lane::kScaleBytes > 0) {
      scales = computed_once(first + kFormat.scales_offset() + lane / 4 * Lane::kScaleBytes);
    }
    if constexpr (Lane::kZeroBytes > 0) {
      zeros = computed_once(first + kFormat.zeros_offset() + lane / 4 * Lane::kZeroBytes);
    }
  }

  template <class Decode>
  BITKILN_INLINE void read(const Accumulator& warp, const float* unit_factors,
                           Decode (&decoders)[kWarpStrips]) const {
    warp.weights.await_filled();
    BITKILN_UNROLL
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      Lane& record = decoders[strip].record;
      const u32 offset = warp.weights.offset() + strip * kFormat.bytes();
      BITKILN_UNROLL
      for (int word = 0; word + 4 <= kFormat.lane_words(); word += 4) {
        load_shared<16>(record.codes + word, codes + offset + kFormat.word_offset(0, word));
      }
      if constexpr (kFormat.bits % 2 != 0) {
        load_shared<8>(record.codes + kFormat.lane_words() - 2, last_codes + offset);
      }
      load_shared<Lane::kScaleBytes>(record.scales, scales + offset);
      load_shared<Lane::kZeroBytes>(record.zeros, zeros + offset);
      if constexpr (is_trellis(kFormat.element)) {
        BITKILN_UNROLL
        for (int i = 0; i < (kFormat.bits == 1 ? 2 : 1) * kFormat.lane_words(); ++i) {
          const int back = i / kFormat.lane_words();
          const int word = i % kFormat.lane_words();
          record.earlier[back][word] =
              __shfl_sync(kAllLanes, record.codes[word], lane_index() + kLanes - 1 - back);
        }
      }
      decoders[strip].normalizers[0] = warp.normalizers[strip][0];
      decoders[strip].normalizers[1] = warp.normalizers[strip][1];
      decoders[strip].unit_factors = unit_factors;
    }
  }
};

// One block by mma.sync. `x` has the lane's row addresses for each quarter of the block.
template <class Decode>
BITKILN_INLINE void multiply_block(Accumulator& warp, const Decode (&decoders)[kWarpStrips],
                                   const u32 (&x)[4]) {
  float unit_sums[kWarpStrips][4 * kRowGroups] = {};
  auto& sums = Decode::kScalesSums ? unit_sums : warp.sums;
  u32 rows[kRowGroups][4];
  BITKILN_UNROLL
  for (int step = 0; step < kBlockSteps; ++step) {
    BITKILN_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      if (step % 2 == 0) load_matrices(rows[group], x[step / 2] + warp.x.offset() + group * 1024);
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
        }
      }
    }
  }
}

template <Scaling kScaling, int kIndex>
BITKILN_INLINE void accumulate_by_warp(Accumulator& warp, const Share<kIndex>& share, int& block) {
  constexpr RecordFormat kFormat = Share<kIndex>::kFormat;
  const RecordReader<kFormat> reader(warp);
  u32 x[4];
  BITKILN_UNROLL
  for (int quarter = 0; quarter < 4; ++quarter) {
    const int lane = lane_index();
    x[quarter] = computed_once(warp.x.start() + x_offset(2 * warp.block_in_stage() + quarter / 2,
                                                         lane % 8 % kShape.rows,
                                                         quarter % 2 * 4 + lane / 8));
  }
  BITKILN_ROLLED
  for (; block < share.blocks; block += kShape.teams) {
    DecoderOf<kFormat, kScaling> decoders[kWarpStrips];
    reader.read(warp, share.unit_factors + block * kFormat.units(), decoders);
    warp.x.await_filled();
    multiply_block(warp, decoders, x);
    warp.weights.release();
    warp.x.release();
    warp.advance();
  }
}

// Generated, as its list of operands depends on kShape.rows: sums += weights · x.
BITKILN_INLINE void warpgroup_mma(float* sums, const u32* weights, u64 x_descriptor);

// wgmma's description of swizzled lines in shared memory, with 1024 bytes to each 8 rows.
BITKILN_INLINE u64 describe_x(u32 address) {
  return u64{address >> 4 & 0x3FFF} | u64{1} << 16 | u64{1024 >> 4} << 32 | u64{1} << 62;
}

// One batch of steps is decoded while the tensor cores work on the one before.
template <Scaling kScaling, int kIndex>
BITKILN_INLINE void accumulate_by_warpgroup(Accumulator& warp, const Share<kIndex>& share,
                                            int& block) {
  constexpr RecordFormat kFormat = Share<kIndex>::kFormat;
  constexpr int kBatch = kShape.batch_steps;
  const RecordReader<kFormat> reader(warp);
  u32 operands[2][kBatch * kWarpStrips][4];
  XRing previous_x = warp.x;
  BITKILN_ROLLED
  for (; block < share.blocks; block += kShape.teams) {
    DecoderOf<kFormat, kScaling> decoders[kWarpStrips];
    reader.read(warp, share.unit_factors + block * kFormat.units(), decoders);
    const u64 x = describe_x(warp.x.start() + warp.x.offset());
    BITKILN_UNROLL
    for (int first = 0; first < kBlockSteps; first += kBatch) {
      auto& batch = operands[first / kBatch % 2];
      BITKILN_UNROLL
      for (int i = 0; i < kBatch * kWarpStrips; ++i) {
        decoders[i % kWarpStrips].decode(first + i / kWarpStrips, batch[i]);
        BITKILN_UNROLL
        for (u32& pair : batch[i]) pin(pair);
      }
      if (first == 0) warp.x.await_filled();
      begin_wgmma_batch();
      BITKILN_UNROLL
      for (int i = 0; i < kBatch * kWarpStrips; ++i) {
        const int step = first + i / kWarpStrips;
        const int offset = step / 4 * kShape.rows * 128 + step % 4 * 2 * kStepSlots;
        warpgroup_mma(warp.sums[i % kWarpStrips], batch[i], x + (offset >> 4));
      }
      commit_wgmma_batch();
      if (first + kBatch == kBlockSteps) warp.weights.release();
      await_wgmma_batches<1>();
      if (first == 0) previous_x.release(block >= kShape.teams);
    }
    previous_x = warp.x;
    warp.advance();
  }
  await_wgmma_batches<0>();
  previous_x.release(block >= kShape.teams);
  BITKILN_UNROLL
  for (auto& strip : warp.sums) {
    BITKILN_UNROLL
    for (float& sum : strip) pin(sum);
  }
}

// Adds this warp's team's blocks of `share` to its sums.
template <Scaling kScaling, int kIndex>
BITKILN_INLINE void accumulate(Accumulator& warp, const Tile& tile, const Share<kIndex>& share) {
  constexpr bool kWarpgroups = kShape.engine == Engine::kWarpgroups;
  const int first_warp = kWarpgroups ? warp.seat.warp / 4 * 4 : warp.seat.warp;
  int block = warp.seat.team;
  if (first_warp * kWarpStrips < tile.strips) {
    if constexpr (kWarpgroups) {
      accumulate_by_warpgroup<kScaling>(warp, share, block);
    } else {
      accumulate_by_warp<kScaling>(warp, share, block);
    }
  }
  BITKILN_ROLLED
  for (; block - warp.block_in_stage() < share.blocks; block += kShape.teams) warp.pass();
}

}  // namespace bitkiln::cuda
