#pragma once

#include "cuda/kernels/codes/lane_record.cuh"

namespace bitkiln::cuda {

// The packer gives a byte two FP4 codes: the first with its sign in bit 7 and the rest in bits 1 to
// 3, as in the top byte of a float16, and the second in bit 0 and bits 4 to 6.
template <Real kWide>
BITKILN_INLINE u32 widened_fp4(u32 word, int pair) {
  const bool is_first = pair % 2 == 0;
  if constexpr (kWide == Real::kBF16) {
    // One product shifts the sign and the rest by different amounts, and the mask drops the copies.
    const u32 code = word >> pair / 2 * 8 & twice(is_first ? 0x8E : 0x71);
    return code * (is_first ? 0x120 : 0x8004) & twice(0x81C0);
  }
  if (is_first) return word << (pair == 0 ? 8 : 0) & twice(0x8E00);
  const u32 bytes = (word >> 3 & twice(0x0E0E)) | (word << 7 & twice(0x8080));
  return pair == 1 ? pick_bytes(bytes, 0, 0x2404) : bytes & twice(0xFF00);
}

// Sign, exponent and mantissa move to their places in a wider float, which is then off by a power
// of two. That holds for subnormals too. Packing refuses a NaN that would read as a number.
template <Real kType, Element kElement>
struct MinifloatCodes {
  using Type = Float16<kType>;
  static constexpr bool kFiveBitExponent = traits_of(kElement).exponent_bits == 5;
  static constexpr int kBits = traits_of(kElement).bits;
  static constexpr int kMantissaBits = kBits - 1 - traits_of(kElement).exponent_bits;
  static constexpr int kBias = traits_of(kElement).bias;
  static constexpr int kExponent = kFiveBitExponent ? 0 : kBias - 15;

  // How far the exponent of a code that was widened to bfloat16 is from that.
  static constexpr int kBfloatLag = Float16<Real::kBF16>::kBias - kBias + kExponent;

  template <Real kWide>
  static BITKILN_INLINE u32 widened(const u32* words, int pair) {
    if constexpr (kBits == 4) return widened_fp4<kWide>(words[pair / 4], pair % 4);
    constexpr int kPlace = Float16<kWide>::kMantissaBits - kMantissaBits;
    const u32 word = words[field_of(pair, kBits) * kBits / 16];
    const int offset = field_of(pair, kBits) * kBits % 16;
    const u32 magnitude = offset > kPlace ? word >> (offset - kPlace) : word << (kPlace - offset);
    return (magnitude & twice(low_bits(kBits - 1) << kPlace)) |
           (word << (16 - kBits - offset) & Type::kSigns);
  }

  // The value times 2^kExponent.
  static BITKILN_INLINE u32 decode(const u32* words, int pair) {
    // fp16 would take the top exponent of e5m2fnuz for infinity.
    if constexpr (kType == Real::kF16 && kElement != Element::kE5M2Fnuz) {
      return widened<kType>(words, pair);
    }
    using Bfloat = Float16<Real::kBF16>;
    const u32 value =
        Bfloat::multiply(widened<Real::kBF16>(words, pair), Bfloat::power(kBfloatLag));
    if constexpr (kType == Real::kBF16) return value;
    return pair_of<kType>(float_of_half<Real::kBF16>(value, 0),
                          float_of_half<Real::kBF16>(value, 1));
  }
};

}  // namespace bitkiln::cuda
