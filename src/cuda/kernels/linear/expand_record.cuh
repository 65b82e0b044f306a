#pragma once

#include "cuda/kernels/codes/decode.cuh"
#include "cuda/kernels/codes/ragged.cuh"
#include "cuda/kernels/linear/expand_config.hpp"

// Turns one record into dense weights, with the multiplication's own decoder. A warp's lanes first
// decode it into a tile, and then store the tile row by row. It needs pairs.cuh, or its host twin.
namespace bitkiln::cuda {

// The spare columns put the rows that a warp writes at once in different banks.
struct alignas(16) ExpandedTile {
  float at[kStripChannels][kBlockSlots + 8];
};

struct PlainMemory {
  const char* start;

  template <int kBytes>
  BITKILN_INLINE void load(u32* words, u32 address) const {
    if constexpr (kBytes >= 4) {
      BITKILN_UNROLL
      for (int i = 0; i < kBytes / 4; ++i)
        words[i] = reinterpret_cast<const u32*>(start + address)[i];
    } else if constexpr (kBytes == 2) {
      words[0] = *reinterpret_cast<const unsigned short*>(start + address);
    } else if constexpr (kBytes == 1) {
      words[0] = static_cast<unsigned char>(start[address]);
    }
  }
};

template <RecordFormat kFormat, Real kOutput>
class RecordExpansion {
 public:
  // Neighbouring records are those of one strip, so that their rows meet in the cache.
  BITKILN_INLINE RecordExpansion(const ExpandArguments& call, int weight, int record)
      : call_(call), weight_(weight), strip_(record / call.blocks), block_(record % call.blocks) {}

