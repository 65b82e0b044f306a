#pragma once

#include "cuda/kernels/linear/rings.cuh"
// clang-format off: the decoders need the arithmetic that rings.cuh brings.
#include "cuda/kernels/codes/decode_bytes.cuh"
#include "cuda/kernels/codes/dense.cuh"
#include "cuda/kernels/codes/ragged.cuh"
// clang-format on

// What the main loops share: a math warp's state, and its ways into the rings.
namespace bitkiln::cuda {

constexpr int kWarpStrips = kShape.warp_strips;
constexpr int kRowGroups = kShape.row_groups();

template <RecordFormat kFormat, Scaling kScaling, bool = kFormat.dense()>
struct DecoderChoice {
  using Type = Decoder<kFormat, kOperand, kScaling, kShape.table_in_shared>;
};

template <RecordFormat kFormat, Scaling kScaling>
struct DecoderChoice<kFormat, kScaling, true> {
  using Type = DenseDecoder<kOperand>;
};

template <RecordFormat kFormat, Scaling kScaling>
using DecoderOf = typename DecoderChoice<kFormat, kScaling>::Type;

// A math warp's state. Sum 4·g + i of a strip is for channel lane/4 + 8·(i/2) and row
// 8·g + 2·(lane%4) + i%2.
struct Accumulator {
  WarpPosition position;
  WeightRing weights;
  XRing x;
  float sums[kWarpStrips][4 * kRowGroups];
  float normalizers[kWarpStrips][2];

  BITKILN_INLINE int block_in_stage() const { return position.slice % kShape.stage_blocks; }

  BITKILN_INLINE void advance() {
    weights.advance(kStageStride);
    x.advance(kStageStride);
  }

  BITKILN_INLINE void await_x() const {
    x.await_filled();
    // wgmma reads shared memory as TMA does, and not as cp.async wrote it.
    if constexpr (kShape.engine == Engine::kWarpgroups && !kShape.x_by_tensor_map())
      fence_async_proxy();
  }

  // Releases the next stage without reading it.
  BITKILN_INLINE void pass() {
    weights.await_filled();
    weights.release();
    x.await_filled();
    x.release();
    advance();
  }
};

struct SharedMemory {
  template <int kBytes>
  BITKILN_INLINE void load(u32* words, u32 address) const {
    load_shared<kBytes>(words, address);
  }
};

// Run by all math warps, before they first meet.
template <RecordFormat kFormat>
BITKILN_INLINE void fill_shared_table() {
  BITKILN_ROLLED
  for (u32 at = 16 * threadIdx.x; at < kSharedTableBytes; at += 16 * kLanes * kShape.math_warps()) {
    const u32 codes = at / kLineBytes;
    store_shared_four_times(shared_base() + kShared.table + at,
                            TableCodes<kFormat, kOperand>::decode(&codes, 0));
  }
}

// Reads a warp's records of one block from the ring. A strip past the tile's end reads stale
// bytes, which reach only sums that are never stored.
template <RecordFormat kFormat, bool = kFormat.dense()>
struct RecordReader {
  using Lane = LaneRecord<kFormat>;
  static constexpr int kFactorBytes = kFormat.lane_factor_bytes();
  static constexpr int kWords = kFormat.lane_words();
  static constexpr int kTablePitch = kTablesApart ? kTailBytes : kFormat.pitch();

  u32 codes;
  u32 last_codes;
  u32 odd_word;
  u32 last_byte;
  u32 scales;
  u32 zeros;
  u32 factors;
  u32 table;

  BITKILN_INLINE explicit RecordReader(const Accumulator& warp) {
    const u32 block = warp.weights.start() + warp.block_in_stage() * kShared.weight_block_bytes;
    const u32 first = block + warp.position.first_strip() * kFormat.pitch();
    // The address from which the first record's tables are at their usual offset.
    const u32 tables =
        kTablesApart
            ? block + kTailsOffset + warp.position.first_strip() * kTailBytes - kFormat.code_bytes()
            : first;
    const int lane = lane_index();
    codes = computed_once(first + 16 * lane);
    if constexpr (kWords % 4 >= 2) {
      last_codes = computed_once(first + kFormat.word_offset(lane, kWords / 4 * 4));
    }
    if constexpr (kWords % 2 != 0) {
      odd_word = computed_once(first + kFormat.word_offset(lane, kWords - 1));
    }
    if constexpr (kFormat.has_last_byte()) {
      last_byte = computed_once(first + kFormat.last_byte_offset(lane));
    }
    if constexpr (Lane::kScaleBytes > 0) {
      scales = computed_once(tables + kFormat.scales_offset() + lane / 4 * Lane::kScaleBytes);
    }
    if constexpr (Lane::kZeroBytes > 0) {
      zeros = computed_once(tables + kFormat.zeros_offset() + lane / 4 * Lane::kZeroBytes);
    }
    if constexpr (kFactorBytes > 0) {
      factors = computed_once(tables + kFormat.factors_offset() + lane / 4 * kFactorBytes);
    }
    if constexpr (kShape.table_in_shared)
      table = computed_once(warp.weights.base + kShared.table + 4 * lane);
  }

