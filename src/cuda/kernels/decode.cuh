#pragma once

// Turns a lane's share of a record into tensor-core operands. It needs pairs.cuh, or its host twin.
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
template <Real kType, int kBits>
struct IntegerCodes {
  using Type = Float16<kType>;
  static constexpr int kExponent = 1 - Type::kMantissaBits;
  static constexpr int kWindow = Type::kMantissaBits + 1;

  // How far up its half a pair's code is left standing. Pairs share a shift by 8 where they can.
  static constexpr int place(int pair) {
    const int offset = pair * kBits % 16;
    if (offset + kBits > 16) return 0;
    if (offset + kBits <= kWindow) return offset;
    return offset >= 8 ? offset - 8 : 0;
  }

  static BITKILN_INLINE u32 masked(const u32* words, int pair) {
    const int word = pair * kBits / 16;
    const int offset = pair * kBits % 16;
    if (offset + kBits <= 16) {
      return words[word] >> (offset - place(pair)) & twice(low_bits(kBits) << place(pair));
    }
    const int below = 16 - offset;
    return (words[word] >> offset & twice(low_bits(below))) |
           (words[word + 1] << below & twice(low_bits(kBits) & ~low_bits(below)));
  }

  static constexpr u32 multiplier(int pair) { return Type::power(Type::kBias - place(pair)); }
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
    const u32 word = words[pair * kBits / 16];
    const int offset = pair * kBits % 16;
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

// The operands of one record, as kType, with each unit's scale applied unless kScaling is kSums.
// The true weight is operand · kGain, times the unit's scale or over the channel's normalizer.
template <RecordFormat kFormat, Real kType, Scaling kScaling>
struct Decoder {
  static constexpr bool kIntegers = kFormat.element == Element::kInteger;
  static constexpr bool kHasScales = kFormat.scales != ScaleKind::kNone && !kFormat.rounds_to_int8;
  static constexpr bool kScalesSums = kHasScales && kScaling == Scaling::kSums;
  static constexpr bool kScalesWeights = kHasScales && kScaling != Scaling::kSums;
  static constexpr int kUnitSteps = kFormat.unit / kStepSlots;

  // These two formats are defined by fp16 roundings.
  static constexpr Real kNative =
      is_trellis(kFormat.element) || kFormat.rounds_to_int8 ? Real::kF16 : kType;
  using Type = Float16<kNative>;
  using Integers = IntegerCodes<kNative, kFormat.bits>;
  using Minifloats = MinifloatCodes<kNative, kFormat.element>;

  // Scaled fp16 operands move up in range, so that a channel's small ones keep their bits: by way
  // of the normalized scale or, as squared scales have no normalizer, of the code.
  static constexpr bool kLifts = kScalesWeights && kScaling == Scaling::kWeights &&
                                 kType == Real::kF16 && !Minifloats::kFiveBitExponent;
  static constexpr bool kSquared = kFormat.scales == ScaleKind::kSquared;
  static constexpr float kNormalizerLift = kLifts && !kSquared ? 0x1p15F : 1;
  static constexpr int kCodeLift = kLifts && kSquared ? -Integers::kExponent : 0;
  static constexpr int kExponent = kIntegers                     ? Integers::kExponent
                                   : is_trellis(kFormat.element) ? 0
                                                                 : Minifloats::kExponent;
  static constexpr float kGain = power_of_two(-kExponent - kCodeLift);

  LaneRecord<kFormat> record;
  float normalizers[2];       // of the lane's two rows, times kNormalizerLift
  const float* unit_factors;  // of this block, for ScaleKind::kSquared

  BITKILN_INLINE float scale(int unit, int row) const {
    const int index = 2 * unit + row;
    constexpr int kBits = kFormat.scale_bits();
    if constexpr (kBits == 16) {
      constexpr Real kStored = kFormat.scales == ScaleKind::kF16 ? Real::kF16 : Real::kBF16;
      return float_of_half<kStored>(record.scales[unit], row);
    }
    const u32 field = take_bits(record.scales, index * kBits, kBits);
    if constexpr (kFormat.scales == ScaleKind::kE4M3) {
      return float_from_bits((field & 0x7F) << 20 | (field & 0x80) << 24) * 0x1p120F;
    } else if constexpr (kFormat.scales == ScaleKind::kE8M0) {
      return float_from_bits(field == 0 ? 0x00400000 : field << 23);
    } else if constexpr (kFormat.scales == ScaleKind::kSquared) {
      const float root = float_from_bits(0x4B000000 | field) - (0x1p23F - 1);
      const float product = root * root * unit_factors[stored_unit(unit)];
      return float_of_half<Real::kF16>(pair_of<Real::kF16>(product, product), 0);
    }
    return float_from_bits(field);
  }