  BITKILN_INLINE void decode(int lane, ExpandedTile& tile) const {
    Decode decoder{};
    read(lane, decoder.record);
    if (call_.unit_factors != nullptr)
      decoder.unit_factors = own(call_.unit_factors) + block_ * kFormat.units();
    float gains[2];
    float factors[2];
    BITKILN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int output = output_of(lane / 4 + 8 * half);
      const bool exists = output < call_.outputs;
      decoder.normalizers[half] = 1;
      if (Decode::kNormalizes && exists)
        decoder.normalizers[half] = Decode::kNormalizerGain * own(call_.normalizers)[output];
      gains[half] = Decode::kGain / decoder.normalizers[half];
      const bool has_factor = call_.channel_factors != nullptr && exists;
      factors[half] = has_factor ? own(call_.channel_factors)[output] : 1;
    }
    BITKILN_UNROLL
    for (int step = 0; step < kBlockSteps; ++step) {
      u32 operand[4];
      decoder.decode(step, operand);
      BITKILN_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int half = i / 2 % 2;
        float value = float_of_half<kOperandType>(operand[i / 2], i % 2) * gains[half];
        if constexpr (Decode::kScalesSums)
          value = rounded_product(value, decoder.scale(step / Decode::kUnitSteps, half));
        if constexpr (Decode::kOffsetsSums)
          value += decoder.offset(step / Decode::kUnitSteps, half);
        tile.at[lane / 4 + 8 * half][kStepSlots * step + i / 4 * 8 + lane % 4 * 2 + i % 2] =
            value * factors[half];
      }
    }
  }

  BITKILN_INLINE void store(int lane, const ExpandedTile& tile) const {
    constexpr int kRun = kBlockSlots / kLanes;
    const int first = call_.first_slot + block_ * kBlockSlots + lane * kRun;
    const bool is_in_order = call_.source_of_slot == nullptr;
    int columns[kRun];
    BITKILN_UNROLL
    for (int i = 0; i < kRun; ++i)
      columns[i] = is_in_order ? first + i : own(call_.source_of_slot)[first + i];
    BITKILN_UNROLL
    for (int row = 0; row < kStripChannels; ++row) {
      const int output = output_of(row);
      if (output >= call_.outputs) continue;
      const Run values = *reinterpret_cast<const Run*>(&tile.at[row][lane * kRun]);
      const i64 start = (i64{weight_} * call_.outputs + output) * call_.inputs;
      if (is_in_order && call_.inputs % kRun == 0) {
        if (first < call_.inputs) store_run(start + first, values);
        continue;
      }
      BITKILN_UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (columns[i] >= 0 && columns[i] < call_.inputs)
          store_one(start + columns[i], values.of[i]);
      }
    }
  }

  // Stores one of the tile's rows as row `target` of `dense`. The slots must be in order.
  BITKILN_INLINE void store_row(int lane, const ExpandedTile& tile, int row, i64 target,
                                float factor) const {
    BITKILN_UNROLL
    for (int slot = 0; slot < kBlockSlots; slot += kLanes) {
      const int column = block_ * kBlockSlots + slot + lane;
      if (column < call_.inputs)
        store_one(target * call_.inputs + column, tile.at[row][slot + lane] * factor);
    }
  }

 private:
  // It holds every code exactly, and has the most bits for weights that the decoder scales.
  static constexpr Real kOperandType = Real::kF16;
  using Decode = Decoder<kFormat, kOperandType, expansion_scaling(kFormat)>;

  struct alignas(16) Run {
    float of[4];
  };

  template <class T>
  BITKILN_INLINE const T* own(const T* of_first_weight) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(of_first_weight) +
                                      weight_ * call_.weight_stride);
  }

  BITKILN_INLINE int output_of(int row) const {
    const int channel = strip_ * kStripChannels + row;
    return call_.paired_channels > 0 ? output_of_paired(channel, call_.paired_channels) : channel;
  }

  BITKILN_INLINE void read(int lane, LaneRecord<kFormat>& record) const {
    using Lane = LaneRecord<kFormat>;
    const PlainMemory memory{own(call_.records) +
                             (i64{block_} * call_.strips + strip_) * kFormat.bytes()};
    BITKILN_UNROLL
    for (int word = 0; word < kFormat.lane_words(); ++word) {
      memory.load<4>(record.codes + word, kFormat.word_offset(lane, word));
      BITKILN_UNROLL
      for (int back = 0; back < (is_trellis(kFormat.element) ? 2 : 0); ++back) {
        memory.load<4>(record.earlier[back] + word,
                       kFormat.word_offset((lane + kLanes - 1 - back) % kLanes, word));
      }
    }
    if constexpr (kFormat.has_last_byte())
      memory.load<1>(record.codes + kFormat.lane_words(), kFormat.last_byte_offset(lane));
    if constexpr (kFormat.ragged()) {
      read_ragged_tables(memory, 0, lane, record);
    } else {
      memory.load<Lane::kScaleBytes>(record.scales,
                                     kFormat.scales_offset() + lane / 4 * Lane::kScaleBytes);
      memory.load<Lane::kZeroBytes>(record.zeros,
                                    kFormat.zeros_offset() + lane / 4 * Lane::kZeroBytes);
      memory.load<kFormat.lane_factor_bytes()>(record.block_factors,
                                               kFormat.factor_offset(lane / 4, false));
    }
  }

  BITKILN_INLINE void store_run(i64 index, const Run& values) const {
    if constexpr (kOutput == Real::kF32) {
      reinterpret_cast<Run*>(call_.dense)[index / 4] = values;
    } else {
      reinterpret_cast<u64*>(call_.dense)[index / 4] =
          pair_of<kOutput>(values.of[0], values.of[1]) |
          u64{pair_of<kOutput>(values.of[2], values.of[3])} << 32;
    }
  }

  BITKILN_INLINE void store_one(i64 index, float value) const {
    if constexpr (kOutput == Real::kF32) {
      reinterpret_cast<float*>(call_.dense)[index] = value;
    } else {
      reinterpret_cast<unsigned short*>(call_.dense)[index] = pair_of<kOutput>(value, value);
    }
  }

  const ExpandArguments& call_;
  int weight_;
  int strip_;
  int block_;
};

// One block of one row of a lookup.
template <RecordFormat kFormat, Real kOutput>
class RowLookup {
 public:
  BITKILN_INLINE RowLookup(const LookupArguments& call, i64 row, int block)
      : row_(row),
        channel_(channel_of(call, row)),
        record_(call.weight, 0,
                (channel_ < 0 ? 0 : channel_ / kStripChannels) * call.weight.blocks + block) {}

  BITKILN_INLINE void decode(int lane, ExpandedTile& tile) const { record_.decode(lane, tile); }

  BITKILN_INLINE void store(int lane, const ExpandedTile& tile) const {
    record_.store_row(lane, tile, channel_ & (kStripChannels - 1), row_,
                      channel_ < 0 ? float_from_bits(0x7FC00000) : 1);
  }

 private:
  // -1 if the weight has no such channel.
  static BITKILN_INLINE int channel_of(const LookupArguments& call, i64 row) {
    i64 index = row;
    if (call.lengths != nullptr) {
      const int sequence = static_cast<int>(row) / call.step_tokens;
      const int slot = call.lengths[sequence] + static_cast<int>(row) % call.step_tokens;
      if (slot < 0 || slot >= call.slots) return -1;
      index = i64{sequence} * call.slots + slot;
    }
    const i64 id = call.ids[index];
    return id >= 0 && id < call.weight.outputs ? static_cast<int>(id) : -1;
  }

  i64 row_;
  int channel_;
  RecordExpansion<kFormat, kOutput> record_;
};

}  // namespace bitkiln::cuda