  template <class Decode>
  BITKILN_INLINE void read(const Accumulator& warp, int strip, const float* unit_factors,
                           Decode& decoder) const {
    Lane& record = decoder.record;
    const u32 offset = warp.weights.offset() + strip * kFormat.pitch();
    const u32 table_offset = warp.weights.offset() + strip * kTablePitch;
    BITKILN_UNROLL
    for (int word = 0; word + 4 <= kWords; word += 4) {
      load_shared<16>(record.codes + word, codes + offset + kFormat.word_offset(0, word));
    }
    if constexpr (kWords % 4 >= 2) {
      load_shared<8>(record.codes + kWords / 4 * 4, last_codes + offset);
    }
    if constexpr (kWords % 2 != 0) {
      load_shared<4>(record.codes + kWords - 1, odd_word + offset);
    }
    if constexpr (kFormat.has_last_byte())
      load_shared<1>(record.codes + kWords, last_byte + offset);
    if constexpr (kFormat.ragged()) {
      read_ragged_tables(SharedMemory{}, codes - 16 * lane_index() + offset, lane_index(), record);
    } else {
      load_shared<Lane::kScaleBytes>(record.scales, scales + table_offset);
      load_shared<Lane::kZeroBytes>(record.zeros, zeros + table_offset);
      if constexpr (kFactorBytes > 0) {
        load_shared<kFactorBytes>(record.block_factors, factors + table_offset);
      }
    }
    if constexpr (is_trellis(kFormat.element)) {
      BITKILN_UNROLL
      for (int i = 0; i < (kFormat.bits == 1 ? 2 : 1) * kFormat.lane_words(); ++i) {
        const int back = i / kFormat.lane_words();
        const int word = i % kFormat.lane_words();
        record.earlier[back][word] =
            __shfl_sync(kAllLanes, record.codes[word], lane_index() + kLanes - 1 - back);
      }
    }
    decoder.normalizers[0] = warp.normalizers[strip][0];
    decoder.normalizers[1] = warp.normalizers[strip][1];
    decoder.unit_factors = unit_factors;
    if constexpr (kShape.table_in_shared) decoder.shared_table = table;
    if constexpr (Decode::kSharesRecentrings) {
      const Recentring own = decoder.recentring_of_lane(lane_index());
      BITKILN_UNROLL
      for (int unit = 0; unit < 4; ++unit) {
        const auto of_unit = [&](u32 word) { return __shfl_sync(kAllLanes, word, unit, 4); };
        record.recentrings[unit] = {of_unit(own.addends), of_unit(own.scales), of_unit(own.rests)};
      }
    }
  }

  template <class Decode>
  BITKILN_INLINE void await_and_read(const Accumulator& warp, const float* unit_factors,
                                     Decode (&decoders)[kWarpStrips]) const {
    warp.weights.await_filled();
    BITKILN_UNROLL
    for (int strip = 0; strip < kWarpStrips; ++strip)
      read(warp, strip, unit_factors, decoders[strip]);
  }
};

template <RecordFormat kFormat>
struct RecordReader<kFormat, true> {
  u32 first;

  BITKILN_INLINE explicit RecordReader(const Accumulator& warp)
      : first(computed_once(warp.weights.start() +
                            warp.block_in_stage() * kShared.weight_block_bytes +
                            warp.position.first_strip() * kFormat.bytes() +
                            dense_offset(0, lane_index() % 16, lane_index() / 16))) {}

  BITKILN_INLINE void await_and_read(const Accumulator& warp, const float*,
                                     DenseDecoder<kOperand> (&decoders)[kWarpStrips]) const {
    warp.weights.await_filled();
    BITKILN_UNROLL
    for (int strip = 0; strip < kWarpStrips; ++strip)
      decoders[strip].address = first + warp.weights.offset() + strip * kFormat.bytes();
  }
};

// For ldmatrix: the lane's row addresses for each half line of its block.
struct XAddresses {
  u32 of[2 * kBlockLines];

  BITKILN_INLINE explicit XAddresses(const Accumulator& warp) {
    const int lane = lane_index();
    BITKILN_UNROLL
    for (int i = 0; i < 2 * kBlockLines; ++i) {
      of[i] =
          computed_once(warp.x.start() + x_offset(kBlockLines * warp.block_in_stage() + i / 2,
                                                  lane % 8 % kShape.rows, i % 2 * 4 + lane / 8));
    }
  }
};

// Generated, as its list of operands depends on kRows: sums += weights · x or, unless
// kAdds, sums = weights · x.
template <int kRows, bool kAdds = true, class Sum>
BITKILN_INLINE void warpgroup_mma(Sum* sums, const u32* weights, u64 x_descriptor);

}  // namespace bitkiln::cuda
