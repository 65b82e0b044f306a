#pragma once

// What the decoders of all families of codes share. Each turns codes into pairs of 16-bit floats,
// and needs pairs.cuh or its host twin.
// Every index here is a constant once the caller's loops are unrolled.
namespace bitkiln::cuda {

// A unit's weights as (code + addend) · scale + rest, with a half of each for either row.
struct Recentring {
  u32 addends;
  u32 scales;
  u32 rests;
};

template <RecordFormat kFormat>
struct LaneRecord {
  static constexpr int kScaleBytes = kFormat.lane_table_bytes(kFormat.scale_bits());
  static constexpr int kZeroBytes = kFormat.lane_table_bytes(kFormat.zero_bits());

  u32 codes[kFormat.lane_words() + (kFormat.has_last_byte() ? 1 : 0)];
  u32 scales[kScaleBytes > 4 ? kScaleBytes / 4 : 1];
  u32 zeros[kZeroBytes > 4 ? kZeroBytes / 4 : 1];
  u32 block_factors[2];       // of the scales and of the offsets, with a half for each row
  Recentring recentrings[4];  // see Decoder::kSharesRecentrings
  // A trellis state reaches back into the codes of the lane before and, below 2 bits, of two
  // before.
  u32 earlier[2][kFormat.lane_words()];
  u32 copied_units[kFormat.ragged() ? kFormat.lane_units() / 4 : 1];  // a byte each
};

constexpr u32 twice(u32 half) { return half * 0x10001U; }
constexpr u32 low_bits(int count) { return count >= 32 ? ~0U : (1U << count) - 1; }

constexpr float power_of_two(int exponent) {
  float value = 1;
  for (; exponent > 0; --exponent) value *= 2;
  for (; exponent < 0; ++exponent) value /= 2;
  return value;
}

BITKILN_INLINE u32 take_bits(const u32* words, int position, int count) {
  const int shift = position % 32;
  u32 bits = words[position / 32] >> shift;
  if (shift + count > 32) bits |= words[position / 32 + 1] << (32 - shift);
  return bits & low_bits(count);
}

template <Real kType>
struct Float16 {
  static constexpr int kMantissaBits = kType == Real::kF16 ? 10 : 7;
  static constexpr int kBias = kType == Real::kF16 ? 15 : 127;
  static constexpr u32 kSigns = twice(0x8000);

  static constexpr u32 power(int exponent) { return twice((exponent + kBias) << kMantissaBits); }

  // value · 2^exponent, for a value below 256.
  static constexpr u32 constant(int value, int exponent) {
    if (value == 0) return 0;
    int top = 0;
    while (value >> (top + 1) != 0) ++top;
    return power(exponent + top) + twice((value - (1 << top)) << (kMantissaBits - top));
  }

  static BITKILN_INLINE u32 multiply(u32 a, u32 b) { return pair_fma<kType>(a, b, kSigns); }
  static BITKILN_INLINE u32 add(u32 a, u32 b) { return pair_fma<kType>(a, power(0), b); }
};

}  // namespace bitkiln::cuda
