#pragma once

#include "cuda/kernels/codes/codes.cuh"

// Turns a lane's share of a record into tensor-core operands, with their zero points and scales.
namespace bitkiln::cuda {

// The operands of one record, as kType, with each unit's scale applied unless kScaling is kSums.
// The true weight is operand · kGain, times the unit's scale or over the channel's normalizer.
template <RecordFormat kFormat, Real kType, Scaling kScaling>
struct Decoder {
  static constexpr bool kIntegers = kFormat.element == Element::kInteger;
  static constexpr bool kHasScales = kFormat.has_unit_scales();
  static constexpr bool kScalesSums = kHasScales && kScaling == Scaling::kSums;
  static constexpr bool kScalesWeights = kHasScales && kScaling != Scaling::kSums;
  static constexpr int kUnitSteps = kFormat.unit / kStepSlots;

  // These two formats are defined by fp16 roundings.
  static constexpr Real kNative =
      is_trellis(kFormat.element) || kFormat.rounds_to_int8 ? Real::kF16 : kType;
  using Type = Float16<kNative>;
  using Minifloats = MinifloatCodes<kNative, kFormat.element>;

  // Scaled fp16 operands move up in range, so that a channel's small ones keep their bits: by way
  // of the normalized scale or, as squared scales have no normalizer, of the code.
  static constexpr bool kHasGain = kScalesWeights && kScaling == Scaling::kWeights &&
                                   kType == Real::kF16 && !Minifloats::kFiveBitExponent;
  static constexpr bool kSquared = kFormat.scales == ScaleKind::kSquared;
  static constexpr bool kNormalizes = kScalesWeights && !kSquared;
  static constexpr float kNormalizerGain = kHasGain && !kSquared ? 0x1p15F : 1;
  using Integers = IntegerCodes<kNative, kFormat.bits, kHasGain && kSquared>;
  static constexpr int kExponent = kFormat.rounds_to_int8        ? -24
                                   : kIntegers                   ? Integers::kExponent
                                   : is_trellis(kFormat.element) ? 0
                                                                 : Minifloats::kExponent;
  static constexpr float kGain = power_of_two(-kExponent);

