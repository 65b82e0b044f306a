#pragma once

#include "cuda/kernels/codes/lane_record.cuh"

namespace bitkiln::cuda {

// Bits in the mantissa or the lowest exponent bit, with all others clear, read as that integer
// times the smallest subnormal. So a mask and one FMA by the largest power of two give
// (code − zero) · 2^kExponent exactly, in fp16 and bf16 alike and at any width.
//
// With kWhole, the mask also sets the exponent at which a mantissa's last bit is worth 1. The FMA
// then gives code − zero itself, for fp16 and a constant zero point.
template <Real kType, int kBits, bool kWhole = false>
struct IntegerCodes {
  using Type = Float16<kType>;
  static constexpr int kExponent = kWhole ? 0 : 1 - Type::kMantissaBits;
  static constexpr int kWindow = Type::kMantissaBits + (kWhole ? 0 : 1);

  // How far up its half a pair's code is left standing. Pairs share a shift by 8 where they can.
  static constexpr int place(int pair) {
    const int offset = field_of(pair, kBits) * kBits % 16;
    if (offset + kBits > 16) return 0;
    if (offset + kBits <= kWindow) return offset;
    return offset >= 8 ? offset - 8 : 0;
  }

  static BITKILN_INLINE u32 masked(const u32* words, int pair) {
    const int word = field_of(pair, kBits) * kBits / 16;
    const int offset = field_of(pair, kBits) * kBits % 16;
    if (offset + kBits <= 16)
      return only(words[word] >> (offset - place(pair)), twice(low_bits(kBits) << place(pair)));
    const int below = 16 - offset;
    return only(words[word] >> offset, twice(low_bits(below))) |
           (words[word + 1] << below & twice(low_bits(kBits) & ~low_bits(below)));
  }

  static constexpr u32 multiplier(int pair) {
    return Type::power((kWhole ? 0 : Type::kBias) - place(pair));
  }

  static constexpr u32 addend(int pair, int zero) {
    return Type::kSigns ^
           (kWhole ? Type::power(Type::kMantissaBits - place(pair)) + twice(zero << place(pair))
                   : Type::constant(zero, kExponent));
  }

 private:
  static BITKILN_INLINE u32 only(u32 bits, u32 mask) {
    return kWhole ? mask_and_flip(bits, mask, Type::power(Type::kMantissaBits)) : bits & mask;
  }
};

}  // namespace bitkiln::cuda