  BITKILN_INLINE void decode(int step, u32 (&operand)[4]) const {
    BITKILN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int unit = kFormat.ragged() ? 2 * step + i / 2 : step / kUnitSteps;
      u32 value = unscaled_or_folded(4 * step + i, unit);
      if constexpr (kFormat.rounds_to_int8) {
        value = rounded_to_int8(value, repeat_half(record.scales[unit], i % 2));
      } else if constexpr (kFormat.has_offsets) {
        static_assert(kScaling == Scaling::kWeights);
        value = pair_fma<kType>(value, repeat_half(normalized_scales(unit), i % 2),
                                repeat_half(normalized_offsets(unit), i % 2));
      } else if constexpr (kScalesWeights && kScaling == Scaling::kWeights) {
        if constexpr (kCodeLift != 0) value = Type::multiply(value, Type::power(kCodeLift));
        value = Type::multiply(value, repeat_half(normalized_scales(unit), i % 2));
      }
      if constexpr (kNative != kType) {
        value = pair_of<kType>(float_of_half<kNative>(value, 0), float_of_half<kNative>(value, 1));
      }
      operand[i] = value;
    }
  }

 private:
  BITKILN_INLINE int stored_unit(int unit) const {
    return kFormat.ragged() ? take_bits(record.copied_units, 8 * unit, 8) : unit;
  }

  // This and the next two give one half for each of the lane's rows.
  BITKILN_INLINE u32 normalized_scales(int unit) const {
    if constexpr (kFormat.has_fixed_normalizer()) {
      using Scales = MinifloatCodes<kType, Element::kE4M3>;
      constexpr int kShift = kFixedNormalizerExponent - Scales::kExponent + (kLifts ? 15 : 0);
      const u32 both = pick_bytes(record.scales[unit / 2], 0, unit % 2 == 0 ? 0x1404 : 0x3424);
      return Type::multiply(Scales::decode(&both, 1), Type::power(kShift));
    }
    return pair_of<kType>(scale(unit, 0) * normalizers[0], scale(unit, 1) * normalizers[1]);
  }

  BITKILN_INLINE u32 normalized_offsets(int unit) const {
    constexpr Real kStored = kFormat.scales == ScaleKind::kF16 ? Real::kF16 : Real::kBF16;
    constexpr float kLoss = 1 / kGain;
    return pair_of<kType>(float_of_half<kStored>(record.zeros[unit], 0) * (normalizers[0] * kLoss),
                          float_of_half<kStored>(record.zeros[unit], 1) * (normalizers[1] * kLoss));
  }

  BITKILN_INLINE u32 negated_zeros(int unit) const {
    constexpr u32 kConstant = Type::constant(kFormat.zero_point, kExponent) ^ Type::kSigns;
    if constexpr (!kFormat.has_zero_points) return kConstant;
    constexpr int kBits = kFormat.zero_bits();
    const u32 both = take_bits(record.zeros, 2 * unit * kBits, 2 * kBits);
    const u32 zeros = both * (1 + (1 << (16 - kBits))) & twice(low_bits(kBits));
    return Type::multiply(kBits == 8 ? pick_bytes(both, 0, 0x4140) : zeros,
                          Type::power(Type::kBias) ^ Type::kSigns);
  }

  BITKILN_INLINE u32 unscaled_or_folded(int pair, int unit) const {
    if constexpr (kIntegers) {
      u32 multiplier = Integers::multiplier(pair);
      u32 addend = negated_zeros(unit);
      if constexpr (kScalesWeights && kScaling == Scaling::kFolded) {
        multiplier = repeat_half(Type::multiply(normalized_scales(unit), multiplier), pair % 2);
        addend = repeat_half(Type::multiply(normalized_scales(unit), addend), pair % 2);
      } else if constexpr (kFormat.has_zero_points) {
        addend = repeat_half(addend, pair % 2);
      }
      return pair_fma<kNative>(Integers::masked(record.codes, pair), multiplier, addend);
    } else if constexpr (is_trellis(kFormat.element)) {
      return TrellisCodes<kFormat>::decode(record, pair);
    } else {
      return Minifloats::decode(record.codes, pair);
    }
  }

  // Just below 1, fp16's last bit is worth 2^-11. The weight is counted down from there in such
  // steps, so the FMA's one rounding is to an integer, and its saturation is the clamp at -128.
  static BITKILN_INLINE u32 rounded_to_int8(u32 value, u32 scale) {
    static_assert(kExponent == -9);
    constexpr u32 kOne = Type::power(0);
    const u32 step = Type::multiply(scale, Type::power(-2) ^ Type::kSigns);
    const u32 counted = half_pair_fma_up_to_one(value, step, kOne - twice(128), kOne - twice(255));
    return pair_fma<kNative>(counted, Type::power(2) ^ Type::kSigns, Type::constant(15, -2));
  }
};

}  // namespace bitkiln::cuda