  LaneRecord<kFormat> record;
  float normalizers[2];       // of the lane's two rows, times kNormalizerGain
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
    } else if constexpr (kSquared) {
      return float_of_half<Real::kF16>(squared_scales(unit), row);
    }
    return float_from_bits(field);
  }

  BITKILN_INLINE void decode(int step, u32 (&operand)[4]) const {
    BITKILN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int unit = kFormat.ragged() ? 2 * step + i / 2 : step / kUnitSteps;
      u32 value = unscaled_or_folded(4 * step + i, unit);
      if constexpr (kFormat.has_offsets) {
        static_assert(kScaling == Scaling::kWeights);
        value = scaled_and_offset(value, unit, i % 2);
      } else if constexpr (kScalesWeights && kScaling == Scaling::kWeights) {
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

  // This and the next three give one half for each of the lane's rows.
  BITKILN_INLINE u32 squared_scales(int unit) const {
    using Half = Float16<Real::kF16>;
    using Roots = IntegerCodes<Real::kF16, 4, true>;
    const u32 word = record.scales[unit / 4];
    const u32 codes = pick_bytes(word, word >> 4, 0x400 + unit % 4 * 0x101);
    const u32 roots = Half::add(Roots::masked(&codes, 0), twice(0xE3FE));  // less 1023
    const float factor = unit_factors[stored_unit(unit)];
    return Half::multiply(Half::multiply(roots, roots), pair_of<Real::kF16>(factor, factor));
  }

  BITKILN_INLINE u32 normalized_scales(int unit) const {
    if constexpr (kSquared && kType == Real::kF16) return squared_scales(unit);
    if constexpr (kFormat.has_fixed_normalizer()) {
      using Scales = MinifloatCodes<kType, Element::kE4M3>;
      constexpr int kShift = kFixedNormalizerExponent - Scales::kExponent + (kHasGain ? 15 : 0);
      const u32 both = pick_bytes(record.scales[unit / 2], 0, unit % 2 == 0 ? 0x1404 : 0x3424);
      return Type::multiply(Scales::decode(&both, field_of(1, 8)), Type::power(kShift));
    }
    return pair_of<kType>(scale(unit, 0) * normalizers[0], scale(unit, 1) * normalizers[1]);
  }

  // An offset cancels most or all of code · scale, so neither may be rounded before they are added.
  // That takes fp32 unless they are stored as kType.
  BITKILN_INLINE u32 scaled_and_offset(u32 codes, int unit, int row) const {
    constexpr Real kStored = kFormat.scales == ScaleKind::kF16 ? Real::kF16 : Real::kBF16;
    const auto offset = [&](int of_row) {
      return float_of_half<kStored>(record.zeros[unit], of_row) *
             (normalizers[of_row] * (1 / kGain));
    };
    if constexpr (kStored == kType) {
      return pair_fma<kType>(codes, repeat_half(normalized_scales(unit), row),
                             repeat_half(pair_of<kType>(offset(0), offset(1)), row));
    }
    const float factor = scale(unit, row) * normalizers[row];
    return pair_of<kType>(float_of_half<kType>(codes, 0) * factor + offset(row),
                          float_of_half<kType>(codes, 1) * factor + offset(row));
  }

  BITKILN_INLINE u32 zero_points(int unit) const {
    constexpr int kBits = kFormat.zero_bits();
    const u32 both = take_bits(record.zeros, 2 * unit * kBits, 2 * kBits);
    if constexpr (kBits == 8) return pick_bytes(both, 0, 0x4140);
    return both * (1 + (1 << (16 - kBits))) & twice(low_bits(kBits));
  }

  BITKILN_INLINE u32 unscaled_or_folded(int pair, int unit) const {
    if constexpr (kFormat.rounds_to_int8) {
      return rounded_to_int8(pair, unit);
    } else if constexpr (kIntegers) {
      u32 multiplier = Integers::multiplier(pair);
      u32 addend = Integers::addend(pair, kFormat.zero_point);
      if constexpr (kScalesWeights && kScaling == Scaling::kFolded) {
        multiplier = repeat_half(Type::multiply(normalized_scales(unit), multiplier), pair % 2);
        addend = repeat_half(Type::multiply(normalized_scales(unit), addend), pair % 2);
      } else if constexpr (kFormat.has_zero_points) {
        constexpr u32 kNegativeTop = Type::power(Type::kBias) ^ Type::kSigns;
        addend = repeat_half(Type::multiply(zero_points(unit), kNegativeTop), pair % 2);
      }
      return pair_fma<kNative>(Integers::masked(record.codes, pair), multiplier, addend);
    } else if constexpr (is_trellis(kFormat.element)) {
      return TrellisCodes<kFormat>::decode(record, pair);
    } else {
      return Minifloats::decode(record.codes, pair);
    }
  }

  // Subnormals are the multiples of 2^kExponent, so among them a product rounds to an integer.
  BITKILN_INLINE u32 rounded_to_int8(int pair, int unit) const {
    const u32 zero = kFormat.has_zero_points ? repeat_half(zero_points(unit), pair % 2)
                                             : twice(kFormat.zero_point);
    const u32 centred = pair_fma<kNative>(Integers::masked(record.codes, pair),
                                          Type::power(-Integers::place(pair)), zero ^ Type::kSigns);
    const u32 rounded = Type::multiply(centred, repeat_half(record.scales[unit], pair % 2));
    if constexpr (kScaling == Scaling::kFolded) return rounded;
    return half_pair_clamp(rounded, twice(128) ^ Type::kSigns, twice(127));
  }
};

}  // namespace bitkiln::cuda
