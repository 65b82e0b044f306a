#pragma once

#include "cuda/kernels/linear/row_config.hpp"

// A *foreign* matrix stays in another library's tensors, and is described anew with each call:
//
//   W[k,n] = (code[k,n] − zero point) · scale + offset
//
// This file says where its numbers are. The includer defines BITKILN_INLINE.
namespace bitkiln::cuda {

enum class CodeOrder : unsigned char {
  kRecords,       // ours, without their tables: see record.hpp
  kAlongColumns,  // GPTQ, and AWQ's GEMV: a word holds consecutive k
  kAwq,           // [K, N]: a word holds consecutive n, the even ones first
  kAwqFast,       // [N/4, K/64, 4, 64]
  kQqq,           // [K/16, N/64, 128 words]
  kQqqSigned,     // the same in another order of nibbles, and in two's complement
  kTrellis,       // EXL3's [K/16, N/16] tiles
};

// Marlin and QQQ shuffle each run of 64 or 32 channels.
enum class ChannelOrder : unsigned char { kPlain, kOf64, kOf32 };

struct ForeignFormat {
  CodeOrder order = CodeOrder::kRecords;
  RecordFormat record{.tables_apart = true};

  // Equal for equal formats, and only for them.
  constexpr u64 key() const {
    const int fields[] = {
        static_cast<int>(order),
        static_cast<int>(record.element),
        record.bits,
        record.unit,
        record.zero_point,
        static_cast<int>(record.scales),
        record.has_zero_points + 2 * record.has_offsets + 4 * record.rounds_to_int8};
    u64 bytes = 0;
    for (const int field : fields) bytes = bytes << 8 | field;
    return bytes;
  }
};

struct ForeignTable {
  const void* data = nullptr;  // null if there is none
  i64 group_stride = 0;
  i64 channel_stride = 1;
  Real type = Real::kF16;  // but zero points are fields as wide as codes
  ChannelOrder order = ChannelOrder::kPlain;
  bool evens_first = false;  // in each word of zero points

  constexpr i64 index(int group, int channel) const {
    int place = channel;
    if (order == ChannelOrder::kOf64) {
      place = channel / 64 * 64 + channel % 8 * 8 + channel % 64 / 8;
    } else if (order == ChannelOrder::kOf32) {
      place = channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
    }
    return group * group_stride + place * channel_stride;
  }
};

struct ForeignMatrix {
  const u32* words = nullptr;
  int columns = 0;
  int channels = 0;
  int group_size = 0;
  i64 word_stride = 0;  // this and the next are for CodeOrder::kAlongColumns
  i64 channel_stride = 0;
  ForeignTable scales;
  ForeignTable zeros;  // zero points or offsets, as the format says

  constexpr int blocks() const { return pieces(columns, kBlockSlots); }
  constexpr int strips() const { return pieces(channels, kStripChannels); }
};

// `bits` divides 32.
BITKILN_INLINE u32 field_at(const u32* words, int bits, u64 index) {
  return words[index / (32 / bits)] >> index % (32 / bits) * bits & ((1U << bits) - 1);
}

// Where a field is if, in each word, the even ones come before the odd ones.
constexpr u64 place_with_evens_first(int bits, u64 index) {
  const u32 fields = 32 / bits;
  return index / fields * fields + index % fields / 2 + index % 2 * (fields / 2);
}

BITKILN_INLINE u32 zero_point_at(const ForeignTable& zeros, int bits, int group, int channel) {
  const u64 index = zeros.index(group, channel);
  return field_at(static_cast<const u32*>(zeros.data), bits,
                  zeros.evens_first ? place_with_evens_first(bits, index) : index);
}

// In every order, each bit of k and of n moves a code by a fixed distance.
struct CodePlace {
  i64 word;
  int shift;
};

constexpr CodePlace place_of_field(i64 first_word, int bits, u64 index) {
  return {first_word + static_cast<i64>(index / (32 / bits)),
          static_cast<int>(index % (32 / bits) * bits)};
}

constexpr CodePlace place_in_records(const RecordFormat& record, const ForeignMatrix& matrix, u32 k,
                                     u32 n) {
  const int lane = n % 8 * 4 + k % 8 / 2;
  const int field = field_of(k % kBlockSlots / 8 * 2 + n / 8 % 2, record.bits);
  const i64 index = i64{k / kBlockSlots} * matrix.strips() + n / kStripChannels;
  const i64 byte = index * record.code_bytes() + record.word_offset(lane, field * record.bits / 16);
  return {byte / 4, static_cast<int>(k % 2 * 16 + field * record.bits % 16)};
}

// For integer codes of 4 or 8 bits.
constexpr CodePlace place_of_code(const ForeignFormat& format, const ForeignMatrix& matrix, u32 k,
                                  u32 n) {
  const int bits = format.record.bits;
  const u32 fields = 32 / bits;
  switch (format.order) {
    case CodeOrder::kAlongColumns:
      return place_of_field(k / fields * matrix.word_stride + n * matrix.channel_stride, bits,
                            k % fields);
    case CodeOrder::kAwq:
      return place_of_field(i64{k} * (matrix.channels / fields), bits,
                            place_with_evens_first(bits, n));
    case CodeOrder::kAwqFast:
      return place_of_field(i64{n / 4} * (matrix.columns / 2) + k / 64 * 32, 4,
                            n % 4 * 64 + k / 32 % 2 * 32 + k % 8 * 4 + k % 32 / 8);
    case CodeOrder::kQqq:
    case CodeOrder::kQqqSigned: {
      const u32 lower = n / 8 % 2;
      return place_of_field(i64{k / 16} * 2 * matrix.channels + n / 64 * 128 + n % 8 * 16 +
                                k % 16 / 4 * 4 + n % 64 / 16,
                            4,
                            format.order == CodeOrder::kQqqSigned
                                ? k % 4 * 2 + 1 - lower
                                : place_with_evens_first(4, k % 4 + 4 * lower));
    }
    default:
      return place_in_records(format.record, matrix, k, n);
  }
}

BITKILN_INLINE u32 code_at(const ForeignFormat& format, const ForeignMatrix& matrix,
                           const CodePlace& place) {
  const u32 field = matrix.words[place.word] >> place.shift & ((1U << format.record.bits) - 1);
  return format.order == CodeOrder::kQqqSigned ? field ^ 8 : field;
}

BITKILN_INLINE u32 code_at(const ForeignFormat& format, const ForeignMatrix& matrix, u32 k, u32 n) {
  return code_at(format, matrix, place_of_code(format, matrix, k, n));
}

BITKILN_INLINE const u32* trellis_tile(const ForeignMatrix& matrix, int bits, int step, int strip) {
  return matrix.words + (i64{step} * matrix.strips() + strip) * 8 * bits;
}

// See weight/trellis.hpp.
BITKILN_INLINE u32 trellis_state_at(const ForeignMatrix& matrix, int bits, u32 k, u32 n) {
  const u32* tile = trellis_tile(matrix, bits, k / kStepSlots, n / kStripChannels);
  const int index = n % 8 * 32 + k % 8 / 2 * 8 + n / 8 % 2 * 4 + k / 8 % 2 * 2 + k % 2;
  const int end = (index + 1) * bits;
  const int last = (end - 1) / 32;
  const u64 window = u64{tile[(last == 0 ? 8 * bits : last) - 1]} << 32 | tile[last];
  return window >> ((last + 1) * 32 - end) & 0xFFFF;
}

}  // namespace bitkiln::cuda
