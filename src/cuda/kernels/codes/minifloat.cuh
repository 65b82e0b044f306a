#pragma once

#include "cuda/kernels/codes/lane_record.cuh"

namespace bitkiln::cuda {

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

  template <Real kWide>
  static BITKILN_INLINE u32 widened(const u32* words, int pair) {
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
    const u32 value = Bfloat::multiply(widened<Real::kBF16>(words, pair),
                                       Bfloat::power(Bfloat::kBias - kBias + kExponent));
    if constexpr (kType == Real::kBF16) return value;
    return pair_of<kType>(float_of_half<Real::kBF16>(value, 0),
                          float_of_half<Real::kBF16>(value, 1));
  }
};

}  // namespace bitkiln::cuda
