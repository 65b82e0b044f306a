#pragma once

#include "cuda/kernels/codes/integer.cuh"

// Stand-ins for IntegerCodes of 2 bits, whose lanes have fewer than the usual four words.
namespace bitkiln::cuda {

// A word has the upper bits of two usual words: the first's in place, and the second's below them.
template <Real kType>
struct BinaryCodes : IntegerCodes<kType, 2> {
  static BITKILN_INLINE u32 masked(const u32* words, int pair) {
    const u32 usual = words[pair / 16] << (pair / 8 % 2) & 0xAAAAAAAA;
    return IntegerCodes<kType, 2>::masked(&usual, pair % 8);
  }
};

// Each byte of the first three words is a binary fraction whose first five ternary digits are
// codes, so tripling it brings the next one out. Bytes 0 and 2 of a word hold five pairs, and bytes
// 1 and 3 the next five. The last byte has two pairs as plain fields, with the first codes below.
template <Real kType>
struct TernaryCodes : IntegerCodes<kType, 2> {
  static constexpr int place(int /*pair*/) { return 0; }
  static constexpr u32 multiplier(int /*pair*/) { return IntegerCodes<kType, 2>::multiplier(0); }

  static BITKILN_INLINE u32 masked(const u32* words, int pair) {
    if (pair >= kPairsInFractions)
      return words[3] * 0x1001 >> 2 * (pair - kPairsInFractions) & twice(3);
    const int digit = pair % kDigitsInByte;
    u32 tripled = words[pair / (2 * kDigitsInByte)] >> 8 * (pair / kDigitsInByte % 2);
    BITKILN_UNROLL
    for (int i = 0; i < kDigitsInByte; ++i) {
      if (i <= digit) tripled = (tripled & twice(0xFF)) * 3;
    }
    return pick_bytes(tripled, 0, 0x4341);
  }
};

template <Element kElement, Real kType, int kBits, bool kWhole>
struct IntegersOf {
  using Codes = IntegerCodes<kType, kBits, kWhole>;
};

template <Real kType>
struct IntegersOf<Element::kBinary, kType, 2, false> {
  using Codes = BinaryCodes<kType>;
};

template <Real kType>
struct IntegersOf<Element::kTernary, kType, 2, false> {
  using Codes = TernaryCodes<kType>;
};

}  // namespace bitkiln::cuda
