#pragma once

// How each kind of code becomes a pair of 16-bit floats. It needs pairs.cuh, or its host twin.
// Every index here is a constant once the caller's loops are unrolled.
namespace bitkiln::cuda {

template <RecordFormat kFormat>
struct LaneRecord {
  static constexpr int kScaleBytes = kFormat.lane_table_bytes(kFormat.scale_bits());
  static constexpr int kZeroBytes = kFormat.lane_table_bytes(kFormat.zero_bits());

  u32 codes[kFormat.lane_words()];
  u32 scales[kScaleBytes > 4 ? kScaleBytes / 4 : 1];
  u32 zeros[kZeroBytes > 4 ? kZeroBytes / 4 : 1];
  // A trellis state reaches back into the codes of the lane before and, at one bit, of two before.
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

// Sign, exponent and mantissa move to their places in a wider float, which is then off by a power
// of two. That holds for subnormals too. Packing refuses a NaN that would read as a number.
template <Real kType, Element kElement>
struct MinifloatCodes {
  using Type = Float16<kType>;
  static constexpr bool kFiveBitExponent =
      kElement == Element::kE5M2 || kElement == Element::kE5M2Fnuz;
  static constexpr bool kUnsignedZero =
      kElement == Element::kE4M3Fnuz || kElement == Element::kE5M2Fnuz;
  static constexpr int kBits = kElement == Element::kE2M1 ? 4 : 8;
  static constexpr int kMantissaBits = kBits == 4 ? 1 : kFiveBitExponent ? 2 : 3;
  static constexpr int kBias = (kBits == 4 ? 1 : kFiveBitExponent ? 15 : 7) + kUnsignedZero;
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

// EXL3: each weight is a hash of the last 16 bits of its tile's stream. Gives fp16.
template <RecordFormat kFormat>
struct TrellisCodes {
  using Half = Float16<Real::kF16>;
  static constexpr int kStepBits = 8 * kFormat.bits;

  static BITKILN_INLINE u32 state(const LaneRecord<kFormat>& record, int step, int index) {
    const int first = step * kStepBits;
    const int position = (7 - index) * kFormat.bits;
    if (position + 16 <= kStepBits) return take_bits(record.codes, first + position, 16);
    constexpr int kPart = kStepBits < 16 ? kStepBits : 16;
    u32 seam = take_bits(record.codes, first + kStepBits - kPart, kPart) |
               take_bits(record.earlier[0], first, kPart) << kPart;
    if constexpr (kPart < 16) seam |= take_bits(record.earlier[1], first, kPart) << 16;
    return seam >> (position - (kStepBits - kPart)) & 0xFFFF;
  }

  static BITKILN_INLINE u32 hash(u32 state) {
    if constexpr (kFormat.element == Element::kTrellisMul1) {
      return add_bytes(state * 0x83DCD12DU, 0x6400);
    }
    const u32 mixed = kFormat.element == Element::kTrellisMcg ? state * 0xCBAC1FEDU
                                                              : state * 89226354U + 64248484U;
    return mask_and_flip(mixed, 0x8FFF8FFF, 0x3B603B60);
  }

  static BITKILN_INLINE u32 decode(const LaneRecord<kFormat>& record, int pair) {
    const int index = pair % 2 * 4 + pair / 2 % 2 * 2;
    return values(state(record, pair / 4, index), state(record, pair / 4, index + 1));
  }

  static BITKILN_INLINE u32 values(u32 first_state, u32 second_state) {
    const u32 first = hash(first_state);
    const u32 second = hash(second_state);
    if constexpr (kFormat.element == Element::kTrellisMul1) {
      return pair_fma<Real::kF16>(pick_bytes(first, second, 0x5410), twice(0x1EEE), twice(0xC931));
    }
    // The integer unit is the busier one, so each sum is made before the two are paired.
    const auto sum = [](u32 halves) {
      return Half::add(repeat_half(halves, 0), repeat_half(halves, 1));
    };
    return pick_bytes(sum(first), sum(second), 0x5410);
  }
};

}  // namespace bitkiln::cuda
