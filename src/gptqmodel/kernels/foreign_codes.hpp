#pragma once

#include "gptqmodel/kernels/foreign_matrix.hpp"

namespace bitkiln::cuda {

// Writes the codes as records without tables.
struct ArrangeCodes {
  static constexpr const char* kName = "ArrangeCodes";
  static constexpr int kTaskRecords = 8;
  static constexpr int kMostThreads = kTaskRecords * kLanes;

  ForeignMatrix matrix;
  const int* column_of_slot;  // [columns], or null to keep their order
  char* records;              // aligned to 8 bytes

  constexpr int tasks() const { return pieces(matrix.blocks() * matrix.strips(), kTaskRecords); }
  constexpr int threads() const { return kMostThreads; }
  constexpr int near_bytes() const { return 0; }

  template <class Team>
  BITKILN_INLINE void run(const ForeignFormat& format, const Team& team, int task) const {
    team.for_each(threads(), [&](int member) {
      const int index = task * kTaskRecords + member / kLanes;
      const int block = index / matrix.strips();
      const int lane = member % kLanes;
      if (block >= matrix.blocks()) return;
      const int strip = index % matrix.strips();
      const u32 slot = block * kBlockSlots + lane % 4 * 2;
      const u32 channel = strip * kStripChannels + lane / 4;
      const bool whole = (block + 1) * kBlockSlots <= matrix.columns &&
                         (strip + 1) * kStripChannels <= matrix.channels;
      u32 words[16] = {};
      if (format.order == CodeOrder::kTrellis) {
        read_trellis(format.record.bits, block, strip, lane, words);
      } else if (whole && !reorders(format)) {
        read_in_order(format, slot, channel, words);
      } else {
        read_one_by_one(format, slot, channel, words);
      }
      char* record = records + i64{index} * format.record.code_bytes();
      BITKILN_UNROLL
      for (int word = 0; word < 16; word += 2) {
        if (word >= format.record.lane_words()) continue;
        *reinterpret_cast<WordPair*>(record + format.record.word_offset(lane, word)) = {
            words[word], words[word + 1]};
      }
    });
  }

  struct alignas(8) WordPair {
    u32 first;
    u32 second;
  };

  constexpr bool reorders(const ForeignFormat& format) const {
    return format.order == CodeOrder::kAlongColumns && column_of_slot != nullptr;
  }

  // Of a lane's i-th code, from its first.
  static constexpr u32 slots_to(int i, int bits) { return field_of(i / 2, bits) / 2 * 8 + i % 2; }
  static constexpr u32 channels_to(int i, int bits) { return field_of(i / 2, bits) % 2 * 8; }
  static constexpr int shift_of(int i, int bits) { return i % 2 * 16 + i / 2 * bits % 16; }

  // The distances are the same for every lane, so the compiler sees which codes share a word.
  BITKILN_INLINE void read_in_order(const ForeignFormat& format, u32 slot, u32 channel,
                                    u32* words) const {
    const int bits = format.record.bits;
    const CodePlace first = place_of_code(format, matrix, slot, channel);
    const int origin = place_of_code(format, matrix, 0, 0).shift;
    BITKILN_UNROLL
    for (int i = 0; i < 64; ++i) {
      const CodePlace away = place_of_code(format, matrix, slots_to(i, bits), channels_to(i, bits));
      const u32 code =
          code_at(format, matrix, {first.word + away.word, first.shift + away.shift - origin});
      words[i / 2 * bits / 16] |= code << shift_of(i, bits);
    }
  }

  BITKILN_INLINE void read_one_by_one(const ForeignFormat& format, u32 slot, u32 channel,
                                      u32* words) const {
    const int bits = format.record.bits;
    const int fields = 32 / bits;
    BITKILN_UNROLL
    for (int word = 0; word < 16; ++word) {
      BITKILN_ROLLED
      for (int i = word * fields; i < (word + 1) * fields && i < 64; ++i) {
        const u32 k = slot + slots_to(i, bits);
        const u32 n = channel + channels_to(i, bits);
        if (k >= u32(matrix.columns) || n >= u32(matrix.channels)) continue;
        words[word] |= code_at(format, matrix, reorders(format) ? column_of_slot[k] : k, n)
                       << shift_of(i, bits);
      }
    }
  }

  // A tile's stream runs from the top byte of each word down, and a lane owns `bits` bytes of it.
  BITKILN_INLINE void read_trellis(int bits, int block, int strip, int lane, u32* words) const {
    BITKILN_UNROLL
    for (int own = 0; own < 64; ++own) {
      if (own >= kBlockSteps * bits) continue;
      const auto* tile = reinterpret_cast<const unsigned char*>(
          trellis_tile(matrix, bits, block * kBlockSteps + own / bits, strip));
      words[own / 4] |= u32{tile[(lane * bits + bits - 1 - own % bits) ^ 3]} << own % 4 * 8;
    }
  }
};

}  // namespace bitkiln::cuda
